// Dispatch and redispatch: the calls that push a payload to its experts.
#include "kernels/direct/push.cuh"
#include "kernels/router.cuh"
#include "kernels/splits.cuh"

namespace moe::direct {
namespace {

// PerRank shares route.expert_ids here, and the other layouts route.send_counts.
constexpr int kRouteSlot = kFirstFreeSlot;
static_assert(kRouteSlot < kFirstFieldSlot);

template <bool kPerRank, bool kCommon>
__global__ void __launch_bounds__(kThreads, 1)
    dispatch_rows(const __grid_constant__ Call call, const __grid_constant__ Dispatch dispatch,
                  const __grid_constant__ RouterShape shape) {
  Exchange exchange(call);
  const Plan& plan = dispatch.plan;
  __builtin_assume((plan.layout.kind == LayoutKind::kPerRank) == kPerRank);
  exchange.run(
      [&](int phase, int share) {
        Router router(exchange, dispatch, shape, share);
        if (!kPerRank && phase == 0 && !expand_splits(exchange, dispatch, router.tokens())) return;
        if (phase < call.greeting_phase) return router.publish_share_counts();
        if (phase == call.greeting_phase) {
          router.count_earlier_choices();
          router.greet();
          // These positions depend on no other rank, so they are found while greetings travel.
          if (kPerRank) router.place();
        }
        if (!exchange.meet()) return;
        if (phase > call.greeting_phase) {
          if (int source = threadIdx.x; !kPerRank && share == 0 && source < exchange.size()) {
            dispatch.route.recv_counts[source] =
                exchange.buffer<int>(kRouteSlot, source)[exchange.rank()];
          }
          return finish_rows<kCommon>(exchange, plan, dispatch.payload, share);
        }
        if (!kPerRank) {
          router.sum_group_counts();
          router.place();
        }
        send_tokens<kCommon>(exchange, plan, dispatch.payload, router.tokens());
        if (kPerRank) router.push_local_ids(kRouteSlot);
        router.add_statistics();
        router.fill_unused_rows();
        if (router.reports()) {
          if (kPerRank) router.sum_group_counts();
          router.write_expert_statistics();
        }
      },
      [&] { poison(dispatch, exchange.size()); });
}

template <bool kCommon>
__global__ void __launch_bounds__(kThreads, 1)
    redispatch_rows(const __grid_constant__ Call call,
                    const __grid_constant__ Redispatch redispatch) {
  Exchange exchange(call);
  const Plan& plan = redispatch.plan;
  exchange.run(
      [&](int phase, int share) {
        if (phase == 0) {
          if (share == 0) exchange.greet();
          zero_gaps(plan, redispatch.payload, share, exchange.shares());
        }
        if (!exchange.meet()) return;
        if (phase == 0) {
          send_tokens<kCommon>(exchange, plan, redispatch.payload,
                               Range{0, plan.tokens}.part(share, exchange.shares()));
        } else {
          finish_rows<kCommon>(exchange, plan, redispatch.payload, share);
        }
      },
      [&] { poison(plan.layout, redispatch.payload); });
}

[[maybe_unused]] const bool kRegistered = register_kernels(
    dispatch_rows<false, false>, dispatch_rows<false, true>, dispatch_rows<true, false>,
    dispatch_rows<true, true>, redispatch_rows<false>, redispatch_rows<true>);

bool quantises(const Payload& payload) {
  return std::any_of(payload.begin(), payload.end(),
                     [](const Field& field) { return field.codec.quantises(); });
}

CallBuilder start_push(const Caller& caller, CallKind kind, const Plan& plan,
                       const Payload& payload, bool needs_second_phase) {
  int64_t row_bytes = 0;
  for (const Field& field : payload) row_bytes += field.row_bytes;
  CallBuilder builder =
      start_call(caller, kind, plan, row_bytes, /*pads=*/true, quantises(payload));
  int slot = kFirstFieldSlot;
  for (const Field& field : payload) {
    builder.sign_rows(field.row_bytes, field.codec);
    builder.share(slot++, field.codec.quantises() ? field.packed : field.rows);
  }
  builder.call.phases += needs_second_phase || quantises(payload);
  return builder;
}

}  // namespace

void launch(const Caller& caller, const Dispatch& dispatch) {
  bool per_rank = dispatch.plan.layout.kind == LayoutKind::kPerRank;
  CallBuilder builder = start_push(caller, CallKind::kDispatch, dispatch.plan, dispatch.payload,
                                   !per_rank && !dispatch.splits);
  RouterShape shape = add_routing(builder, dispatch);
  builder.share(kRouteSlot, per_rank ? dispatch.route.expert_ids : dispatch.route.send_counts);
  builder.call.last_writing_phase = builder.call.greeting_phase;
  auto general = per_rank ? dispatch_rows<true, false> : dispatch_rows<false, false>;
  auto common = per_rank ? dispatch_rows<true, true> : dispatch_rows<false, true>;
  builder.launch(dispatch.payload.is_common() ? common : general, dispatch, shape);
}

void launch(const Caller& caller, const Redispatch& redispatch) {
  const Plan& plan = redispatch.plan;
  CallBuilder builder =
      start_push(caller, CallKind::kRedispatch, plan, redispatch.payload, plan.has_siblings());
  builder.call.last_writing_phase = 0;
  builder.launch(redispatch.payload.is_common() ? redispatch_rows<true> : redispatch_rows<false>,
                 redispatch);
}

}  // namespace moe::direct
