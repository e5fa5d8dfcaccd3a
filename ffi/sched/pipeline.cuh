// Runs a work item as a pipeline of steps. In each step every rank produces something for the same
// item of the others, and `lag` steps later they consume it, while it is still in the L2 cache.
//
// The warps draw turns in order. In turn n a warp produces step n, and then consumes step
// n - lag. Producing never waits, so the earliest unfinished turn of all ranks can always end. The
// control warp has turn 0, and relays the flags of all steps before it goes on.
#pragma once

#include "comm/steps.cuh"

namespace moe {

// Each warp holds one turn, so none gets further than lag + kWarps past the signalled steps.
constexpr int kMaxLag = StepFlags::kWindow - kWarps;

// The whole block calls it, after the handshake, with the same `steps` and `lag` on all ranks. A
// warp calls `produce(step)` and `consume(step, fetch(step))`. It fetches before the step is ready,
// which hides the latency of those loads. Returns false in a warp that knows of a failure.
template <class Produce, class Fetch, class Consume>
MOE_INLINE bool run_pipeline(const Comm& comm, int item, Range steps, int lag, Produce produce,
                             Fetch fetch, Consume consume) {
  __shared__ int drawn;
  if (threadIdx.x == 0) drawn = kWarps;
  StepFlags flags(comm, item);
  lag = min(lag, steps.size());
  // The shuffle tells the compiler that all lanes agree, so it need not prepare for divergence.
#pragma unroll 1
  for (int turn = kControlWarp - warp_id();; turn = lane_id() == 0 ? atomicAdd(&drawn, 1) : 0) {
    turn = __shfl_sync(kAllLanes, turn, 0);
    int consumed = turn - lag;
    decltype(fetch(0)) fetched{};
    if (unsigned(consumed) < steps.size()) fetched = fetch(steps.begin + consumed);
    if (turn < steps.size()) {
      produce(steps.begin + turn);
      flags.set_produced(turn);
    }
    // Even the control warp works before and after it relays, as small calls have few steps.
    if (turn == 0 && !flags.relay(steps.size())) return false;
    if (consumed >= steps.size()) return true;
    if (consumed < 0) continue;
    if (!flags.wait(consumed)) return false;
    consume(steps.begin + consumed, fetched);
  }
}

}  // namespace moe
