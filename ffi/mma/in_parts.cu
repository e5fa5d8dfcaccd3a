// Splits off the parts of a grouped matmul that its kernel cannot do, as launches of their own.
#include "mma/problem.h"

namespace moe::mma {
namespace {

// A matmul of the same rows with an adapter's matrices. It has no other arrays yet.
GroupedMatmul with_adapter_matrices(const GroupedMatmul& matmul, char* first, char* second) {
  GroupedMatmul own{};
  own.result = matmul.result;
  own.type = matmul.type;
  own.rows = matmul.rows;
  own.projections = second ? 2 : 1;
  own.group_sizes = matmul.group_sizes;
  own.members = {{matmul.groups(), {first, second}}};
  own.allows_tf32 = matmul.allows_tf32;
  own.expected_rows = matmul.expected_rows;
  own.sms = matmul.sms;
  own.shared_sms = matmul.shared_sms;
  own.kernels = matmul.kernels;
  own.tile_counter = matmul.tile_counter;
  return own;
}

GroupedMatmul narrowing_alone(const GroupedMatmul& matmul) {
  GroupedMatmul own = with_adapter_matrices(matmul, matmul.narrowing, nullptr);
  own.input_tokens = matmul.input_tokens, own.output_tokens = matmul.output_tokens;
  own.tokens = matmul.tokens;
  if (matmul.result == MatmulResult::kOutputs) {
    own.inputs = matmul.inputs, own.input_width = matmul.input_width;
    own.outputs[0] = matmul.narrow, own.output_width = matmul.adapter_width;
  } else {
    own.inputs = matmul.narrow, own.input_width = matmul.adapter_width;
    own.outputs[0] = matmul.outputs[0], own.output_width = matmul.output_width;
  }
  return own;
}

// It stores the adapter's product as the outputs.
GroupedMatmul adapter_alone(const GroupedMatmul& matmul) {
  GroupedMatmul own = with_adapter_matrices(matmul, matmul.adapters[0], matmul.adapters[1]);
  own.inputs = matmul.narrow, own.input_width = matmul.adapter_width;
  own.outputs[0] = matmul.outputs[0], own.outputs[1] = matmul.outputs[1];
  own.output_width = matmul.output_width;
  return own;
}

}  // namespace

void launch(const GroupedMatmul& matmul, cudaStream_t stream) {
  GroupedMatmul rest = matmul;
  bool is_fp8 = matmul.weight_scales[0];
  if (matmul.narrowing && (is_fp8 || !takes_wgmma(matmul) || !matmul.tile_counter)) {
    launch_whole(narrowing_alone(matmul), stream);
    rest.narrowing = nullptr;
  }
  // Only wgmma can follow the steps of codes with those of an adapter, which has 16-bit floats.
  if (matmul.narrow && matmul.input_scales &&
      (!takes_wgmma(matmul) || matmul.type == FloatType::kFloat32)) {
    launch_whole(adapter_alone(matmul), stream);
    rest.narrow = rest.adapters[0] = rest.adapters[1] = nullptr;
    rest.adapter_width = 0;
    rest.adds_to_outputs = true;
  }
  // An epilogue has too few of a row's columns at a time to quantise the activation.
  bool differentiates_apart = is_fp8 && matmul.hidden[0];
  if (differentiates_apart) {
    rest.activation = {};
    rest.hidden[0] = rest.hidden[1] = nullptr;
  }
  launch_whole(rest, stream);
  if (differentiates_apart) launch_quantised_gradient(matmul, stream);
}

}  // namespace moe::mma
