// The arithmetic of weighted redispatch and of the weights' gradient, which together are the
// backward pass of combine. Every algorithm uses it, so their results have the same bits.
#pragma once

#include "route/choices.cuh"
#include "rows/floats.cuh"
#include "rows/padding.cuh"

namespace moe {

template <class F>
MOE_INLINE typename F::Sum dot(const typename F::RowChunk& a, const typename F::RowChunk& b) {
  typename F::Sum sum = 0;
#pragma unroll
  for (int i = 0; i < F::kWords; ++i) {
    typename F::Values left = F::widen(a.words[i]), right = F::widen(b.words[i]);
#pragma unroll
    for (int j = 0; j < F::kCount; ++j) sum = fma(left[j], right[j], sum);
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    sum = add(sum, __shfl_xor_sync(kAllLanes, sum, distance));
  return sum;
}

// Multiplies a chunk of a token into each of its rows here. Each choice's lane adds to `own_dot`.
template <class F>
MOE_INLINE void multiply_chunk(const WeightedRedispatch& redispatch,
                               const Arrival<typename F::Sum>& arrival,
                               const typename F::RowChunk& x, int64_t offset,
                               typename F::Sum& own_dot) {
  int64_t bytes_left = redispatch.row_bytes - offset;
  for_each_lane(arrival.duplicates, [&](int lane) {
    int64_t start = __shfl_sync(kAllLanes, arrival.row, lane) * redispatch.row_bytes + offset;
    typename F::RowChunk y;
    if (redispatch.gives_dots) y.load(redispatch.y + start, bytes_left);
    if (redispatch.gives_rows) {
      auto weight = __shfl_sync(kAllLanes, arrival.weight, lane);
      typename F::RowChunk product;
#pragma unroll
      for (int i = 0; i < F::kWords; ++i)
        product.words[i] = F::narrow(F::scaled(x.words[i], weight));
      product.store(redispatch.rows + start, bytes_left);
    }
    if (redispatch.gives_dots) {
      auto part = dot<F>(x, y);
      if (lane == lane_id()) own_dot = add(own_dot, part);
    }
  });
}

// Zeroes what no choice writes: unused rows, and the dots of this rank's choices that do not move.
template <class Sum>
__device__ void zero_unused(const WeightedRedispatch& redispatch, int ranks, int item) {
  const Placement& placement = redispatch.placement;
  if (redispatch.gives_rows) {
    for_each_gap(
        placement.layout, [&](int group) { return placement.filled[group]; },
        [&](Range gap) { zero_rows(redispatch.rows, redispatch.row_bytes, gap, item); });
  }
  if (redispatch.gives_dots) {
    Range choices = Range{0, placement.tokens * placement.top_k}.part(item, work_items());
    for (int i = choices.begin + threadIdx.x; i < choices.end; i += kThreads) {
      if (!Choice{placement.ranks[i], placement.rows[i]}.moves(placement, ranks))
        static_cast<Sum*>(redispatch.dots)[i] = 0;
    }
  }
}

}  // namespace moe
