// A block of the matmuls with mma.sync. All of its warps copy the steps ahead into a ring of
// stages.
#pragma once

#include "mma/schedule.cuh"

namespace moe::mma {

constexpr int kSyncThreads = 256;
constexpr int kMostSyncStages = 8;

// Waits until at most `pending` of this thread's steps are still being copied.
MOE_INLINE void wait_for_copies(int pending) {
  if (pending >= kMostSyncStages - 2) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kMostSyncStages - 2) : "memory");
  } else if (pending >= 2) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (pending == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

// The whole block calls `compute(tile)` for each of its tiles, which must have a block barrier.
template <class Element, MatmulResult kResult, class Compute>
MOE_INLINE void for_each_tile(const Problem& problem, Compute compute) {
  __shared__ Tile next_tile;
  Schedule<Element, kResult> schedule(problem);
  Tickets tickets;
  for (;;) {
    if (warp_id() == 0) {
      int number = lane_id() == 0 ? tickets.next(problem) : 0;
      Tile tile = schedule.tile(__shfl_sync(kAllLanes, number, 0));
      if (lane_id() == 0) next_tile = tile;
    }
    __syncthreads();
    Tile tile = next_tile;
    if (tile.rows == 0) return;
    compute(tile);
  }
}

template <class Kernel>
void launch_with_stages(Kernel kernel, Problem problem, const Launch& launch, int stage_bytes) {
  constexpr int kStaticSharedBytes = 1024;  // At most.
  problem.stages =
      std::min((launch.shared_bytes - kStaticSharedBytes) / stage_bytes, kMostSyncStages);
  kernel<<<launch.blocks, kSyncThreads, problem.stages * stage_bytes, launch.stream>>>(problem);
}

}  // namespace moe::mma
