// A failed call poisons its results: it fills them with rows that cannot be taken for data, zero
// counts and an empty placement.
#pragma once

#include "algos/calls.h"
#include "rows/copy.cuh"

namespace moe {

// A float of 16 bits or more whose bits are all set is a NaN, and an integer is -1.
constexpr uint64_t kNans = ~uint64_t{0};
constexpr uint64_t kMinusOnes = ~uint64_t{0};
constexpr uint64_t kFaulties = uint32_t(kFaulty) * 0x100000001u;

inline __device__ __noinline__ void poison(const Layout& layout, const Payload& payload) {
#pragma unroll 1
  for (int index = 0; index < payload.count; ++index) {
    const Field& field = payload.fields[index];
    fill_bytes(field.rows, layout.rows * field.row_bytes, field.poison);
  }
}

inline __device__ __noinline__ void poison(const Dispatch& dispatch, int ranks) {
  const RouteStatistics& route = dispatch.route;
  int64_t choices = dispatch.placement.tokens * dispatch.placement.top_k;
  int local_experts = ceil_div(dispatch.experts, ranks);
  auto fill = [](int32_t* to, int64_t count, uint64_t value) {
    fill_bytes(to, count * sizeof(*to), value);
  };
  fill(dispatch.placement.ranks, choices, kMinusOnes);
  fill(dispatch.placement.rows, choices, kMinusOnes);
  fill(route.group_sizes, local_experts, 0);
  // A row collective shows no counts, and keeps these to refuse all later calls along its
  // placement.
  fill(route.expert_counts, local_experts, dispatch.splits ? kFaulties : 0);
  fill(route.expert_load, dispatch.experts, 0);
  fill(route.send_counts, ranks, 0);
  fill(route.recv_counts, ranks, 0);
  fill(route.dropped, 1, 0);
  fill(route.invalid, 1, 0);
  if (dispatch.splits) fill(dispatch.received_splits, dispatch.experts, 0);
  fill_bytes(route.kept, choices, false);
  if (dispatch.placement.layout.kind == LayoutKind::kPerRank)
    fill(route.expert_ids, ranks * choices, kMinusOnes);
  poison(dispatch.placement.layout, dispatch.payload);
}

inline __device__ __noinline__ void poison(const WeightedRedispatch& redispatch) {
  const Placement& placement = redispatch.placement;
  int64_t dot_bytes = redispatch.codec.weight_bytes();
  if (redispatch.gives_rows)
    fill_bytes(redispatch.rows, placement.layout.rows * redispatch.row_bytes, kNans);
  if (redispatch.gives_dots)
    fill_bytes(redispatch.dots, dot_bytes * placement.tokens * placement.top_k, kNans);
}

inline __device__ __noinline__ void poison(const Combine& combine) {
  fill_bytes(combine.out, combine.placement.tokens * combine.row_bytes, combine.poison);
}

inline __device__ __noinline__ void poison(const Lending& lending) {
  int slots = lending.adds_gradients ? lending.local_experts : lending.spare_slots;
#pragma unroll 1
  for (int matrix = 0; matrix < lending.matrices; ++matrix) {
    fill_bytes(lending.adds_gradients ? lending.own[matrix] : lending.spare[matrix],
               slots * lending.expert_bytes, kNans);
  }
}

}  // namespace moe
