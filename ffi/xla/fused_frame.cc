#include "xla/fused_frame.h"

namespace moe {
namespace {

SortedArrivals describe_arrivals(Frame& frame, const RowFormat& token,
                                 const FusedAttributes& attributes, int rows) {
  int64_t count = attributes.arrivals, top_k = attributes.top_k;
  require(top_k >= 1 && top_k <= kMaxTopK, "top_k", "is out of range");
  require(attributes.source_tokens >= 1 && attributes.source_tokens * frame.ranks() <= INT_MAX &&
              count * top_k <= INT_MAX && token.bytes % 16 == 0 && token.bytes <= 1 << 30,
          "x", "has a size that a fused call cannot take");
  return {int(attributes.source_tokens),
          int(top_k),
          int(count),
          rows,
          token.bytes,
          frame.operand<int32_t>("the tokens' origins", count),
          frame.operand<int32_t>("the choices' rows", count * top_k),
          frame.operand<int32_t>("the rows' tokens", rows)};
}

Fetch describe_fetch(Frame& frame, Integers formats, LendingAttributes lending,
                     const FusedAttributes& attributes, const mma::GroupedMatmul& matmul) {
  RowFormat token(formats, 0);
  Fetch fetch{};
  fetch.arrivals = describe_arrivals(frame, token, attributes, matmul.rows);
  fetch.x = frame.operand<char>("x", attributes.source_tokens * token.bytes, Access::kShared);
  fetch.arrived = frame.result<char>("the tokens that arrive", attributes.arrivals * token.bytes);
  fetch.lending = describe_lending(frame, formats, lending);
  fetch.needed_matrices = attributes.needed_matrices;
  bool gathers = matmul.input_tokens || matmul.output_tokens;
  require(gathers && matmul.result != MatmulResult::kWeights && !lending.adds_gradients &&
              fetch.lending.expert_bytes % 16 == 0 && fetch.needed_matrices <= lending.matrices,
          "the matmul", "cannot wait for what is fetched");
  return fetch;
}

SendSums describe_send_sums(Frame& frame, Integers formats, const FusedAttributes& attributes,
                            const mma::GroupedMatmul& matmul) {
  RowFormat token(formats, 0);
  int64_t tokens = attributes.source_tokens;
  int64_t staged = tokens * staging_rows(attributes.top_k, frame.ranks());
  SendSums sums{};
  sums.arrivals = describe_arrivals(frame, token, attributes, matmul.rows);
  sums.type = token.codec.type;
  sums.ranks = frame.operand<int32_t>("route", tokens * attributes.top_k);
  if (attributes.is_weighted)
    sums.weights = frame.operand<float>("weights", attributes.arrivals * attributes.top_k);
  if (attributes.sums_computed_rows) {
    bool gives_inputs = matmul.result == MatmulResult::kInputs;
    require(
        (gives_inputs || (matmul.result == MatmulResult::kOutputs && matmul.projections == 1)) &&
            !matmul.input_tokens && !matmul.output_tokens &&
            matmul.activation.kind == ActivationKind::kNone && !matmul.zeroes_unused_rows &&
            matmul.type == sums.type &&
            (gives_inputs ? matmul.input_width : matmul.output_width) ==
                token.codec.values_in(token.bytes),
        "the matmul", "does not give the terms of the sums");
    sums.terms = matmul.computed_rows();
  } else {
    sums.terms = frame.operand<char>("the terms", matmul.rows * token.bytes);
  }
  sums.staging = frame.scratch(0, staged * token.bytes);
  sums.out = frame.result<char>("out", tokens * token.bytes);
  return sums;
}

}  // namespace

Lending describe_lending(Frame& frame, Integers formats, LendingAttributes attributes) {
  auto [local_experts, spare_slots, matrices, adds_gradients] = attributes;
  RowFormat format(formats, formats.size() / RowFormat::kIntegers - 1);
  require(frame.ranks() * (local_experts + spare_slots) <= kMaxExperts, "the group",
          "has too many slots");
  require(matrices >= 1 && matrices <= Lending::kMostMatrices, "matrices", "is out of range");
  int64_t own_bytes = local_experts * format.bytes, spare_bytes = spare_slots * format.bytes;
  Lending call{};
  call.spare_experts = frame.operand<int32_t>("spare_experts", frame.ranks() * spare_slots);
  call.local_experts = local_experts;
  call.spare_slots = spare_slots;
  call.matrices = matrices;
  call.expert_bytes = format.bytes;
  call.type = format.codec.type;
  call.adds_gradients = adds_gradients;
  for (int i = 0; i < matrices; ++i) {
    if (adds_gradients) {
      call.spare[i] = frame.operand<char>("the copies' gradients", spare_bytes, Access::kShared);
      call.own[i] = frame.result<char>("the gradients", own_bytes);
      copy_unless_same(call.own[i], frame.operand<char>("the gradients", own_bytes), own_bytes,
                       frame.caller().stream);
    } else {
      call.own[i] = frame.operand<char>("weights", own_bytes);
      call.spare[i] = frame.result<char>("the borrowed weights", spare_bytes, Access::kShared);
    }
  }
  return call;
}

Fused describe_fused(Frame& frame, Integers formats, LendingAttributes lending,
                     FusedAttributes attributes, RoleTable roles, RoleTable places,
                     MatmulAttributes matmul) {
  Fused call{};
  call.matmul = describe_matmul(frame.all_operands(), frame.all_results(), roles, places, matmul);
  require(call.matmul.members.size() <= 2 && !call.matmul.weight_scales[0], "the matmul",
          "has arrays that a fused call cannot take");
  call.window_counts = frame.result<uint32_t>("the windows' counts", kRowWindows);
  auto exchange = FusedExchange(attributes.exchange);
  if (exchange == FusedExchange::kFetch) {
    call.exchange = describe_fetch(frame, formats, lending, attributes, call.matmul);
  } else if (exchange == FusedExchange::kSendSums) {
    call.exchange = describe_send_sums(frame, formats, attributes, call.matmul);
  } else {
    call.exchange = describe_lending(frame, formats, lending);
  }
  return call;
}

}  // namespace moe
