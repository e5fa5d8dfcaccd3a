// The protocol of one call. docs/protocol.md lists what orders each step.
//
// A call is a few phases, each cut into one share per block. Blocks draw (phase, share) tickets in
// order, so a wait is only ever for work that a running block holds, and a call completes however
// few of its blocks are resident. A phase starts when the one before is finished. Where peers
// touch each other's buffers that means on all ranks, and the block that draws the last ticket
// stays until they have finished the last phase.
#pragma once

#include "device/network.cuh"
#include "device/sync.cuh"
#include "device/threads.cuh"
#include "device/workspace.h"

namespace moe {

constexpr int kNoPhase = -1;

struct Call {
  RankView self;
  const uint32_t* position;  // Where the running program has this device in its mesh, or null.
  uint64_t signature;        // Of everything that ranks must agree on, buffer lengths included.
  CallKind kind;
  int phases;
  int greeting_phase;  // Earlier phases involve no other rank.
  int greeting_counts;
  bool one_sided;          // Whether peers touch this rank's buffers.
  int last_writing_phase;  // The last one in which peers write to this rank's buffers.
  uint32_t steps;          // The most that any channel takes.
  int warp_memory_offset;
  int warp_memory_bytes;
  int shared_buffers;
  uint64_t offsets[kMaxSharedBuffers];

  // The dynamic shared memory that an Exchange takes: the peers, then their buffers' addresses.
  MOE_HOST_DEVICE size_t table_bytes() const {
    return self.size * (sizeof(Peer) + shared_buffers * sizeof(char*));
  }
};

// All threads of a block make every call together, apart from the accessors.
class Exchange {
 public:
  __device__ explicit Exchange(const Call& call) : call_(call) {}

  __device__ int rank() const { return call_.self.rank; }
  __device__ int size() const { return call_.self.size; }
  __device__ int shares() const { return gridDim.x; }
  __device__ Mailbox& from(int peer) const { return peers()[rank()].workspace[peer]; }
  __device__ Mailbox& to(int peer) const { return peers()[peer].workspace[slot_for(peer)]; }
  __device__ Greeting& greeting_from(int peer) const { return from(peer).greetings[parity()]; }
  __device__ Greeting& greeting_to(int peer) const { return to(peer).greetings[parity()]; }
  __device__ int* share_counts(int share) const {
    return reinterpret_cast<int*>(workspace(rank()) + call_.self.counts_offset()) +
           share * kMaxCounts;
  }
  __device__ Fifo& fifo_from(int channel, int peer) const { return fifo(rank(), channel, peer); }
  __device__ Fifo& fifo_to(int channel, int peer) const {
    return fifo(peer, channel, slot_for(peer));
  }
  __device__ const Call& call() const { return call_; }
  __device__ static int parity() { return epoch() % 2; }
  __device__ static uint64_t earlier_steps() { return state().steps; }

  // The dynamic shared memory that the launch set aside for the whole block, and for this warp.
  __device__ void* block_memory() const { return tables() + call_.table_bytes(); }
  __device__ char* warp_memory() const {
    return tables() + call_.warp_memory_offset + warp_id() * call_.warp_memory_bytes;
  }

  // A buffer that `peer` shared in its greeting. Valid after meet().
  template <class T = char>
  __device__ T* buffer(int slot, int peer) const {
    return reinterpret_cast<T*>(addresses()[slot * size() + peer]);
  }

  // Calls `work(phase, share)` for each ticket that this block draws. If the call fails, some block
  // calls `poison()` once nothing else can write to the results.
  template <class Work, class Poison>
  __device__ __forceinline__ void run(Work work, Poison poison) {
    bool was_healthy = start();
    int phases = was_healthy ? call_.phases : 0;
    while (true) {
      int ticket = state().ticket;
      int phase = small_quotient(ticket, shares());
      int share = ticket - phase * shares();
      bool closing = phase == phases;
      bool is_last = closing && share == shares() - 1;
      if (is_last && threadIdx.x == 0) {
        call_.self.control->tickets = (epoch() + 1) << kTicketBits;
        call_.self.control->steps = earlier_steps() + call_.steps;
      }
      // A block that failed sees the call out, since the last may not even have started.
      if (closing && !failed_ && !(is_last && (call_.one_sided || !was_healthy))) return;
      if (phase > 0) await_phase(phase - 1);
      if (closing) break;
      pause(Moment::kBeforeWork);
      if (!failed_) work(phase, share);
      pause(Moment::kBeforeRelease);
      finish_share(phase, share);
    }
    if (was_healthy) {
      // A peer that gave up may have reused the memory that this rank was reading.
      if (call_.one_sided) agree(threadIdx.x >= size() || !adopt_quit(threadIdx.x));
      if (!failed_) return;
      withdraw();
    }
    poison();
  }

  // Opens this rank's shared buffers to its peers, with all that this block and earlier kernels
  // have written, to them and to the mailboxes. Share 0 of the greeting phase calls it.
  __device__ void greet() const {
    for (int peer = warp_id(); peer < size(); peer += kWarps) {
      Greeting& greeting = greeting_to(peer);
      if (lane_id() < call_.shared_buffers) greeting.offsets[lane_id()] = call_.offsets[lane_id()];
      if (lane_id() == 0) {
        greeting.signature = call_.signature;
        store_relaxed(to(peer).intent, epoch());
      }
    }
    __syncthreads();
    pause(Moment::kWhileGreeting);
    if constexpr (kOverNetwork) {
      int bytes = offsetof(Greeting, counts) + call_.greeting_counts * sizeof(int32_t);
      for (int peer = warp_id(); peer < size(); peer += kWarps)
        ship<Mailbox>(peer, &greeting_to(peer), bytes, to(peer).greeted, epoch());
    } else if (int peer = kThreads - 1 - threadIdx.x; peer < size()) {
      // The last warps do it, since the first have the most to do.
      fence_sequential();  // Releases the greeting, and pairs with the fence in withdraw().
      store_relaxed(to(peer).greeted, epoch());
    }
  }

  // Waits for every rank's greeting. No peer's buffer may be touched unless it returns true.
  __device__ bool meet() {
    if (met_) return true;
    int peer = threadIdx.x;
    if (!agree(peer >= size() || await_peer(from(peer).greeted, epoch(), peer, Cause::kMissing))) {
      return false;
    }
    bool agreed = true;
    if (peer < size()) {
      uint64_t signature = greeting_from(peer).signature;
      agreed = !adopt_quit(peer);
      if (agreed && signature != call_.signature) agreed = fail(Cause::kMismatch, peer);
    }
    // From the other end of the block, so that these loads overlap the ones above.
    for (int i = kThreads - 1 - threadIdx.x; i < call_.shared_buffers * size(); i += kThreads) {
      int slot = small_quotient(i, size()), owner = i - slot * size();
      addresses()[i] = peers()[owner].pool + greeting_from(owner).offsets[slot];
    }
    met_ = agree(agreed);
    pause(Moment::kAfterMeeting);
    return met_;
  }

  // Returns whether all threads say `ok`, and fails the block if not.
  __device__ bool agree(bool ok) {
    failed_ |= !__syncthreads_and(ok);
    return !failed_;
  }

  // Over a network, a warp sends `peer` what it has written to its `Record` in the mirror, and
  // then `flag`. Those bytes must stay as they are until the peer is known to have read them.
  template <class Record>
  __device__ void ship(int peer, const void* data, int bytes, uint64_t& flag,
                       uint64_t value) const {
    __syncwarp();
    if (lane_id() == 0) store_release_here(flag, value);
    if (peer == rank()) return;
    network::put_with_signal(remote<Record>(peer, data), data, bytes, remote<Record>(peer, &flag),
                             value, peers()[peer].network_address);
  }

  // Any thread may call the rest by itself.

  // Releases a word of this rank's `Record` at `peer`. Over a network, two may overtake each other.
  template <class Record>
  __device__ void tell(int peer, uint64_t& word, uint64_t value) const {
    if constexpr (kOverNetwork) {
      if (peer != rank())
        return network::set_signal(remote<Record>(peer, &word), value,
                                   peers()[peer].network_address);
    }
    store_release(word, value);
  }

  // Like tell(), for a word that one warp raises. It never falls, since the network adds to it.
  template <class Record>
  __device__ void raise(int peer, uint64_t& word, uint64_t value) const {
    if constexpr (kOverNetwork) {
      if (peer != rank())
        network::add_to_signal(remote<Record>(peer, &word), value - word,
                               peers()[peer].network_address);
    }
    store_release(word, value);
  }

  __device__ void pause(Moment moment) const {
    if (call_.self.delays.moments >> int(moment) & 1) delay(call_.self.delays);
  }

  // Records the first failure. Always returns false.
  __device__ bool fail(Cause cause, int culprit) const {
    Verdict verdict = Verdict::of(epoch(), call_.kind, cause, culprit);
    auto* recorded = reinterpret_cast<unsigned long long*>(&call_.self.control->verdict);
    if (atomicCAS(recorded, 0, verdict.word) == 0)
      store_relaxed(*call_.self.host_verdict, verdict.word);
    return false;
  }

  // Whether a wait for `peer` should go on: nothing has failed, and there is time left.
  __device__ bool has_patience(Stopwatch& watch, int peer, Cause if_late) const {
    return is_worth_waiting(call_, watch.elapsed_ns(), peer, if_late);
  }

  __device__ bool await_peer(uint64_t& flag, uint64_t target, int peer, Cause if_late) const {
    Stopwatch watch;
    for (unsigned polls = 1; load_acquire(flag) < target; ++polls) {
      if (polls % kPollsPerCheck == 0 && !has_patience(watch, peer, if_late)) return false;
    }
    if constexpr (kOverNetwork) network::acquire(&flag);
    return true;
  }

 private:
  static constexpr unsigned kPollsPerCheck = 256;
  static constexpr uint64_t kQuietNs = 500'000;
  // These two keep a failure within a second of the timeout.
  static constexpr uint64_t kHeldUpNs = 200'000'000;
  static constexpr uint64_t kGraceNs = 500'000'000;
  static constexpr uint64_t kLongestShareNs = 60'000'000'000;
  static constexpr uint64_t kSkipped = 1;  // Set in the progress of a share that did not run.

  struct State {
    uint64_t epoch;
    uint64_t verdict;
    uint64_t steps;
    uint32_t position;
    int ticket;
  };

  __device__ static State& state() {
    __shared__ State state;
    return state;
  }
  __device__ static char* tables() {
    extern __shared__ __align__(kLineBytes) char dynamic_shared_memory[];
    return dynamic_shared_memory;
  }
  __device__ static Peer* peers() { return reinterpret_cast<Peer*>(tables()); }
  __device__ static char* workspace(int owner) {
    return reinterpret_cast<char*>(peers()[owner].workspace);
  }
  __device__ int slot_for(int peer) const { return kOverNetwork ? peer : rank(); }
  __device__ Fifo& fifo(int owner, int channel, int slot) const {
    return reinterpret_cast<Fifo*>(workspace(owner) +
                                   call_.self.fifos_offset())[channel * size() + slot];
  }
  // The symmetric address at `peer` of what lies in the mirror at `staged`.
  template <class Record>
  __device__ uint64_t* remote(int peer, const void* staged) const {
    return reinterpret_cast<uint64_t*>(reinterpret_cast<uint64_t>(staged) -
                                       call_.self.mirror_offset() +
                                       (rank() - peer) * int64_t{sizeof(Record)});
  }
  __device__ char** addresses() const { return reinterpret_cast<char**>(peers() + size()); }
  __device__ static uint64_t epoch() { return state().epoch; }
  __device__ static uint64_t finished() { return epoch() * 2; }

  __device__ uint64_t draw_ticket() const {
    uint64_t drawn =
        atomicAdd(reinterpret_cast<unsigned long long*>(&call_.self.control->tickets), 1);
    state().ticket = drawn % (1 << kTicketBits);
    return drawn >> kTicketBits;
  }

  // Returns false if an earlier call failed, in which case the workspace may be gone.
  __device__ bool start() {
    static_assert(kMaxRanks + 128 <= kThreads);
    Control& control = *call_.self.control;
    if (threadIdx.x < size()) peers()[threadIdx.x] = control.peers[threadIdx.x];
    if (threadIdx.x == kThreads - 1) state().epoch = draw_ticket();
    if (threadIdx.x == kThreads - 33) state().verdict = load_relaxed(control.verdict);
    if (threadIdx.x == kThreads - 65)
      state().position = call_.position ? *call_.position : call_.self.position;
    if (threadIdx.x == kThreads - 97) state().steps = load_relaxed(control.steps);
    __syncthreads();
    Verdict verdict{state().verdict};
    if (verdict.word != 0 && verdict.epoch() < epoch()) return false;
    if (state().position != call_.self.position) {
      Cause cause = state().position == kRefusal ? Cause::kRefused : Cause::kWrongMesh;
      agree(threadIdx.x != 0 || fail(cause, rank()));
    }
    return true;
  }

  // Out of line, to keep the many waits that call it short.
  __device__ __noinline__ static bool is_worth_waiting(const Call& call, uint64_t waited_ns,
                                                       int peer, Cause if_late) {
    if (load_relaxed(call.self.control->verdict) != 0) return false;
    if (waited_ns < kQuietNs) return true;
    Exchange exchange(call);
    Notice own = Notice::of(epoch(), waited_ns > call.self.timeout_ns / 2, call.signature);
    auto* sent = reinterpret_cast<unsigned long long*>(&call.self.control->notice);
    bool is_news =
        load_relaxed(call.self.control->notice) < own.word && atomicMax(sent, own.word) < own.word;
    uint64_t limit_ns = call.self.timeout_ns;
#pragma unroll 1
    for (int other = 0; other < exchange.size(); ++other) {
      if (is_news) exchange.tell<Mailbox>(other, exchange.to(other).notice, own.word);
      if (exchange.adopt_quit(other)) return false;
      // Ranks that disagree on the call may not even look in the same place for each other.
      Notice notice{load_relaxed(exchange.from(other).notice)};
      if (notice.epoch() == epoch() && notice.signature() != own.signature())
        return exchange.fail(Cause::kMismatch, other);
      // A peer that is itself kept waiting gets the time to say for whom.
      if (other == peer && notice.is_overdue() && notice.epoch() + 1 >= epoch())
        limit_ns += kHeldUpNs;
    }
    return waited_ns <= limit_ns || exchange.fail(if_late, peer);
  }

  // Takes over the verdict of a peer that quit in this call or an earlier one.
  __device__ bool adopt_quit(int peer) const {
    Verdict verdict{load_relaxed(from(peer).quit)};
    if (verdict.word == 0 || verdict.epoch() > epoch()) return false;
    return !fail(verdict.cause(), verdict.culprit());
  }

  // This rank's own shares are awaited even after a failure, since they may still be writing.
  __device__ bool await_own(uint64_t& flag, uint64_t target) const {
    Stopwatch watch;
    uint64_t progress;
    for (unsigned polls = 1; (progress = load_acquire(flag)) < target; ++polls) {
      if (polls % kPollsPerCheck == 0 &&
          watch.elapsed_ns() > 2 * call_.self.timeout_ns + kLongestShareNs) {
        fail(Cause::kStalled, rank());
        trap();
      }
    }
    return (progress & kSkipped) == 0;
  }

  __device__ bool involves_peers(int phase) const {
    return call_.one_sided && phase >= call_.greeting_phase;
  }

  __device__ void await_phase(int phase) {
    uint64_t target = finished();
    int sources = involves_peers(phase) ? size() : 1;
    if (sources * shares() == 1) return;
    bool ok = !failed_;
    for (int i = threadIdx.x; i < sources * shares(); i += kThreads) {
      int distance = small_quotient(i, shares());
      int source = rank() + distance - (rank() + distance < size() ? 0 : size());
      uint64_t& flag = from(source).progress[phase][i - distance * shares()];
      if (distance == 0) {
        ok &= await_own(flag, target);
      } else if (ok) {
        ok = await_peer(flag, target, source, Cause::kStalled);
      }
    }
    agree(ok);
  }

  // Releases what this share read and wrote. Peers never hear of a share that was skipped.
  __device__ void finish_share(int phase, int share) const {
    __syncthreads();
    int peer = threadIdx.x;
    uint64_t progress = finished() | (failed_ ? kSkipped : 0);
    if (involves_peers(phase)) {
      if (peer == rank() || (peer < size() && !failed_))
        store_release(to(peer).progress[phase][share], progress);
    } else if (peer == rank() && shares() > 1) {
      store_release_here(to(peer).progress[phase][share], progress);
    }
    if (threadIdx.x == kThreads - 1) {
      if (shares() > 1) {
        draw_ticket();
      } else {
        ++state().ticket;
      }
    }
    __syncthreads();
  }

  // Takes this rank's buffers back, since XLA will reuse them. A peer that has not begun its
  // greeting will see `quit` in meet(). One that has must finish writing, or quit too.
  __device__ void withdraw() const {
    int peer = threadIdx.x;
    if (peer < size() && peer != rank()) {
      tell<Mailbox>(peer, to(peer).quit, load_relaxed(call_.self.control->verdict));
      fence_sequential();
      if (call_.last_writing_phase != kNoPhase && load_relaxed(from(peer).intent) >= epoch()) {
        Stopwatch watch;
        uint64_t target = finished();
        for (int share = 0; share < shares() && load_acquire(from(peer).quit) == 0;) {
          if (load_acquire(from(peer).progress[call_.last_writing_phase][share]) >= target) {
            ++share;
          } else if (watch.elapsed_ns() > kGraceNs) {
            trap();
          }
        }
      }
    }
    __syncthreads();
  }

  __device__ static void trap() {
    fence_sequential();  // Lets the verdict reach the host first.
    __trap();
  }

  const Call& call_;
  bool met_ = false;
  bool failed_ = false;
};

}  // namespace moe
