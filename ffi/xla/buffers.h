// XLA's buffers, checked for their dtypes and shapes, and found by their roles in a call.
#pragma once

#include <climits>

#include "base/constants.h"
#include "xla/handlers.h"

namespace moe {

inline ffi::DataType data_type(FloatType type) {
  require(type <= FloatType::kFloat32, "a matrix", "has a dtype that the kernels lack");
  return type == FloatType::kBfloat16  ? ffi::BF16
         : type == FloatType::kFloat16 ? ffi::F16
                                       : ffi::F32;
}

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
      !std::is_same_v<T, char> ||
          (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0 &&
           own.back() % (type == ffi::F8E4M3FN ? kFp8WidthMultiple : kMatmulWidthMultiple) == 0),
      "a matrix", "has rows that do not start at multiples of 16 bytes");
  return static_cast<T*>(buffer.untyped_data());
}

using RoleTable = ffi::Span<const int32_t>;

// Buffer `places[i]` has the role `roles[i]`, where the results are counted on from the operands.
// Buffers of one role keep their order.
template <class Role>
class BuffersByRole {
 public:
  BuffersByRole(ffi::RemainingArgs operands, ffi::RemainingRets results, RoleTable roles,
                RoleTable places) {
    require(roles.size() == places.size(), "roles", "is malformed");
    for (size_t i = 0; i < roles.size(); ++i) {
      size_t place = places[i];
      require(place < operands.size() + results.size(), "places", "is malformed");
      ffi::AnyBuffer buffer =
          place < operands.size()
              ? operands_.emplace_back(*operands.get<ffi::AnyBuffer>(place))
              : results_.emplace_back(**results.get<ffi::AnyBuffer>(place - operands.size()));
      buffers_[Role(roles[i])].push_back(buffer);
    }
  }

  void require_results_apart() const {
    auto start = [](const ffi::AnyBuffer& buffer) { return uintptr_t(buffer.untyped_data()); };
    for (const ffi::AnyBuffer& result : results_) {
      for (const ffi::AnyBuffer& operand : operands_) {
        require(start(result) >= start(operand) + operand.size_bytes() ||
                    start(operand) >= start(result) + result.size_bytes(),
                "XLA",
                "has given a matmul's result the memory of its operand: pass the operand through "
                "jax.lax.optimization_barrier");
      }
    }
  }

  size_t count(Role role) const { return buffers_.count(role) ? buffers_.at(role).size() : 0; }

  const ffi::AnyBuffer& at(Role role, size_t index = 0) const {
    require(index < count(role), "an array", "is missing");
    return buffers_.at(role)[index];
  }

  // Null if the call has no such array.
  template <class T = char>
  T* data(Role role, size_t index, ffi::DataType type, std::initializer_list<int64_t> shape) const {
    return index < count(role) ? checked<T>(at(role, index), type, shape) : nullptr;
  }

 private:
  std::vector<ffi::AnyBuffer> operands_;
  std::vector<ffi::AnyBuffer> results_;
  std::map<Role, std::vector<ffi::AnyBuffer>> buffers_;
};

}  // namespace moe
