// A failed call poisons its results: it fills them with rows that cannot be taken for data, zero
// counts and an empty plan.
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
  int64_t choices = dispatch.plan.tokens * dispatch.plan.top_k;
  int local_experts = ceil_div(dispatch.experts, ranks);
  auto fill = [](int32_t* to, int64_t count, uint64_t value) {
    fill_bytes(to, count * sizeof(*to), value);
  };
  fill(dispatch.plan.ranks, choices, kMinusOnes);
  fill(dispatch.plan.rows, choices, kMinusOnes);
  fill(route.group_sizes, local_experts, 0);
  // A row collective shows no counts, and keeps these to refuse all later calls along its plan.
  fill(route.expert_counts, local_experts, dispatch.splits ? kFaulties : 0);
  fill(route.expert_load, dispatch.experts, 0);
  fill(route.send_counts, ranks, 0);
  fill(route.recv_counts, ranks, 0);
  fill(route.dropped, 1, 0);
  fill(route.invalid, 1, 0);
  if (dispatch.splits) fill(dispatch.received_splits, dispatch.experts, 0);
  fill_bytes(route.kept, choices, false);
  if (dispatch.plan.layout.kind == LayoutKind::kPerRank)
    fill(route.expert_ids, ranks * choices, kMinusOnes);
  poison(dispatch.plan.layout, dispatch.payload);
}

inline __device__ __noinline__ void poison(const Scale& scale) {
  const Plan& plan = scale.plan;
  int64_t dot_bytes = scale.codec.weight_bytes();
  if (scale.scales) fill_bytes(scale.scaled, plan.layout.rows * scale.row_bytes, kNans);
  if (scale.takes_dots) fill_bytes(scale.dots, dot_bytes * plan.tokens * plan.top_k, kNans);
}

inline __device__ __noinline__ void poison(const Combine& combine) {
  fill_bytes(combine.out, combine.plan.tokens * combine.row_bytes, combine.poison);
}

}  // namespace moe
