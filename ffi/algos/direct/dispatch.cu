// Dispatch on `direct`: each rank stores its tokens straight into its peers' result buffers. A
// token crosses to a rank once, into its first row there (the leader), and that rank copies it to
// its other rows (the duplicates). A redispatch does the same along an earlier placement.
//
//   kCount  Large dispatches only. Each work item counts the choices of its own tokens.
//   kPlace  Large PerRank dispatches only. Each item writes the rank and row of its choices, so
//           that any warp can then send any token. It writes to peers but ends in a local barrier:
//           each item of kSend acquires that, so its own release to the peers covers those writes.
//   kSend   Exchange counts, write the placement if that is still to do, and store each token on
//           each of its ranks. A quantised field is only packed, into this rank's scratch memory.
//           A few tokens behind, copy arrivals to their duplicates, and pull and unpack quantised
//           ones.
//
// A peer's buffers are only touched after its handshake (comm/handshake.cuh), and a barrier of all
// ranks ends kSend. Read launch() at the end first, then sched/scheduler.cuh for work items and
// failures, route/placement.h for choices and layouts, and tokens.cuh for how the rows move.
#include "algos/direct/tokens.cuh"
#include "algos/poison.cuh"
#include "route/expert_router.cuh"
#include "route/rank_router.cuh"
#include "route/splits.cuh"
#include "rows/padding.cuh"

namespace moe::direct {
namespace {

enum Phase { kCount, kPlace, kSend };

// Ragged and PerExpert. A row depends on all ranks' counts, so no token leaves before those have
// come.
template <bool kFastPath>
MOE_KERNEL dispatch_by_expert(MOE_PARAM Call call, MOE_PARAM Dispatch dispatch,
                              MOE_PARAM RouterShape shape, MOE_PARAM PipelineShape pipeline) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases, SendHandshake::kByKernel);
  const Placement& placement = dispatch.placement;
  __builtin_assume(placement.layout.kind != LayoutKind::kPerRank);
  // The prologue needs clear counters, and leaves them fit for the block's first item only.
  bool are_counters_ready = ExpertRouter(comm, dispatch, shape, 0).counts_in_prologue();
  if (are_counters_ready) ExpertRouter(comm, dispatch, shape, 0).clear_counters();
  auto work = [&](int phase, int item) {
    ExpertRouter router(comm, dispatch, shape, item);
    bool is_first_phase = phase == (shape.counts_first ? kCount : kSend);
    if (is_first_phase && !expand_splits(comm, dispatch, router.tokens())) return;
    if (phase == kCount) return router.publish_item_counts();
    if (!are_counters_ready) router.clear_counters();
    are_counters_ready = false;
    // The control warp does no counting, so its fence takes no time of its own.
    if (item == 0) router.clear_statistics(), scheduler.handshake.send();
    if (warp_id() == kControlWarp) scheduler.handshake.declare_writes_once();
    router.count_and_send();
    if (!scheduler.handshake.wait(router.wait_for_group_counts())) return;
    // After this, all ranks agree on where each expert's rows start.
    if (!comm.sync_ok(router.find_first_rows())) return;
    router.place();  // Writes the placement for this item's tokens.
    router.send_token_counts();
    bool ok = true;
    if (pipeline.spans != 0) {
      ok = pipe_tokens<kFastPath>(comm, placement, dispatch.payload, pipeline, item,
                                  pipeline.spans_of(router.tokens()));
    } else {
      send_tokens<kFastPath>(comm, placement, dispatch.payload, item, router.tokens(),
                             /*has_whole_placement=*/false);
    }
    router.add_statistics();
    zero_padding(placement.layout, dispatch.payload, item,
                 [&](int group) { return router.rows_for_group(group); });
    router.write_expert_statistics();
    comm.sync_ok(ok && router.receive_token_counts());
  };
  scheduler.run(
      work, [&] { poison(dispatch, comm.size()); },
      [&] { ExpertRouter(comm, dispatch, shape, 0).count_in_prologue(); });
}

// PerRank. No row depends on a peer's counts, so the handshake is sent as the kernel starts. Every
// instruction adds to a small call's latency, so `kOnlySend` compiles the other phases out.
template <bool kFastPath, bool kOnlySend = false>
MOE_KERNEL dispatch_by_rank(MOE_PARAM Call call, MOE_PARAM Dispatch dispatch,
                            MOE_PARAM RouterShape given_shape, MOE_PARAM PipelineShape pipeline) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, kOnlySend ? Phases::one_global(kWritesPeers) : call.phases,
                      SendHandshake::kAtStart);
  RouterShape shape = given_shape;
  shape.counts_first &= !kOnlySend;
  const Placement& placement = dispatch.placement;
  __builtin_assume(placement.layout.kind == LayoutKind::kPerRank);
  auto work = [&](int phase, int item) {
    RankRouter router(comm, dispatch, shape, item);
    if (shape.counts_first && phase == kCount) return router.publish_item_counts();
    if (shape.counts_first && phase == kPlace) {
      return router.for_each_marked_tile([&](Range tile) {
        if (!scheduler.handshake.wait()) return;
#pragma unroll 1
        for (int turn = 0; turn < 2; ++turn) {
          // Half of the warps start with each job, so sending ids overlaps writing the placement.
          turn == (warp_id() >= kWarps / 2) ? router.place_tile(tile)
                                            : router.send_local_ids(kIdsBuffer, tile, tile.begin);
        }
      });
    }
    if (item == 0) router.send_counts();
    if (!shape.counts_first) router.place_small_call();
    // This wait is also the barrier after which each warp sees the others' part of the placement.
    if (!scheduler.handshake.wait()) return;
    if (!shape.counts_first) router.send_local_ids(kIdsBuffer, router.tokens(), 0);
    bool ok = true;
    router.write_statistics(ok);
    zero_padding(placement.layout, dispatch.payload, item,
                 [&](int source) { return wait_for_token_count(comm, source, ok); });
    if (!kFastPath && pipeline.spans != 0) {  // Only quantised fields need it here.
      ok &= pipe_tokens<kFastPath>(comm, placement, dispatch.payload, pipeline, item,
                                   pipeline.spans_of(router.tokens()));
    } else {
      send_tokens<kFastPath>(comm, placement, dispatch.payload, item, router.tokens(),
                             shape.counts_first);
    }
    comm.sync_ok(ok);
  };
  RankRouter(comm, dispatch, shape, 0).clear_marks();
  scheduler.run(
      work, [&] { poison(dispatch, comm.size()); },
      [&] { RankRouter(comm, dispatch, shape, 0).mark_small_call(); });
}

template <bool kFastPath>
MOE_KERNEL redispatch_rows(MOE_PARAM Call call, MOE_PARAM Redispatch redispatch,
                           MOE_PARAM PipelineShape pipeline) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases, SendHandshake::kAtStart);
  const Placement& placement = redispatch.placement;
  auto work = [&](int, int item) {
    zero_padding(placement, redispatch.payload, item);
    if (!scheduler.handshake.wait()) return;
    if (pipeline.spans != 0) {
      comm.sync_ok(pipe_tokens<kFastPath>(comm, placement, redispatch.payload, pipeline, item,
                                          pipeline.spans_of({0, placement.tokens}, item)));
    } else {
      Range own = Range{0, placement.tokens}.part(item, work_items());
      send_tokens<kFastPath>(comm, placement, redispatch.payload, item, own,
                             /*has_whole_placement=*/true);
    }
  };
  scheduler.run(work, [&] { poison(placement.layout, redispatch.payload); });
}

// Makes two fields of each that stays quantised: its codes, and then its scales, which have no
// tokens of their own. All that follows their arrival treats them as plain rows.
Payload with_scales_apart(const Payload& payload) {
  Payload apart{};
  for (Field field : payload) {
    if (field.scales) field.row_bytes /= 2, field.codec.wire = Wire::kPlain;
    apart.fields[apart.count++] = field;
    if (!field.scales) continue;
    field.tokens = nullptr;
    field.rows = reinterpret_cast<char*>(field.scales);
    field.row_bytes = field.row_bytes / kFp8Block * sizeof(float);
    apart.fields[apart.count++] = field;
  }
  return apart;
}

// Adds the fields' buffers and kSend. Returns the pipeline, which has no spans if none is needed.
PipelineShape add_payload(CallBuilder& builder, const Placement& placement,
                          const Payload& payload) {
  int buffer = kFirstFieldBuffer;
  bool packs = false;
  int64_t shortest_span = 0;
  for (const Field& field : payload) {
    builder.sign_rows(field.row_bytes, field.codec);
    builder.sign({field.scales != nullptr});
    builder.share(buffer++, field.codec.quantises() ? field.packed : field.rows);
    packs |= field.codec.quantises();
    // nvfp4's scale for a row takes a pass over all of it.
    if (field.codec.wire == Wire::kNvfp4) shortest_span = std::max(shortest_span, field.row_bytes);
  }
  bool is_piped = payload.row_bytes() != 0 && (packs || placement.expects_duplicates);
  builder.phases.add_global(kSend, is_piped ? kReadsAndWritesPeers : kWritesPeers);
  if (!is_piped) return {};
  add_row_loaders(builder);
  return PipelineShape::of(placement, builder, packs, shortest_span, [&](int64_t span_bytes) {
    int spans = 0;
    for (const Field& field : payload) spans += ceil_div(field.row_bytes, span_bytes);
    return spans;
  });
}

}  // namespace

void launch(const Caller& caller, const Dispatch& given) {
  Dispatch dispatch = given;
  dispatch.payload = with_scales_apart(given.payload);
  const Placement& placement = dispatch.placement;
  bool per_rank = placement.layout.kind == LayoutKind::kPerRank;
  CallBuilder builder =
      start_call(caller, CallKind::kDispatch, placement, given.payload.row_bytes());
  RouterShape shape = per_rank
                          ? RankRouter::shape_for(dispatch, caller.self.size)
                          : ExpertRouter::shape_for(dispatch, caller.self, builder.blocks, false);
  builder.add_router(dispatch, shape.shared_bytes);
  builder.share(kIdsBuffer, dispatch.route.expert_ids);
  if (shape.counts_first) builder.phases.add_local(kCount);
  // kPlace writes the peers' expert_ids, yet a local barrier is enough: each item of kSend acquires
  // those writes there, so its own release to the peers covers them.
  if (shape.counts_first && per_rank) builder.phases.add_local(kPlace);
  PipelineShape pipeline = add_payload(builder, placement, dispatch.payload);
  bool is_fast = given.payload.suits_fast_path();
  auto kernel =
      is_fast ? preloaded<dispatch_by_expert<true>> : preloaded<dispatch_by_expert<false>>;
  if (per_rank)
    kernel = is_fast ? preloaded<dispatch_by_rank<true>> : preloaded<dispatch_by_rank<false>>;
  if (per_rank && is_fast && !shape.counts_first) kernel = preloaded<dispatch_by_rank<true, true>>;
  builder.launch(kernel, dispatch, shape, pipeline);
}

void launch(const Caller& caller, const Redispatch& redispatch) {
  const auto& [placement, payload] = redispatch;
  CallBuilder builder = start_call(caller, CallKind::kRedispatch, placement, payload.row_bytes());
  PipelineShape pipeline = add_payload(builder, placement, payload);
  builder.launch(payload.suits_fast_path() ? preloaded<redispatch_rows<true>>
                                           : preloaded<redispatch_rows<false>>,
                 redispatch, pipeline);
}

}  // namespace moe::direct
