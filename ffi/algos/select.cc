// The one place that picks an algorithm, for JAX and the benchmarks alike. All ranks must pick the
// same, so the choice may rest only on the transport, the links and static shapes.
#include "algos/calls.h"

namespace moe {
namespace {

#ifndef MOE_NVSHMEM  // NVSHMEM reaches only the workspace, and `direct` needs the peers' buffers.

// Low latency saves trips over the links, but copies each row once more, and each block routes all
// ranks' tokens. Without duplicates there are few trips to save. docs/performance.md has the sizes
// at which the two algorithms cross.
template <class Call>
void launch_by_size(const Caller& caller, const Call& call, int64_t row_bytes) {
  bool saves_more = call.placement.expects_duplicates;
  int most_tokens = saves_more ? 40 : 8, most_bytes = saves_more ? 320 << 10 : 96 << 10;
  bool is_small =
      call.placement.tokens <= most_tokens && call.placement.tokens * row_bytes <= most_bytes;
  LowLatency mode = caller.self.low_latency;
  bool is_wanted = mode == LowLatency::kWhereItFits || (mode == LowLatency::kBySize && is_small);
  if (is_wanted && caller.collective == CallKind::kNone && low_latency::fits(caller, call))
    return low_latency::launch(caller, call);
  direct::launch(caller, call);
}

void launch_on_direct(const Caller& caller, const Dispatch& dispatch) {
  launch_by_size(caller, dispatch, dispatch.payload.row_bytes());
}

void launch_on_direct(const Caller& caller, const Combine& combine) {
  launch_by_size(caller, combine, combine.row_bytes);
}

template <class Call>
void launch_on_direct(const Caller& caller, const Call& call) {
  direct::launch(caller, call);
}

#endif

}  // namespace

void launch(const Caller& caller, const AnyCall& call) {
#ifndef MOE_NVSHMEM
  if (caller.transport == Transport::kDirect)
    return std::visit([&](auto& own) { launch_on_direct(caller, own); }, call);
#endif
  std::visit([&](auto& own) { stream::launch(caller, own); }, call);
}

}  // namespace moe
