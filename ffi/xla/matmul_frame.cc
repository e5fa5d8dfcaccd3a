#include "xla/matmul_frame.h"

namespace moe {
namespace {

using MatmulBuffers = BuffersByRole<MatmulRole>;

mma::GroupedMatmul describe(const MatmulBuffers& buffers, const MatmulAttributes& attributes) {
  using Role = MatmulRole;
  mma::GroupedMatmul matmul{};
  matmul.result = MatmulResult(attributes.result);
  matmul.projections = attributes.projections;
  matmul.activation = {ActivationKind(attributes.activation), attributes.limit, attributes.alpha};
  matmul.zeroes_unused_rows = attributes.zeroes_unused_rows;
  matmul.zeroes_empty_spares = attributes.zeroes_empty_spares;
  matmul.allows_tf32 = attributes.allows_tf32;
  matmul.expected_rows = attributes.expected_rows;
  matmul.shared_sms = attributes.shared_sms;
  matmul.kernels = MatmulKernels(attributes.kernels);
  require(matmul.projections >= 1 && matmul.projections <= mma::kMostProjections, "projections",
          "is out of range");

  matmul.type = FloatType(attributes.type);
  ffi::DataType type = data_type(matmul.type);
  auto codes_if = [&](Role scales) { return buffers.count(scales) ? ffi::F8E4M3FN : type; };
  auto blocks = [](int width) { return ceil_div(width, kFp8Block); };
  int height = dimension(buffers.at(Role::kWeights), 1),
      width = dimension(buffers.at(Role::kWeights), 2);
  bool is_transposed = buffers.count(Role::kWeightScales);
  int input_width = matmul.input_width = is_transposed ? width : height;
  int output_width = matmul.output_width = is_transposed ? height : width;
  // The weights come as all members of one projection, and then those of the next.
  matmul.members.resize(ceil_div<size_t>(buffers.count(Role::kWeights), matmul.projections));
  int64_t groups = 0;
  for (size_t i = 0; i < matmul.members.size(); ++i) {
    auto& member = matmul.members[i];
    groups += member.groups = dimension(buffers.at(Role::kWeights, i), 0);
    for (int projection = 0; projection < matmul.projections; ++projection) {
      member.weights[projection] =
          checked(buffers.at(Role::kWeights, projection * matmul.members.size() + i),
                  codes_if(Role::kWeightScales), {member.groups, height, width});
    }
  }
  matmul.group_sizes = checked<int32_t>(buffers.at(Role::kGroupSizes), ffi::S32, {groups});

  bool gathers_inputs = buffers.count(Role::kInputTokens);
  bool gathers_outputs = buffers.count(Role::kOutputTokens);
  int rows = matmul.rows =
      dimension(buffers.at(gathers_inputs ? Role::kInputTokens : Role::kInputs), 0);
  matmul.tokens = dimension(buffers.at(gathers_outputs ? Role::kOutputs : Role::kInputs), 0);
  matmul.input_tokens = buffers.data<int32_t>(Role::kInputTokens, 0, ffi::S32, {rows});
  matmul.output_tokens = buffers.data<int32_t>(Role::kOutputTokens, 0, ffi::S32, {rows});
  int input_rows = gathers_inputs ? matmul.tokens : rows;
  matmul.inputs =
      checked(buffers.at(Role::kInputs), codes_if(Role::kInputScales), {input_rows, input_width});
  matmul.input_scales =
      buffers.data<float>(Role::kInputScales, 0, ffi::F32, {input_rows, blocks(input_width)});
  matmul.activated =
      buffers.data(Role::kActivated, 0, codes_if(Role::kActivatedScales), {rows, output_width});
  matmul.activated_scales =
      buffers.data<float>(Role::kActivatedScales, 0, ffi::F32, {rows, blocks(output_width)});
  matmul.row_weights = buffers.data<float>(Role::kRowWeights, 0, ffi::F32, {rows});
  matmul.dots =
      buffers.data<float>(Role::kDots, 0, ffi::F32, {ceil_div(input_width, kChunkColumns), rows});
  int rank = matmul.adapter_width =
      buffers.count(Role::kNarrow) ? dimension(buffers.at(Role::kNarrow), 1) : 0;
  matmul.narrow = buffers.data(Role::kNarrow, 0, type, {rows, rank});
  bool gives_outputs = matmul.result == MatmulResult::kOutputs;
  auto of_adapter = [&](Role role, int index, bool faces_outputs) {
    return buffers.data(
        role, index, type,
        {groups, faces_outputs ? rank : input_width, faces_outputs ? output_width : rank});
  };
  matmul.narrowing = of_adapter(Role::kNarrowing, 0, !gives_outputs);
  matmul.tile_counter =
      checked<int32_t>(buffers.at(Role::kTileCounter), ffi::S32, {matmul.counters()});
  for (int i = 0; i < mma::kMostProjections; ++i) {
    matmul.adapters[i] = of_adapter(Role::kAdapters, i, gives_outputs);
    matmul.outputs[i] = buffers.data(Role::kOutputs, i, type,
                                     {gathers_outputs ? matmul.tokens : rows, output_width});
    matmul.weight_scales[i] = buffers.data<float>(Role::kWeightScales, i, ffi::F32,
                                                  {groups, blocks(height), blocks(width)});
    matmul.biases[i] = buffers.data(Role::kBiases, i, type, {groups, output_width});
    matmul.hidden[i] = buffers.data(Role::kHidden, i, type, {rows, input_width});
    matmul.hidden_gradients[i] = buffers.data(Role::kHiddenGradients, i, type, {rows, input_width});
  }
  return matmul;
}

// Whether the call has just the arrays that the kernels take for its result and its activation.
bool has_fitting_arrays(const MatmulBuffers& buffers, const mma::GroupedMatmul& matmul) {
  using Role = MatmulRole;
  auto has = [&](Role role, int count) { return buffers.count(role) == size_t(count); };
  int projections = matmul.projections, activated = matmul.activation.projections();
  bool is_fp8 = matmul.weight_scales[0], gives_outputs = matmul.result == MatmulResult::kOutputs;
  bool multiplies_codes = is_fp8 && gives_outputs;
  if (!has(Role::kWeightScales, is_fp8 * projections) ||
      !has(Role::kInputScales, multiplies_codes) ||
      !has(Role::kActivatedScales, multiplies_codes && activated) ||
      (is_fp8 && matmul.result == MatmulResult::kWeights) ||
      (is_fp8 && matmul.hidden[0] && matmul.zeroes_unused_rows))
    return false;
  int adapters = !matmul.narrow ? 0 : gives_outputs ? projections : 1;
  bool takes_adapters =
      matmul.result != MatmulResult::kWeights &&
      (!multiplies_codes || (has(Role::kOutputs, projections) && !matmul.row_weights));
  if (!has(Role::kAdapters, adapters) || (adapters && !takes_adapters)) return false;
  bool gathers = matmul.input_tokens || matmul.output_tokens;
  if (matmul.narrowing && (!adapters || !gathers || multiplies_codes || matmul.zeroes_unused_rows))
    return false;
  if (matmul.output_tokens && (matmul.input_tokens || projections > 1)) return false;
  if (gives_outputs) {
    return !matmul.output_tokens && (has(Role::kBiases, 0) || has(Role::kBiases, projections)) &&
           (has(Role::kOutputs, projections) || (activated && has(Role::kOutputs, 0))) &&
           (!activated || (activated == projections && matmul.activated));
  }
  if (!has(Role::kOutputs, projections)) return false;
  if (matmul.result == MatmulResult::kWeights) return !activated;
  return !matmul.input_tokens && has(Role::kHidden, activated) &&
         has(Role::kHiddenGradients, activated) &&
         (!activated || (matmul.row_weights && matmul.dots));
}

}  // namespace

mma::GroupedMatmul describe_matmul(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                   RoleTable roles, RoleTable places,
                                   const MatmulAttributes& attributes) {
  MatmulBuffers buffers(operands, results, roles, places);
  buffers.require_results_apart();
  mma::GroupedMatmul matmul = describe(buffers, attributes);
  require(has_fitting_arrays(buffers, matmul), "the matmul",
          "has arrays that no kernel takes together");
  return matmul;
}

}  // namespace moe
