// What one rank can do to another: put, signal and wait. The handshake, the barrier and the FIFOs
// are built on these. Every wait has a deadline, and returns false once the group has failed.
#pragma once

#include "comm/flagged.cuh"
#include "comm/pacing.cuh"
#include "comm/rank.cuh"
#include "comm/wait_totals.cuh"

namespace moe {

// What a rank tells the others during a long wait, so that the error names the right rank and
// cause. It is overdue once it has waited for half of the timeout.
struct Heartbeat {
  uint64_t word;

  __device__ static Heartbeat of(uint64_t epoch, bool overdue, uint64_t signature) {
    return {epoch << 16 | uint64_t(overdue) << 15 | (signature & 0x7fff)};
  }
  __device__ uint64_t epoch() const { return word >> 16; }
  __device__ bool is_overdue() const { return word >> 15 & 1; }
  __device__ uint64_t signature() const { return word & 0x7fff; }
};

// Any thread may make a call by itself, unless a comment says otherwise. `Box` is the type of the
// outbox that holds the flag: Mailbox or Fifo.
class Comm : public Rank {
 public:
  static constexpr unsigned kPollsPerCheck = 32;

  using Rank::Rank;

  // The whole warp calls it, after writing `data` in its outbox for `peer`. A thread of the peer
  // whose wait() sees `value` in `flag` then sees those bytes. They must stay as they are until the
  // peer is known to have read them.
  template <class Box>
  __device__ void put_signal(int peer, const void* data, int bytes, uint64_t& flag,
                             uint64_t value) const {
    __syncwarp();
    Backend::put_signal(link<Box>(peer), data, bytes, flag, value);
  }

  // Stores a value for this call in an outbox. It is relaxed, and orders nothing else.
  __device__ void send_word(FlaggedWord& to, uint64_t value) const {
    store_flagged_word(self(), to, value, epoch());
  }

  // Sets a flag at `peer`, with a release. Over a network, two signals may overtake each other.
  template <class Box>
  __device__ void signal(int peer, uint64_t& flag, uint64_t value) const {
    Backend::signal(link<Box>(peer), flag, value);
  }

  // Like signal(), but the peer never sees the flag fall. Only one warp may ever raise a flag.
  template <class Box>
  __device__ void raise(int peer, uint64_t& flag, uint64_t value) const {
    Backend::raise(link<Box>(peer), flag, value);
  }

  // Waits until `peer` has set a flag in an inbox to `target` or more, and acquires it. If the
  // group's timeout passes first, the group fails with `if_late` and blames `peer`.
  __device__ bool wait(uint64_t& flag, uint64_t target, int peer, Cause if_late) const {
    auto has_come = [&] { return load_acquire(flag) >= target; };
    if (!poll(has_come, [&] { return peer; }, if_late)) return false;
    Backend::acquire(flag);
    return true;
  }

  // Spins until `is_done()`, with the deadline of wait() but with no ordering of its own. It blames
  // `peer()`, which may change while it waits.
  template <class Done, class Blame>
  MOE_INLINE bool poll(Done is_done, Blame peer, Cause if_late) const {
    Stopwatch watch;
    for (unsigned polls = 1; !is_done(); ++polls) {
      if (polls % kPollsPerCheck == 0 && !keep_waiting(watch, peer(), if_late)) return false;
    }
    return true;
  }

  // Like poll(), for a whole warp: it spins until `is_done()` in all lanes at once, and all lanes
  // get the same result. A lane that is not done blames its own `peer()`.
  template <class Done, class Blame>
  MOE_INLINE bool poll_together(Done is_done, Blame peer) const {
    Stopwatch watch;
    for (unsigned polls = 1;; ++polls) {
      bool done = is_done();
      if (__all_sync(kAllLanes, done)) return true;
      if (polls % kPollsPerCheck == 0 &&
          !__all_sync(kAllLanes, done || keep_waiting(watch, peer(), Cause::kStalled)))
        return false;
    }
  }

  // Whether a wait for `peer` should go on: nothing has failed, and there is time left.
  __device__ bool keep_waiting(Stopwatch& watch, int peer, Cause if_late) const {
    return check_deadline(params(), watch.elapsed_ns(), peer, if_late);
  }

  // Records the rank's first failure, for all of its blocks and for the host. Returns false.
  __device__ bool fail(Cause cause, int culprit) const {
    Status status = Status::of(epoch(), params().kind, cause, culprit);
    auto* recorded = reinterpret_cast<unsigned long long*>(&self().control->status);
    if (atomicCAS(recorded, 0, status.word) == 0) store_relaxed(self().report->status, status.word);
    return false;
  }

  // Whether `peer` has aborted this call or an earlier one. If so, this rank fails for its reason.
  __device__ bool has_aborted(int peer) const {
    Status status{load_relaxed(inbox(peer).aborted)};
    if (status.word == 0 || status.epoch() > epoch()) return false;
    return !fail(status.cause(), status.culprit());
  }

  // A block barrier that returns whether all threads are `ok`. If not, the block has failed().
  __device__ bool sync_ok(bool ok) {
    failed_ |= !__syncthreads_and(ok);
    return !failed_;
  }
  __device__ bool failed() const { return failed_; }

  __device__ bool earlier_call_failed() const {
    Status status{state().status};
    return status.word != 0 && status.epoch() < epoch();
  }

  // The whole block calls it. The call fails if the host has given up waiting for a rank, if the
  // running program has this device elsewhere in its mesh than the group, or over a refused
  // placement.
  MOE_INLINE bool check_arguments() {
    int absent = params().absent_rank;
    Cause cause = absent >= 0                           ? Cause::kMissing
                  : state().position != self().position ? Cause::kWrongMesh
                  : state().is_refused                  ? Cause::kRefused
                                                        : Cause::kNone;
    if (cause == Cause::kNone) return true;
    sync_ok(threadIdx.x != 0 || fail(cause, absent >= 0 ? absent : rank()));
    return false;
  }

  // Ends the CUDA context, for when returning would let XLA reuse memory that may still be written.
  __device__ void trap() const {
    store_release(self().report->has_trapped, 1);
    fence_sc();  // Lets the report reach the host first.
    __trap();
  }

 private:
  // Out of line, to keep the many waits that call it short.
  __device__ __noinline__ static bool check_deadline(const CommParams& params, uint64_t waited_ns,
                                                     int peer, Cause if_late) {
    constexpr uint64_t kFirstHeartbeatNs = 500'000, kOverduePeerNs = 200'000'000;
    Control& control = *params.self.control;
    if (waited_ns < kShortestCountedWaitNs) return true;
    if (load_relaxed(control.status) != 0) return false;
    // Reading the host's memory in every thread would take the bus from the program's own copies.
    if (count_wait(params.self, peer, waited_ns))
      store_relaxed(control.timeout_ns, load_relaxed(params.self.report->timeout_ns));
    if (waited_ns < kFirstHeartbeatNs) return true;
    Comm comm(params);
    bool is_overdue = waited_ns > load_relaxed(control.timeout_ns) / 2;
    Heartbeat own = Heartbeat::of(epoch(), is_overdue, params.signature);
    auto* sent = reinterpret_cast<unsigned long long*>(&control.heartbeat);
    bool is_new =
        load_relaxed(control.heartbeat) < own.word && atomicMax(sent, own.word) < own.word;
#pragma unroll 1
    for (int other = 0; other < comm.size(); ++other) {
      if (is_new) comm.signal<Mailbox>(other, comm.outbox(other).heartbeat, own.word);
      if (comm.has_aborted(other)) return false;
      // Ranks that disagree on the call may not even look in the same place for each other.
      Heartbeat theirs{load_relaxed(comm.inbox(other).heartbeat)};
      if (theirs.epoch() == epoch() && theirs.signature() != own.signature())
        return comm.fail(Cause::kMismatch, other);
      // A peer that is itself waiting gets extra time to time out, and to name the real culprit.
      if (other == peer && theirs.is_overdue() && theirs.epoch() + 1 >= epoch())
        waited_ns -= min(waited_ns, kOverduePeerNs);
    }
    // The host may have raised the timeout since it was copied.
    return waited_ns <= load_relaxed(control.timeout_ns) ||
           waited_ns <= load_relaxed(params.self.report->timeout_ns) || comm.fail(if_late, peer);
  }

  bool failed_ = false;
};

}  // namespace moe
