// How many rows a grouped matmul computes, for the kernels that go on with its result.
#pragma once

#include "base/threads.cuh"

namespace moe::mma {

// The whole warp calls it. Negative sizes count as 0, and groups are cut off at the last row.
MOE_INLINE int used_rows(const int32_t* group_sizes, int groups, int rows) {
  int64_t used = 0;
  for (int group = lane_id(); group < groups; group += 32) used += max(group_sizes[group], 0);
  for (int distance = 1; distance < 32; distance *= 2)
    used += __shfl_xor_sync(kAllLanes, used, distance);
  return min(used, int64_t{rows});
}

}  // namespace moe::mma
