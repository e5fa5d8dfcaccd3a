#include "xla/pass_frame.h"

namespace moe {
namespace {

using Role = PassRole;

int32_t* integers(const PassBuffers& buffers, Role role, std::initializer_list<int64_t> shape) {
  return checked<int32_t>(buffers.at(role), ffi::S32, shape);
}

// The router's arrays may have any width and any of the kernels' dtypes.
mma::FloatArray floats(const PassBuffers& buffers, Role role,
                       std::initializer_list<int64_t> shape) {
  if (!buffers.count(role)) return {};
  const ffi::AnyBuffer& buffer = buffers.at(role);
  return {static_cast<char*>(checked<void>(buffer, buffer.element_type(), shape)),
          float_type(buffer.element_type())};
}

mma::ChooseExperts describe_choosing(const PassBuffers& buffers, const RouterAttributes& router) {
  mma::ChooseExperts choose{};
  if (!buffers.count(Role::kRouter)) return choose;
  int tokens = choose.tokens = dimension(buffers.at(Role::kExpertIds), 0);
  int top_k = choose.top_k = dimension(buffers.at(Role::kExpertIds), 1);
  int hidden = choose.hidden = dimension(buffers.at(Role::kRouter), 0);
  int columns = choose.columns = dimension(buffers.at(Role::kRouter), 1);
  require(tokens <= kMostSmallTokens && top_k <= std::min(kMaxTopK, columns) &&
              columns <= kMostRouterColumns && router.num_groups >= 1 &&
              router.num_groups <= kMostRouterGroups && columns % router.num_groups == 0,
          "the router", "has a size that its kernel cannot take");
  choose.x = floats(buffers, Role::kRouterInputs, {tokens, hidden});
  require(choose.x.data, "the router's input", "is missing");
  choose.matrix = floats(buffers, Role::kRouter, {hidden, columns});
  choose.logit_bias = floats(buffers, Role::kRouterBias, {columns});
  choose.selection_bias = floats(buffers, Role::kSelectionBias, {columns});
  choose.is_real = buffers.data<bool>(Role::kIsReal, 0, ffi::PRED, {tokens});
  choose.replayed_ids = buffers.data<int32_t>(Role::kReplayedIds, 0, ffi::S32, {tokens, top_k});
  choose.slot_experts = buffers.data<int32_t>(Role::kSlotExperts, 0, ffi::S32, {router.slots});

  choose.score = RouterScore(router.score);
  choose.selects_by_scores = router.selects_by_scores;
  choose.normalizes = router.normalizes;
  choose.num_groups = router.num_groups;
  choose.top_groups = router.top_groups;
  choose.scores_per_group = router.scores_per_group;
  choose.logit_cap = router.logit_cap;
  choose.epsilon = router.epsilon;
  choose.scale = router.scale;
  choose.experts = router.experts;
  choose.slots = router.slots;

  choose.partial_logits = checked<float>(buffers.at(Role::kPartialLogits), ffi::F32,
                                         {ceil_div(hidden, kRouterRows), tokens, columns});
  // JAX has no 64-bit integers by default.
  choose.countdowns = checked<uint64_t>(buffers.at(Role::kCountdowns), ffi::U32,
                                        {ceil_div(tokens, kRouterTokens) + 1, 2});
  choose.logits = checked<float>(buffers.at(Role::kLogits), ffi::F32, {tokens, columns});
  choose.expert_ids = integers(buffers, Role::kExpertIds, {tokens, top_k});
  choose.slot_ids = integers(buffers, Role::kSlotIds, {tokens, top_k});
  choose.weights = checked<float>(buffers.at(Role::kWeights), ffi::F32, {tokens, top_k});
  return choose;
}

}  // namespace

mma::Quantise describe_quantising(const PassBuffers& buffers) {
  if (!buffers.count(Role::kCodes)) return {};
  const ffi::AnyBuffer& tokens = buffers.at(Role::kTokens);
  int rows = dimension(tokens, 0), width = dimension(tokens, 1);
  return {float_type(tokens.element_type()),
          rows,
          width,
          checked(tokens, tokens.element_type(), {rows, width}),
          checked(buffers.at(Role::kCodes), ffi::F8E4M3FN, {rows, width}),
          checked<float>(buffers.at(Role::kScales), ffi::F32, {rows, ceil_div(width, kFp8Block)})};
}

// After a dispatch, it sorts the choices that have arrived.
mma::SortChoices describe_sorting(const PassBuffers& buffers) {
  bool has_arrivals = buffers.count(Role::kArrivedIds);
  Role ids = has_arrivals ? Role::kArrivedIds : Role::kSlotIds;
  int tokens = dimension(buffers.at(ids), 0), top_k = dimension(buffers.at(ids), 1);
  int groups = dimension(buffers.at(Role::kGroupSizes), 0);
  int rows = dimension(buffers.at(Role::kRowChoices), 0);
  require(groups <= kMaxExperts && int64_t(tokens) * top_k <= 1 << 30, "expert_ids",
          "is too large");
  float* row_weights = buffers.data<float>(Role::kRowWeights, 0, ffi::F32, {rows});
  return {tokens,
          top_k,
          groups,
          rows,
          integers(buffers, ids, {tokens, top_k}),
          integers(buffers, Role::kGroupSizes, {groups}),
          integers(buffers, Role::kChoiceRows, {tokens, top_k}),
          integers(buffers, Role::kRowChoices, {rows}),
          integers(buffers, Role::kRowTokens, {rows}),
          integers(buffers, Role::kRunCounts, {groups, kSortRuns}),
          row_weights
              ? checked<float>(buffers.at(has_arrivals ? Role::kArrivedWeights : Role::kWeights),
                               ffi::F32, {tokens, top_k})
              : nullptr,
          row_weights};
}

mma::Preparation describe_preparation(const PassBuffers& buffers, const RouterAttributes& router) {
  return {describe_choosing(buffers, router), describe_quantising(buffers),
          describe_sorting(buffers)};
}

mma::SumByToken describe_sums(const PassBuffers& buffers) {
  const ffi::AnyBuffer &terms = buffers.at(Role::kTerms),
                       &choice_rows = buffers.at(Role::kChoiceRows);
  int tokens = dimension(choice_rows, 0), top_k = dimension(choice_rows, 1);
  int rows = dimension(terms, 0), width = dimension(terms, 1);
  require(top_k <= kMaxTopK, "top_k", "is out of range");
  ffi::DataType type = terms.element_type();
  return {float_type(type),
          tokens,
          top_k,
          rows,
          width,
          checked(terms, type, {rows, width}),
          integers(buffers, Role::kChoiceRows, {tokens, top_k}),
          buffers.data<float>(Role::kTermWeights, 0, ffi::F32, {tokens, top_k}),
          buffers.data(Role::kSums, 0, type, {tokens, width})};
}

}  // namespace moe
