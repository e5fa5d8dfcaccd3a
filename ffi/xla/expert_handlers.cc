// The XLA FFI handlers of ffi/mma. jax_moe_comm/_matmul/cuda.py emits calls to them.
#include "xla/matmul_frame.h"
#include "xla/pass_frame.h"

namespace moe {
namespace {

ffi::Error grouped_matmul(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, RoleTable roles, RoleTable places,
                          MatmulAttributes attributes) {
  return reporting_errors(
      [&] { mma::launch(describe_matmul(operands, results, roles, places, attributes), stream); });
}

// For one of a pass's other kernels, as a call of its own.
template <auto kDescribe>
ffi::Error launch_alone(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, RoleTable roles, RoleTable places) {
  return reporting_errors(
      [&] { mma::launch(kDescribe(PassBuffers(operands, results, roles, places)), stream); });
}

// Between a small batch's dispatch and its combine, it has only the matmuls.
ffi::Error forward_pass(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, RoleTable roles, RoleTable places,
                        RouterAttributes router, RoleTable up_roles, RoleTable up_places,
                        MatmulAttributes up, RoleTable down_roles, RoleTable down_places,
                        MatmulAttributes down, bool is_small) {
  return reporting_errors([&] {
    mma::ForwardPass pass{is_small,
                          {},
                          describe_matmul(operands, results, up_roles, up_places, up),
                          describe_matmul(operands, results, down_roles, down_places, down),
                          {},
                          nullptr};
    PassBuffers buffers(operands, results, roles, places);
    pass.counters = checked<int32_t>(buffers.at(PassRole::kCounters), ffi::S32, {kPassCounters});
    if (buffers.count(PassRole::kSums)) {
      pass.preparation = describe_preparation(buffers, router);
      pass.sum = describe_sums(buffers);
      require(is_small || !pass.preparation->choose.x.data, "the router", "needs a small batch");
    }
    mma::launch(pass, stream);
  });
}

auto bind_roles() {
  return bind_stream().RemainingArgs().RemainingRets().Attr<RoleTable>("roles").Attr<RoleTable>(
      "places");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_grouped_matmul, grouped_matmul,
                              bind_roles().Attr<MatmulAttributes>("matmul"), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_sort_choices, launch_alone<describe_sorting>, bind_roles(),
                              {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_sum_by_token, launch_alone<describe_sums>, bind_roles(),
                              {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_quantize, launch_alone<describe_quantising>, bind_roles(),
                              {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_forward_pass, forward_pass,
                              bind_roles()
                                  .Attr<RouterAttributes>("router")
                                  .Attr<RoleTable>("up_roles")
                                  .Attr<RoleTable>("up_places")
                                  .Attr<MatmulAttributes>("up")
                                  .Attr<RoleTable>("down_roles")
                                  .Attr<RoleTable>("down_places")
                                  .Attr<MatmulAttributes>("down")
                                  .Attr<bool>("is_small"),
                              {kCapturable});

Handlers expert_handlers() {
  return {{"grouped_matmul", moe_grouped_matmul},
          {"sort_choices", moe_sort_choices},
          {"sum_by_token", moe_sum_by_token},
          {"quantize", moe_quantize},
          {"forward_pass", moe_forward_pass}};
}

}  // namespace moe
