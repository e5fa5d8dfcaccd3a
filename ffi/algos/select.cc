// The one place that picks an algorithm, for JAX and the benchmarks alike. All ranks must pick the
// same, so the choice may rest only on the transport, the links and static shapes.
#include "algos/calls.h"

namespace moe {
namespace {

template <class Call, class... Calls>
constexpr bool kIsOneOf = (std::is_same_v<Call, Calls> || ...);

template <class Call>
void launch_on_stream(const Caller& caller, const Call& call) {
  if constexpr (kIsOneOf<Call, Dispatch, Redispatch, WeightedRedispatch, Combine>) {
    stream::launch(caller, call);
  } else {
    throw std::runtime_error("this transport has no kernel for the call");
  }
}

#ifndef MOE_NVSHMEM  // NVSHMEM reaches only the workspace, and the others store to peers directly.

// Low latency saves trips over the links, but copies each row once more, and each block routes all
// ranks' tokens. Without duplicates there are few trips to save. The limits are where the two cross
// in the benchmark's `crossover` section. These are its round trips for 8 ranks on one H200, with
// each flag delayed by 1.5 us, as microseconds of low latency / direct:
//
//   tokens                  1            4            16           32           64
//   DeepSeek-V3  Ragged     17.9 / 47.4  24.1 / 48.5  39.6 / 47.8  65.2 / 54.0  121 / 69.5
//                PerRank    14.3 / 19.1  17.6 / 19.9  26.9 / 21.2  46.4 / 25.1  94.9 / 36.0
//   Qwen3-Next   Ragged     17.7 / 38.2  19.8 / 39.3  27.7 / 41.5  35.6 / 46.3  55.5 / 50.8
//                PerRank    13.6 / 18.4  14.6 / 19.0  20.0 / 19.5  24.2 / 20.3  36.6 / 22.3
//   Mixtral      Ragged     17.2 / 20.7  19.5 / 20.8  22.4 / 21.2  27.1 / 21.5  40.9 / 23.3
//                PerRank    13.9 / 17.0  15.4 / 17.5  18.0 / 18.2  22.4 / 19.0  35.8 / 20.5
//
// Mixtral has one expert a rank there, and so no duplicates. `stream` has as many trips to save as
// a call with duplicates. On fenced links, a fence for each message would cost what is saved.
template <class Call>
bool takes_low_latency(const Caller& caller, const Call& call, int64_t row_bytes) {
  bool saves_more = call.placement.expects_duplicates || caller.transport == Transport::kStream;
  int most_tokens = saves_more ? 40 : 8, most_bytes = saves_more ? 320 << 10 : 96 << 10;
  bool is_small = call.placement.tokens <= most_tokens &&
                  call.placement.tokens * row_bytes <= most_bytes && !caller.self.fenced;
  LowLatency mode = caller.self.low_latency;
  bool is_wanted = mode == LowLatency::kWhereItFits || (mode == LowLatency::kBySize && is_small);
  return is_wanted && caller.collective == CallKind::kNone && low_latency::fits(caller, call);
}

int64_t row_bytes_of(const Dispatch& dispatch) { return dispatch.payload.row_bytes(); }
int64_t row_bytes_of(const Combine& combine) { return combine.row_bytes; }

template <class Call>
void launch_over_peer_memory(const Caller& caller, const Call& call) {
  if constexpr (kIsOneOf<Call, Dispatch, Combine>) {
    if (takes_low_latency(caller, call, row_bytes_of(call)))
      return low_latency::launch(caller, call);
  }
  if constexpr (kIsOneOf<Call, SmallDispatch, SmallCombine>) {
    low_latency::launch(caller, call);
  } else if (caller.transport == Transport::kStream) {
    launch_on_stream(caller, call);
  } else if constexpr (std::is_same_v<Call, Fused>) {
    fused::launch(caller, call);
  } else {
    direct::launch(caller, call);
  }
}

#endif

}  // namespace

void launch(const Caller& caller, const AnyCall& call) {
#ifdef MOE_NVSHMEM
  std::visit([&](auto& own) { launch_on_stream(caller, own); }, call);
#else
  std::visit([&](auto& own) { launch_over_peer_memory(caller, own); }, call);
#endif
}

}  // namespace moe
