// The XLA FFI handlers of ffi/mma. jax_moe_comm/_matmul/cuda.py emits calls to them.
#include "xla/matmul_frame.h"

namespace moe {
namespace {

ffi::Error grouped_matmul(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Span<const int32_t> roles,
                          ffi::Span<const int32_t> places, MatmulAttributes attributes) {
  return reporting_errors(
      [&] { mma::launch(describe_matmul(operands, results, roles, places, attributes), stream); });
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
                                  .Attr<ffi::Span<const int32_t>>("places")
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
