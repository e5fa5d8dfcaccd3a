// A handler's view of a grouped matmul: XLA's buffers, checked, and what Python says about them.
#pragma once

#include "mma/calls.h"
#include "xla/buffers.h"

namespace moe {

struct MatmulAttributes {
  int32_t result;
  int32_t type;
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

// The first four arguments are those of BuffersByRole.
mma::GroupedMatmul describe_matmul(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                   RoleTable roles, RoleTable places,
                                   const MatmulAttributes& attributes);

}  // namespace moe

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    moe::MatmulAttributes, MOE_MEMBER(MatmulAttributes, result), MOE_MEMBER(MatmulAttributes, type),
    MOE_MEMBER(MatmulAttributes, projections), MOE_MEMBER(MatmulAttributes, activation),
    MOE_MEMBER(MatmulAttributes, limit), MOE_MEMBER(MatmulAttributes, alpha),
    MOE_MEMBER(MatmulAttributes, zeroes_unused_rows),
    MOE_MEMBER(MatmulAttributes, zeroes_empty_spares), MOE_MEMBER(MatmulAttributes, allows_tf32),
    MOE_MEMBER(MatmulAttributes, expected_rows), MOE_MEMBER(MatmulAttributes, shared_sms),
    MOE_MEMBER(MatmulAttributes, kernels));
