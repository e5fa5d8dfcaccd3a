// A handler's view of what a forward pass does around its matmuls.
// jax_moe_comm/_experts/inference.py gives the buffers their roles.
#pragma once

#include "mma/calls.h"
#include "xla/buffers.h"

namespace moe {

// As in mma::ChooseExperts. They are not read in a call with no router.
struct RouterAttributes {
  int32_t score;
  bool selects_by_scores;
  bool normalizes;
  int32_t num_groups;
  int32_t top_groups;
  int32_t scores_per_group;
  float logit_cap;
  float epsilon;
  float scale;
  int32_t experts;
  int32_t slots;
};

using PassBuffers = BuffersByRole<PassRole>;

mma::Quantise describe_quantising(const PassBuffers& buffers);
mma::SortChoices describe_sorting(const PassBuffers& buffers);
mma::Preparation describe_preparation(const PassBuffers& buffers, const RouterAttributes& router);
// Its `sums` are null if the call has no buffer for them.
mma::SumByToken describe_sums(const PassBuffers& buffers);

}  // namespace moe

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    moe::RouterAttributes, MOE_MEMBER(RouterAttributes, score),
    MOE_MEMBER(RouterAttributes, selects_by_scores), MOE_MEMBER(RouterAttributes, normalizes),
    MOE_MEMBER(RouterAttributes, num_groups), MOE_MEMBER(RouterAttributes, top_groups),
    MOE_MEMBER(RouterAttributes, scores_per_group), MOE_MEMBER(RouterAttributes, logit_cap),
    MOE_MEMBER(RouterAttributes, epsilon), MOE_MEMBER(RouterAttributes, scale),
    MOE_MEMBER(RouterAttributes, experts), MOE_MEMBER(RouterAttributes, slots));
