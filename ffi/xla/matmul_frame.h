// A handler's view of a grouped matmul: XLA's buffers, checked, and what Python says about them.
#pragma once

#include <climits>

#include "mma/calls.h"
#include "xla/handlers.h"

namespace moe {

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

// Buffer `places[i]` has the role `roles[i]`, where the results are counted on from the operands.
// Buffers of one role keep their order.
mma::GroupedMatmul describe_matmul(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                   ffi::Span<const int32_t> roles, ffi::Span<const int32_t> places,
                                   const MatmulAttributes& attributes);

inline FloatType float_type(ffi::DataType type) {
  require(type == ffi::BF16 || type == ffi::F16 || type == ffi::F32, "a matrix",
          "has a dtype that the kernels lack");
  return type == ffi::BF16  ? FloatType::kBfloat16
         : type == ffi::F16 ? FloatType::kFloat16
                            : FloatType::kFloat32;
}

inline int dimension(const ffi::AnyBuffer& buffer, size_t index) {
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

}  // namespace moe

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    moe::MatmulAttributes, MOE_MEMBER(MatmulAttributes, result),
    MOE_MEMBER(MatmulAttributes, projections), MOE_MEMBER(MatmulAttributes, activation),
    MOE_MEMBER(MatmulAttributes, limit), MOE_MEMBER(MatmulAttributes, alpha),
    MOE_MEMBER(MatmulAttributes, zeroes_unused_rows),
    MOE_MEMBER(MatmulAttributes, zeroes_empty_spares), MOE_MEMBER(MatmulAttributes, allows_tf32),
    MOE_MEMBER(MatmulAttributes, expected_rows), MOE_MEMBER(MatmulAttributes, shared_sms),
    MOE_MEMBER(MatmulAttributes, kernels));
