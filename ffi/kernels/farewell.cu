// A rank's last call, which fails at once. Its peers hear of that as of any failure.
#include "kernels/call_builder.cuh"

namespace moe {
namespace {

__global__ void __launch_bounds__(kThreads, 1) say_farewell(const __grid_constant__ Call call) {
  Exchange exchange(call);
  exchange.run([&](int, int) { exchange.agree(exchange.fail(Cause::kClosed, exchange.rank())); },
               [] {});
}

[[maybe_unused]] const bool kRegistered = register_kernels(say_farewell);

}  // namespace

void launch_farewell(const RankView& self, cudaStream_t stream) {
  Caller caller{self, nullptr, 0, stream, Transport::kStream, CallKind::kNone};
  CallBuilder(caller, CallKind::kNone, Plan{}).launch(say_farewell);
}

}  // namespace moe
