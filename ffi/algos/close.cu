// A rank closes its group with a last call that fails at once. Peers hear of it as of any failure.
#include "algos/call_builder.cuh"

namespace moe {

static MOE_KERNEL close_group(MOE_PARAM Call call) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  scheduler.run([&](int, int) { comm.sync_ok(comm.fail(Cause::kClosed, comm.rank())); }, [] {});
}

void launch_close(const RankView& self, cudaStream_t stream) {
  Caller caller{self, nullptr, 0, stream, Transport::kStream, CallKind::kNone};
  CallBuilder(caller, CallKind::kNone).launch(preloaded<close_group>);
}

}  // namespace moe
