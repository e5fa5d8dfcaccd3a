// Turns the lengths of consecutive runs of tokens into expert ids, which are then routed as usual.
#pragma once

#include <cub/block/block_scan.cuh>

#include "device/exchange.cuh"
#include "kernels/launch.h"

namespace moe {

// Returns false, in at least one thread, for a negative split or a run past the last token.
inline __device__ __noinline__ bool write_ids_of_runs(const Dispatch& dispatch, Range tokens,
                                                      int* ends) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  Range own = Range{0, dispatch.experts}.part(threadIdx.x, kThreads);
  bool is_sound = true;
  int64_t end = 0;
  for (int run = own.begin; run < own.end; ++run) {
    ends[run] = dispatch.splits[run];
    is_sound &= ends[run] >= 0;
    end += ends[run];
  }
  Scan(storage).ExclusiveSum(end, end);
  for (int run = own.begin; run < own.end; ++run) ends[run] = end += ends[run];
  __syncthreads();
  for (int token = tokens.begin + threadIdx.x; token < tokens.end; token += kThreads) {
    int low = 0, high = dispatch.experts;
    while (low < high) {
      int middle = (low + high) / 2;
      ends[middle] > token ? high = middle : low = middle + 1;
    }
    dispatch.ids[token] = low < dispatch.experts ? low : -1;
  }
  return is_sound && end <= dispatch.plan.tokens;
}

// The whole block calls it, before it routes `tokens`. Unsound splits fail the group.
__device__ __forceinline__ bool expand_splits(Exchange& exchange, const Dispatch& dispatch,
                                              Range tokens) {
  if (!dispatch.splits) return true;
  bool is_sound = write_ids_of_runs(dispatch, tokens, static_cast<int*>(exchange.block_memory()));
  return exchange.agree(is_sound || exchange.fail(Cause::kRefused, exchange.rank()));
}

}  // namespace moe
