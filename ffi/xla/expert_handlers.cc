// The XLA FFI handlers of ffi/mma. jax_moe_comm/_matmul/cuda.py emits calls to them.
#include <climits>

#include "mma/calls.h"
#include "xla/handlers.h"

namespace moe {
namespace {

struct MatmulAttributes {
  int32_t result;
  int32_t projections;
  int32_t activation;
  float limit;
  float alpha;
  bool zeroes_unused_rows;
  bool zeroes_empty_spares;
  bool allows_tf32;
  int32_t expected_rows;
  int32_t shared_sms;
  int32_t kernels;
};

}  // namespace
}  // namespace moe

#define MOE_MEMBER(name) xla::ffi::StructMember<decltype(moe::MatmulAttributes::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(moe::MatmulAttributes, MOE_MEMBER(result),
                                      MOE_MEMBER(projections), MOE_MEMBER(activation),
                                      MOE_MEMBER(limit), MOE_MEMBER(alpha),
                                      MOE_MEMBER(zeroes_unused_rows),
                                      MOE_MEMBER(zeroes_empty_spares), MOE_MEMBER(allows_tf32),
                                      MOE_MEMBER(expected_rows), MOE_MEMBER(shared_sms),
                                      MOE_MEMBER(kernels));

namespace moe {
namespace {

FloatType float_type(ffi::DataType type) {
  require(type == ffi::BF16 || type == ffi::F16 || type == ffi::F32, "a matrix",
          "has a dtype that the kernels lack");
  return type == ffi::BF16  ? FloatType::kBfloat16
         : type == ffi::F16 ? FloatType::kFloat16
                            : FloatType::kFloat32;
}

int dimension(const ffi::AnyBuffer& buffer, size_t index) {
  auto shape = buffer.dimensions();
  require(index < shape.size() && shape[index] >= 1 && shape[index] <= INT_MAX, "an array",
          "has a size that the kernels cannot take");
  return shape[index];
}

template <class T = char>
T* checked(const ffi::AnyBuffer& buffer, ffi::DataType type, std::initializer_list<int64_t> shape) {
  auto own = buffer.dimensions();
  require(buffer.element_type() == type &&
              std::equal(own.begin(), own.end(), shape.begin(), shape.end()),
          "an array", "does not have the shape and dtype that the call describes");
  require(
      !std::is_same_v<T, char> || (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0 &&
                                   own.back() % kMatmulWidthMultiple == 0),
      "a matrix", "has rows that do not start at multiples of 16 bytes");
  return static_cast<T*>(buffer.untyped_data());
}

bool overlap(const ffi::AnyBuffer& a, const ffi::AnyBuffer& b) {
  auto start = [](const ffi::AnyBuffer& buffer) { return uintptr_t(buffer.untyped_data()); };
  return start(a) < start(b) + b.size_bytes() && start(b) < start(a) + a.size_bytes();
}

// A call's operands and results. Those of one role keep their order.
class BuffersByRole {
 public:
  BuffersByRole(ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Span<const int32_t> roles) {
    require(roles.size() == operands.size() + results.size(), "roles", "is malformed");
    for (size_t i = 0; i < operands.size(); ++i)
      buffers_[MatmulRole(roles[i])].push_back(*operands.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < results.size(); ++i) {
      ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
      for (size_t j = 0; j < operands.size(); ++j) {
        require(!overlap(result, *operands.get<ffi::AnyBuffer>(j)), "XLA",
                "has given a matmul's result the memory of its operand: pass the operand through "
                "jax.lax.optimization_barrier");
      }
      buffers_[MatmulRole(roles[operands.size() + i])].push_back(result);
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

mma::GroupedMatmul describe_matmul(const BuffersByRole& buffers,
                                   const MatmulAttributes& attributes) {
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

ffi::Error grouped_matmul(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Span<const int32_t> roles,
                          MatmulAttributes attributes) {
  return reporting_errors([&] {
    BuffersByRole buffers(operands, results, roles);
    mma::GroupedMatmul matmul = describe_matmul(buffers, attributes);
    require(has_fitting_arrays(buffers, matmul), "the matmul",
            "has arrays that no kernel takes together");
    mma::launch(matmul, stream);
  });
}

ffi::Error sort_choices(cudaStream_t stream, ffi::AnyBuffer ids,
                        ffi::Result<ffi::AnyBuffer> group_sizes,
                        ffi::Result<ffi::AnyBuffer> choice_rows,
                        ffi::Result<ffi::AnyBuffer> row_choices,
                        ffi::Result<ffi::AnyBuffer> row_tokens,
                        ffi::Result<ffi::AnyBuffer> run_counts) {
  return reporting_errors([&] {
    int tokens = dimension(ids, 0), top_k = dimension(ids, 1);
    int groups = dimension(*group_sizes, 0), rows = dimension(*row_choices, 0);
    require(groups <= kMaxExperts && int64_t(tokens) * top_k <= 1 << 30, "expert_ids",
            "is too large");
    mma::launch(mma::SortChoices{tokens, top_k, groups, rows,
                                 checked<int32_t>(ids, ffi::S32, {tokens, top_k}),
                                 checked<int32_t>(*group_sizes, ffi::S32, {groups}),
                                 checked<int32_t>(*choice_rows, ffi::S32, {tokens, top_k}),
                                 checked<int32_t>(*row_choices, ffi::S32, {rows}),
                                 checked<int32_t>(*row_tokens, ffi::S32, {rows}),
                                 checked<int32_t>(*run_counts, ffi::S32, {groups, kSortRuns})},
                stream);
  });
}

// The weights are an optional last operand.
ffi::Error sum_by_token(cudaStream_t stream, ffi::AnyBuffer terms, ffi::AnyBuffer choice_rows,
                        ffi::RemainingArgs weights, ffi::Result<ffi::AnyBuffer> sums) {
  return reporting_errors([&] {
    int tokens = dimension(choice_rows, 0), top_k = dimension(choice_rows, 1);
    int rows = dimension(terms, 0), width = dimension(terms, 1);
    require(top_k <= kMaxTopK, "top_k", "is out of range");
    ffi::DataType type = terms.element_type();
    mma::launch(mma::SumByToken{float_type(type), tokens, top_k, rows, width,
                                checked(terms, type, {rows, width}),
                                checked<int32_t>(choice_rows, ffi::S32, {tokens, top_k}),
                                weights.empty() ? nullptr
                                                : checked<float>(*weights.get<ffi::AnyBuffer>(0),
                                                                 ffi::F32, {tokens, top_k}),
                                checked(*sums, type, {tokens, width})},
                stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_grouped_matmul, grouped_matmul,
                              bind_stream()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("roles")
                                  .Attr<MatmulAttributes>("matmul"),
                              {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_sort_choices, sort_choices,
                              bind_stream()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>(),
                              {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_sum_by_token, sum_by_token,
    bind_stream().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().RemainingArgs().Ret<ffi::AnyBuffer>(),
    {kCapturable});

Handlers expert_handlers() {
  return {{"grouped_matmul", moe_grouped_matmul},
          {"sort_choices", moe_sort_choices},
          {"sum_by_token", moe_sum_by_token}};
}

}  // namespace moe
