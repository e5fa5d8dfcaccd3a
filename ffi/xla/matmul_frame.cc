#include "xla/matmul_frame.h"

namespace moe {
namespace {

bool overlap(const ffi::AnyBuffer& a, const ffi::AnyBuffer& b) {
  auto start = [](const ffi::AnyBuffer& buffer) { return uintptr_t(buffer.untyped_data()); };
  return start(a) < start(b) + b.size_bytes() && start(b) < start(a) + a.size_bytes();
}

class BuffersByRole {
 public:
  BuffersByRole(ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Span<const int32_t> roles, ffi::Span<const int32_t> places) {
    require(roles.size() == places.size(), "roles", "is malformed");
    std::vector<ffi::AnyBuffer> read, written;
    for (size_t i = 0; i < roles.size(); ++i) {
      size_t place = places[i];
      require(place < operands.size() + results.size(), "places", "is malformed");
      ffi::AnyBuffer buffer =
          place < operands.size()
              ? read.emplace_back(*operands.get<ffi::AnyBuffer>(place))
              : written.emplace_back(**results.get<ffi::AnyBuffer>(place - operands.size()));
      buffers_[MatmulRole(roles[i])].push_back(buffer);
    }
    for (const ffi::AnyBuffer& result : written) {
      for (const ffi::AnyBuffer& operand : read) {
        require(!overlap(result, operand), "XLA",
                "has given a matmul's result the memory of its operand: pass the operand through "
                "jax.lax.optimization_barrier");
      }
    }
  }

  size_t count(MatmulRole role) const {
    return buffers_.count(role) ? buffers_.at(role).size() : 0;
  }

  const ffi::AnyBuffer& at(MatmulRole role, size_t index = 0) const {
    require(index < count(role), "an array", "is missing");
    return buffers_.at(role)[index];
  }

  // Null if the call has no such array.
  template <class T = char>
  T* data(MatmulRole role, size_t index, ffi::DataType type,
          std::initializer_list<int64_t> shape) const {
    return index < count(role) ? checked<T>(at(role, index), type, shape) : nullptr;
  }

 private:
  std::map<MatmulRole, std::vector<ffi::AnyBuffer>> buffers_;
};

mma::GroupedMatmul describe(const BuffersByRole& buffers, const MatmulAttributes& attributes) {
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

  const ffi::AnyBuffer& first_weights = buffers.at(Role::kWeights);
  ffi::DataType type = first_weights.element_type();
  matmul.type = float_type(type);
  int input_width = matmul.input_width = dimension(first_weights, 1);
  int output_width = matmul.output_width = dimension(first_weights, 2);
  // The weights come as all members of one projection, and then those of the next.
  matmul.members.resize(ceil_div<size_t>(buffers.count(Role::kWeights), matmul.projections));
  int64_t groups = 0;
  for (size_t i = 0; i < matmul.members.size(); ++i) {
    auto& member = matmul.members[i];
    groups += member.groups = dimension(buffers.at(Role::kWeights, i), 0);
    for (int projection = 0; projection < matmul.projections; ++projection) {
      member.weights[projection] =
          checked(buffers.at(Role::kWeights, projection * matmul.members.size() + i), type,
                  {member.groups, input_width, output_width});
    }
  }
  matmul.group_sizes = checked<int32_t>(buffers.at(Role::kGroupSizes), ffi::S32, {groups});
  matmul.tile_counter = checked<int32_t>(buffers.at(Role::kTileCounter), ffi::S32, {1});

  bool gathers_inputs = buffers.count(Role::kInputTokens);
  bool gathers_outputs = buffers.count(Role::kOutputTokens);
  int rows = matmul.rows =
      dimension(buffers.at(gathers_inputs ? Role::kInputTokens : Role::kInputs), 0);
  matmul.tokens = dimension(buffers.at(gathers_outputs ? Role::kOutputs : Role::kInputs), 0);
  matmul.input_tokens = buffers.data<int32_t>(Role::kInputTokens, 0, ffi::S32, {rows});
  matmul.output_tokens = buffers.data<int32_t>(Role::kOutputTokens, 0, ffi::S32, {rows});
  matmul.inputs = checked(buffers.at(Role::kInputs), type,
                          {gathers_inputs ? matmul.tokens : rows, input_width});
  matmul.activated = buffers.data(Role::kActivated, 0, type, {rows, output_width});
  matmul.row_weights = buffers.data<float>(Role::kRowWeights, 0, ffi::F32, {rows});
  matmul.dots =
      buffers.data<float>(Role::kDots, 0, ffi::F32, {ceil_div(input_width, kChunkColumns), rows});
  for (int i = 0; i < mma::kMostProjections; ++i) {
    matmul.outputs[i] = buffers.data(Role::kOutputs, i, type,
                                     {gathers_outputs ? matmul.tokens : rows, output_width});
    matmul.biases[i] = buffers.data(Role::kBiases, i, type, {groups, output_width});
    matmul.hidden[i] = buffers.data(Role::kHidden, i, type, {rows, input_width});
    matmul.hidden_gradients[i] = buffers.data(Role::kHiddenGradients, i, type, {rows, input_width});
  }
  return matmul;
}

// Whether the call has just the arrays that the kernels take for its result and its activation.
bool has_fitting_arrays(const BuffersByRole& buffers, const mma::GroupedMatmul& matmul) {
  using Role = MatmulRole;
  auto has = [&](Role role, int count) { return buffers.count(role) == size_t(count); };
  ActivationKind kind = matmul.activation.kind;
  int projections = matmul.projections;
  int activated = kind == ActivationKind::kNone ? 0 : kind == ActivationKind::kSquaredRelu ? 1 : 2;
  if (matmul.output_tokens && (matmul.input_tokens || projections > 1)) return false;
  if (matmul.result == MatmulResult::kOutputs) {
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
                                   ffi::Span<const int32_t> roles, ffi::Span<const int32_t> places,
                                   const MatmulAttributes& attributes) {
  BuffersByRole buffers(operands, results, roles, places);
  mma::GroupedMatmul matmul = describe(buffers, attributes);
  require(has_fitting_arrays(buffers, matmul), "the matmul",
          "has arrays that no kernel takes together");
  return matmul;
}

}  // namespace moe
