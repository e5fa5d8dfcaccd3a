// The low-latency dispatch as a kernel of its own. dispatch.cuh says how it works.
#include "algos/low_latency/dispatch.cuh"
#include "algos/poison.cuh"

namespace moe::low_latency {
namespace {

template <int kWords, bool kPerRank>
MOE_KERNEL dispatch_rows(MOE_PARAM Call call, MOE_PARAM Dispatch dispatch,
                         MOE_PARAM RouterShape shape) {
  __builtin_assume((dispatch.placement.layout.kind == LayoutKind::kPerRank) == kPerRank);
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  GroupRouter<kPerRank> router(comm, dispatch, shape);
  bool has_routed = false;  // A block may get several items.
  auto work = [&](int, int item) {
    dispatch_item<kWords>(comm, router, dispatch, item, has_routed);
  };
  router.clear_counters();
  scheduler.run(work, [&] { poison(dispatch, comm.size()); }, [&] { router.load_own_ids(); });
}

template <int kWords>
void launch_kernel(const Caller& caller, const Dispatch& dispatch) {
  constexpr int64_t kZeroedBytesPerBlock = 32 * 1024;
  const Layout& layout = dispatch.placement.layout;
  CallBuilder builder = dispatch_builder<kWords>(caller, dispatch);
  int64_t zeroed_bytes = layout.zero_padding * layout.rows * dispatch.payload.row_bytes();
  builder.blocks = std::clamp<int64_t>(zeroed_bytes / kZeroedBytesPerBlock, builder.blocks,
                                       caller.self.max_blocks);
  builder.launch(is_per_rank(dispatch) ? preloaded<dispatch_rows<kWords, true>>
                                       : preloaded<dispatch_rows<kWords, false>>,
                 dispatch, shape_for(dispatch, caller.self.size));
}

}  // namespace

bool fits(const Caller& caller, const Dispatch& dispatch) {
  const Payload& payload = dispatch.payload;
  auto quantises = [](const Field& field) { return field.codec.quantises(); };
  int tokens = dispatch.placement.tokens;
  return tokens >= 1 && tokens <= GroupRouter<true>::kMostTokens && !dispatch.splits &&
         std::none_of(payload.begin(), payload.end(), quantises) &&
         fits_cells(caller, count_messages<kLongWords>(dispatch)) &&
         shape_for(dispatch, caller.self.size).shared_bytes <= kMostSharedBytes;
}

void launch(const Caller& caller, const Dispatch& dispatch) {
  takes_short_messages(caller, count_messages<kShortWords>(dispatch))
      ? launch_kernel<kShortWords>(caller, dispatch)
      : launch_kernel<kLongWords>(caller, dispatch);
}

}  // namespace moe::low_latency
