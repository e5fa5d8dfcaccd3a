// The handshake opens a call. Each rank tells every other the call's signature and where its shared
// buffers are. XLA hands a kernel its buffers only when it starts, and may be using them for
// something else until then, so no rank may touch a peer's buffers before it has that message.
#pragma once

#include "comm/comm.cuh"

namespace moe {

// As a block starts, its last warp loads the rank's state, and the two before it may send the
// handshake. The others are free to run the kernel's prologue.
constexpr int kControlWarp = kWarps - 1;
constexpr int kFreeWarps = kWarps - 3;
constexpr int kFreeThreads = kFreeWarps * 32;

// All threads of a block make every call together, unless a comment says otherwise.
class Handshake {
 public:
  __device__ Handshake(Comm& comm, bool writes_to_peers)
      : comm_(comm), writes_to_peers_(writes_to_peers) {}

  // Work item 0 sends the handshake for its rank. A peer that receives it sees what earlier kernels
  // and phases wrote, and what this block wrote before its last barrier.
  MOE_INLINE void send() {
    if (warp_id() == kControlWarp) {
      declare_writes();  // Its fence also makes the stores below release.
      store_words(lane_id(), 32);
    }
    if constexpr (Backend::kIsNetwork) {
      __syncthreads();
      for (int peer = warp_id(); peer < comm_.size(); peer += kWarps) {
        comm_.put_signal<Mailbox>(peer, &comm_.handshake_to(peer), comm_.params().handshake_bytes,
                                  comm_.outbox(peer).handshake_flags[Comm::parity()], epoch());
      }
    }
  }

  // Over peer memory these replace send(), if peers need to see only what earlier kernels wrote.
  // The two sending warps fence first, so that the fence overlaps Rank::load_state().
  MOE_INLINE static void fence_for_early_send() { fence_release(); }
  MOE_INLINE void send_early() const {
    if (early_sender() < kEarlySenders) store_words(early_sender(), kEarlySenders);
  }

  // Waits for every rank's handshake, and returns whether the call can go on. Each block must call
  // it before it touches a peer's buffers. It is always a block barrier, at which a thread that is
  // not `ok` fails the block. Once it has succeeded, it is no more than that.
  MOE_INLINE bool wait(bool ok = true) {
    if (is_done_) return comm_.sync_ok(ok);
    if constexpr (Backend::kIsNetwork) {
      int peer = threadIdx.x;
      if (!comm_.sync_ok(peer >= comm_.size() ||
                         comm_.wait(comm_.inbox(peer).handshake_flags[Comm::parity()], epoch(),
                                    peer, Cause::kMissing)))
        return false;
    }
    if (writes_to_peers_ && warp_id() == kControlWarp) {
      declare_writes_once();
#pragma unroll 1
      for (int peer = lane_id(); peer < comm_.size(); peer += 32) ok &= !comm_.has_aborted(peer);
    }
#pragma unroll 1
    for (int i = early_sender() % kThreads; ok && i < words(); i += kThreads) {
      int index = small_quotient(i, comm_.size());
      ok = receive_word(i - index * comm_.size(), index);
    }
    is_done_ = comm_.sync_ok(ok);
    // Any earlier, the next kernel could take the SMs that a peer on the same GPU still needs.
    allow_next_launch();
    inject_delay(comm_.self(), DelayPoint::kAfterHandshake);
    return is_done_;
  }

  // The control warp may call it when it is idle, which spares wait() the fence.
  MOE_INLINE void declare_writes_once() {
    if (writes_to_peers_ && !has_declared_) declare_writes();
  }

 private:
  static constexpr int kEarlySenders = kControlWarp * 32 - kFreeThreads;

  // This thread's index among the early senders. In the free threads it wraps to a large number.
  __device__ static unsigned early_sender() { return threadIdx.x - kFreeThreads; }
  __device__ static uint64_t epoch() { return Comm::epoch(); }
  __device__ int words() const { return (1 + comm_.params().shared_buffers) * comm_.size(); }

  // Warns the peers that this block may write to their buffers: see abort_call() in barrier.cuh.
  MOE_INLINE void declare_writes() {
    has_declared_ = true;
#pragma unroll 1
    for (int peer = lane_id(); writes_to_peers_ && peer < comm_.size(); peer += 32)
      store_relaxed(comm_.outbox(peer).write_intent, epoch());
    inject_delay(comm_.self(), DelayPoint::kInHandshake);
    fence_sc();
  }

  MOE_INLINE void store_words(int thread, int threads) const {
    const CommParams& params = comm_.params();
    inject_delay(params.self, DelayPoint::kBeforeSignal);
#pragma unroll 1
    for (int i = thread; i < words(); i += threads) {
      int index = small_quotient(i, comm_.size());
      comm_.send_word(comm_.handshake_to(i - index * comm_.size()).words[index],
                      index == 0 ? params.signature : params.offsets[index - 1]);
    }
  }

  MOE_INLINE bool receive_word(int peer, int index) const {
    FlaggedWord word;
    auto has_come = [&] {
      word = load_acquire(comm_.handshake_from(peer).words[index]);
      return word.has(epoch());
    };
    if (!comm_.poll(has_come, [&] { return peer; }, Cause::kMissing)) return false;
    if (index == 0)
      return word.value() == comm_.params().signature || comm_.fail(Cause::kMismatch, peer);
    comm_.set_peer_buffer(index - 1, peer, word.value());
    return true;
  }

  Comm& comm_;
  const bool writes_to_peers_;
  bool has_declared_ = false;  // Only in the control warp.
  bool is_done_ = false;
};

}  // namespace moe
