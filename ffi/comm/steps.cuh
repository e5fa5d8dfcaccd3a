// The flags of a pipeline, in which a work item consumes what the same item of every rank has
// produced a few steps earlier. The block's control warp does all signalling and polling, as in
// NCCL's Simple protocol, so the other workers never wait for a system-scope fence.
#pragma once

#include <climits>

#include "comm/handshake.cuh"

namespace moe {

class StepFlags {
 public:
  // The caller must not produce a step until the one that is so many earlier has been signalled.
  static constexpr int kWindow = 256;

  // The whole block calls it, after the handshake. Step 0 covers what the block has written so far.
  __device__ StepFlags(const Comm& comm, int item) : comm_(comm), item_(item) {
    if (threadIdx.x < kWindow) state().produced[threadIdx.x] = -1;
    if (threadIdx.x == 0) state().ready = 0;
    __syncthreads();
  }

  // A worker says that it has written all of a step. Steps may end in any order.
  MOE_INLINE void set_produced(int step) const {
    __syncwarp();
    if (lane_id() == 0) publish(state().produced[step % kWindow], step);
  }

  // A worker waits until every rank has produced `step` and all before it, and then sees what they
  // wrote. It returns false if the call has failed. The control warp keeps the deadline for it.
  MOE_INLINE bool wait(int step) const {
    int ready = 0;
    while (lane_id() == 0 && (ready = read(state().ready)) <= step) __nanosleep(40);
    __syncwarp();
    return !__any_sync(kAllLanes, ready == kFailed);
  }

  // The control warp passes flags between the workers and the peers, until all ranks have produced
  // all `steps`. Returns false if a rank has not in time.
  MOE_INLINE bool relay(int steps) const {
    for (int sent = 0, ready = 0; ready < steps;) {
      int seen, slowest;
      auto has_news = [&] {
        sent = signal_produced(sent);
        seen = steps, slowest = comm_.rank();
        // This rank is among those polled, so there is no news until it has sent more itself.
        if (sent == ready) return __nanosleep(20), false;
#pragma unroll 1
        for (int peer = lane_id(); peer < comm_.size(); peer += 32) {
          FlaggedWord word = load_relaxed(comm_.inbox(peer).steps_produced[item_]);
          int produced = word.has(Comm::epoch()) ? word.low : 0;
          if (produced < seen) seen = produced, slowest = peer;
        }
        return seen > ready;
      };
      bool ok = comm_.poll_together(has_news, [&] { return slowest; });
      fence_acquire();  // Only now, since each acquire empties the workers' L1 cache.
      ready = ok ? __reduce_min_sync(kAllLanes, seen) : kFailed;
      __syncwarp();
      if (lane_id() == 0) publish(state().ready, ready);
      if (!ok) return false;
    }
    return true;  // This rank is among those that it has heard from, so it has sent its last flag.
  }

 private:
  static constexpr int kFailed = INT_MAX;

  struct State {
    int produced[kWindow];  // Each holds the number of a finished step.
    int ready;
  };

  __device__ static State& state() {
    __shared__ State state;
    return state;
  }

  // These are read-modify-writes, because compute-sanitizer reports atomic loads and stores as
  // races.
  __device__ static void publish(int& word, int value) {
    atomic<cuda::thread_scope_block>(word).exchange(value, cuda::memory_order_release);
  }
  __device__ static int read(int& word) {
    return atomic<cuda::thread_scope_block>(word).fetch_max(-1, cuda::memory_order_acquire);
  }

  // Tells all ranks if the workers have finished the steps after the `sent` that they know of.
  MOE_INLINE int signal_produced(int sent) const {
    int step = sent + lane_id();
    unsigned unfinished = __ballot_sync(kAllLanes, read(state().produced[step % kWindow]) != step);
    int produced = sent + (unfinished == 0 ? 32 : first_lane(unfinished));
    if (produced == sent) return sent;
    __syncwarp();
    fence_release();
    inject_delay(comm_.self(), DelayPoint::kBeforeSignal);
#pragma unroll 1
    for (int peer = lane_id(); peer < comm_.size(); peer += 32)
      comm_.send_word(comm_.outbox(peer).steps_produced[item_], produced);
    return produced;
  }

  const Comm& comm_;
  int item_;
};

}  // namespace moe
