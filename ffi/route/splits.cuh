// Turns the lengths of consecutive runs of tokens into expert ids, which are then routed as usual.
#pragma once

#include <cub/block/block_scan.cuh>

#include "comm/comm.cuh"
#include "route/placement.h"

namespace moe {

// Returns false, in at least one thread, for a negative split or a run past the last token.
inline __device__ __noinline__ bool write_ids_of_runs(const Routing& routing, Range tokens,
                                                      int* ends) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  Range own = Range{0, routing.experts}.part(threadIdx.x, kThreads);
  bool is_sound = true;
  int64_t end = 0;
  for (int run = own.begin; run < own.end; ++run) {
    ends[run] = routing.splits[run];
    is_sound &= ends[run] >= 0;
    end += ends[run];
  }
  Scan(storage).ExclusiveSum(end, end);
  for (int run = own.begin; run < own.end; ++run) ends[run] = end += ends[run];
  __syncthreads();
  for (int token = tokens.begin + threadIdx.x; token < tokens.end; token += kThreads) {
    int low = 0, high = routing.experts;
    while (low < high) {
      int middle = (low + high) / 2;
      ends[middle] > token ? high = middle : low = middle + 1;
    }
    routing.ids[token] = low < routing.experts ? low : -1;
  }
  return is_sound && end <= routing.placement.tokens;
}

// The whole block calls it, before it routes `tokens`. Bad splits fail the group.
MOE_INLINE bool expand_splits(Comm& comm, const Routing& routing, Range tokens) {
  if (!routing.splits) return true;
  bool is_sound = write_ids_of_runs(routing, tokens, static_cast<int*>(comm.block_memory()));
  return comm.sync_ok(is_sound || comm.fail(Cause::kRefused, comm.rank()));
}

}  // namespace moe
