// Dispatch and redispatch through FIFOs in the workspace: see algos/stream/pipeline.cuh.
//
//   kCount  Large dispatches only. Each work item counts the choices of its own tokens.
//   kMove   Send the counts with the handshake, and route the item's tokens. Then each warp sends
//           each chunk once to each of its token's ranks, and stores each chunk that it receives in
//           all of that token's rows. It sends its first chunk before it waits for peers' counts.
#include "algos/poison.cuh"
#include "algos/stream/messages.cuh"
#include "route/expert_router.cuh"
#include "route/rank_router.cuh"
#include "route/splits.cuh"
#include "rows/padding.cuh"

namespace moe::stream {
namespace {

enum Phase { kCount, kMove };  // Both are local: ranks wait for each other in the FIFOs instead.

// How a call's work is cut up; the same on all ranks.
struct Shapes {
  RouterShape router;
  MessageShape messages;
  PipelineShape pipeline;
};

template <bool kFastPath, class Prepare, class OnHeaders>
MOE_INLINE bool move_payload(Pipeline<int>& pipeline, const Payload& payload, const Shapes& shapes,
                             Prepare prepare, OnHeaders on_headers) {
  Messages<kFastPath> messages(payload, shapes.messages);
  return pipeline.run</*kPushes=*/true>(
      prepare, on_headers, [&](const Step& step) { messages.send(pipeline, step); },
      [&](const Step& step) { messages.deliver(pipeline, step); });
}

// Fills in route.expert_ids for a batch. A lane takes a choice of some source at a time.
MOE_INLINE void write_local_ids(const Pipeline<int>& pipeline, const RankRouter& router,
                                const Dispatch& dispatch) {
  if (!pipeline.has_first_span()) return;
  int ranks = pipeline.channel.peers();
  unsigned top_k = dispatch.placement.top_k, choices = pipeline.choices();
#pragma unroll 1
  for (unsigned first = 0; first < ranks * choices; first += 32) {
    unsigned source = small_quotient(first + lane_id(), choices),
             choice = first + lane_id() - source * choices;
    unsigned token = small_quotient(choice, top_k);
    unsigned leader = __shfl_sync(kAllLanes, pipeline.arriving(kAllLanes), source) &
                      TokenBatch::lanes_of(token, top_k);
    if (source >= ranks || leader == 0) continue;
    int64_t row = pipeline.rows(source)[first_lane(leader)];
    dispatch.route.expert_ids[row * top_k + choice - token * top_k] =
        router.local_id(pipeline.extras(source)[choice]);
  }
}

// Turns the positions that senders gave their choices into rows here, and adds up recv_counts.
MOE_INLINE void place_arrivals(Pipeline<int>& pipeline, const ExpertRouter& router,
                               const Dispatch& dispatch) {
  const Channel& channel = pipeline.channel;
#pragma unroll 2
  for (int source = 0; source < channel.peers(); ++source) {
    int number = pipeline.rows(source)[lane_id()], id = pipeline.extras(source)[lane_id()];
    pipeline.set_row(source,
                     number < 0 ? -1 : router.arrival_row(channel.rank_of(source), id, number));
  }
  if (!pipeline.has_first_span()) return;
  int top_k = dispatch.placement.top_k, tokens = 0;
  for (int token = 0; token * top_k < pipeline.choices(); ++token)
    tokens += pipeline.arriving(TokenBatch::lanes_of(token, top_k)) != 0;
  if (tokens != 0) atomicAdd(&dispatch.route.recv_counts[channel.rank_of(lane_id())], tokens);
}

// Ragged and PerExpert. A row's position needs every rank's counts, and the sender does not wait
// for them. It only numbers its choices of each expert, and the receiver works the position out.
template <bool kFastPath>
MOE_KERNEL dispatch_by_expert(MOE_PARAM Call call, MOE_PARAM Dispatch dispatch,
                              MOE_PARAM Shapes shapes) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases, SendHandshake::kByKernel);
  const Placement& placement = dispatch.placement;
  __builtin_assume(placement.layout.kind != LayoutKind::kPerRank);
  auto work = [&](int phase, int item) {
    ExpertRouter router(comm, dispatch, shapes.router, item);
    bool is_first_phase = phase == (shapes.router.counts_first ? kCount : kMove);
    if (is_first_phase && !expand_splits(comm, dispatch, router.tokens())) return;
    if (phase == kCount) return router.publish_item_counts();
    router.clear_counters();
    router.count_earlier_choices();
    if (item == 0) router.clear_statistics(), router.send_counts(), scheduler.handshake.send();
    router.number();
    Pipeline<int> pipeline(comm, placement, shapes.pipeline, dispatch.ids, router.tokens(), item,
                           kFastPath);
    auto use_counts = [&] {
      if (!scheduler.handshake.wait()) return false;
      router.sum_group_counts();
      if (!comm.sync_ok(router.find_first_rows())) return false;
      router.find_arrival_rows();
      router.write_expert_statistics();
      zero_padding(placement.layout, dispatch.payload, item,
                   [&](int group) { return router.rows_for_group(group); });
      return true;
    };
    bool moved = move_payload<kFastPath>(pipeline, dispatch.payload, shapes, use_counts,
                                         [&] { place_arrivals(pipeline, router, dispatch); });
    if (!comm.sync_ok(moved)) return;
    router.place_numbered();
    router.add_statistics();
  };
  scheduler.run(work, [&] { poison(dispatch, comm.size()); });
}

// PerRank. The sender knows every row by itself, and the counts serve only statistics and padding.
template <bool kFastPath>
MOE_KERNEL dispatch_by_rank(MOE_PARAM Call call, MOE_PARAM Dispatch dispatch,
                            MOE_PARAM Shapes shapes) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases, SendHandshake::kByKernel);
  const Placement& placement = dispatch.placement;
  __builtin_assume(placement.layout.kind == LayoutKind::kPerRank);
  auto work = [&](int phase, int item) {
    RankRouter router(comm, dispatch, shapes.router, item);
    if (phase == kCount) return router.publish_item_counts();
    if (item == 0) router.send_counts(), scheduler.handshake.send();
    if (shapes.router.counts_first) {
      router.for_each_marked_tile([&](Range tile) { router.place_tile(tile); });
    } else {
      router.place_small_call();
    }
    __syncthreads();
    Pipeline<int> pipeline(comm, placement, shapes.pipeline, dispatch.ids, router.tokens(), item,
                           kFastPath);
    auto use_counts = [&] {
      if (!scheduler.handshake.wait()) return false;
      bool has_counts = true;
      router.write_statistics(has_counts);
      zero_padding(placement.layout, dispatch.payload, item,
                   [&](int source) { return wait_for_token_count(comm, source, has_counts); });
      return comm.sync_ok(has_counts);
    };
    comm.sync_ok(move_payload<kFastPath>(pipeline, dispatch.payload, shapes, use_counts,
                                         [&] { write_local_ids(pipeline, router, dispatch); }));
  };
  RankRouter(comm, dispatch, shapes.router, 0).clear_marks();
  scheduler.run(
      work, [&] { poison(dispatch, comm.size()); },
      [&] { RankRouter(comm, dispatch, shapes.router, 0).mark_small_call(); });
}

template <bool kFastPath>
MOE_KERNEL redispatch_rows(MOE_PARAM Call call, MOE_PARAM Redispatch redispatch,
                           MOE_PARAM Shapes shapes) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  const Placement& placement = redispatch.placement;
  auto work = [&](int, int item) {
    Range tokens = Range{0, placement.tokens}.part(item, work_items());
    Pipeline<int> pipeline(comm, placement, shapes.pipeline, nullptr, tokens, item, kFastPath);
    bool moved = move_payload<kFastPath>(
        pipeline, redispatch.payload, shapes, [] { return true; }, DoNothing{});
    zero_padding(placement, redispatch.payload, item);
    comm.sync_ok(moved);
  };
  scheduler.run(work, [&] { poison(placement.layout, redispatch.payload); });
}

// It takes the rest of the shared memory, so the router, if there is one, must be added first.
Shapes add_payload(CallBuilder& builder, const Placement& placement, const Payload& payload,
                   RouterShape router) {
  for (const Field& field : payload) builder.sign_rows(field.row_bytes, field.codec);
  MessageShape messages = MessageShape::of(payload, kMaxMessageBytes);
  return {router, messages,
          add_channels(builder, placement, messages.chunks, sizeof(int), /*whole_rows=*/false)};
}

}  // namespace

void launch(const Caller& caller, const Dispatch& dispatch) {
  const Placement& placement = dispatch.placement;
  bool per_rank = placement.layout.kind == LayoutKind::kPerRank;
  CallBuilder builder = start_call(caller, CallKind::kDispatch, placement,
                                   placement.layout.rows * dispatch.payload.row_bytes());
  RouterShape router = per_rank
                           ? RankRouter::shape_for(dispatch, caller.self.size)
                           : ExpertRouter::shape_for(dispatch, caller.self, builder.blocks, true);
  builder.add_router(dispatch, router.shared_bytes);
  if (router.counts_first) builder.phases.add_local(kCount);
  builder.phases.add_local(kMove);
  Shapes shapes = add_payload(builder, placement, dispatch.payload, router);
  auto kernel =
      per_rank ? preloaded<dispatch_by_rank<false>> : preloaded<dispatch_by_expert<false>>;
  if (dispatch.payload.suits_fast_path() && links_suit_fast_path(caller.self))
    kernel = per_rank ? preloaded<dispatch_by_rank<kHasFastPath>>
                      : preloaded<dispatch_by_expert<kHasFastPath>>;
  builder.launch(kernel, dispatch, shapes);
}

void launch(const Caller& caller, const Redispatch& redispatch) {
  const auto& [placement, payload] = redispatch;
  CallBuilder builder = start_call(caller, CallKind::kRedispatch, placement,
                                   placement.layout.rows * payload.row_bytes());
  Shapes shapes = add_payload(builder, placement, payload, {});
  bool is_fast = payload.suits_fast_path() && links_suit_fast_path(caller.self);
  builder.launch(
      is_fast ? preloaded<redispatch_rows<kHasFastPath>> : preloaded<redispatch_rows<false>>,
      redispatch, shapes);
}

}  // namespace moe::stream
