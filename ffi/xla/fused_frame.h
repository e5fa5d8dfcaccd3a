// A handler's view of lending experts, and of a fused call, which may do that too.
#pragma once

#include "xla/frame.h"
#include "xla/matmul_frame.h"

namespace moe {

// The last of the call's formats is that of one expert's matrix.
struct LendingAttributes {
  int64_t local_experts;
  int64_t spare_slots;
  int64_t matrices;
  bool adds_gradients;
};

// The first of the call's formats is that of a token.
struct FusedAttributes {
  int64_t exchange;  // A FusedExchange.
  int64_t source_tokens;
  int64_t top_k;
  int64_t arrivals;
  int64_t needed_matrices;
  bool is_weighted;
  bool sums_computed_rows;  // Whether the matmul computes the terms of the sums.
};

Lending describe_lending(Frame& frame, Integers formats, LendingAttributes attributes);

// The exchange's operands and results come first, and those of the matmul after them.
Fused describe_fused(Frame& frame, Integers formats, LendingAttributes lending,
                     FusedAttributes attributes, RoleTable roles, RoleTable places,
                     MatmulAttributes matmul);

}  // namespace moe

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(moe::LendingAttributes,
                                      MOE_MEMBER(LendingAttributes, local_experts),
                                      MOE_MEMBER(LendingAttributes, spare_slots),
                                      MOE_MEMBER(LendingAttributes, matrices),
                                      MOE_MEMBER(LendingAttributes, adds_gradients));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(moe::FusedAttributes, MOE_MEMBER(FusedAttributes, exchange),
                                      MOE_MEMBER(FusedAttributes, source_tokens),
                                      MOE_MEMBER(FusedAttributes, top_k),
                                      MOE_MEMBER(FusedAttributes, arrivals),
                                      MOE_MEMBER(FusedAttributes, needed_matrices),
                                      MOE_MEMBER(FusedAttributes, is_weighted),
                                      MOE_MEMBER(FusedAttributes, sums_computed_rows));
