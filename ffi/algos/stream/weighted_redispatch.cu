// Weighted redispatch and the weights' gradient through FIFOs, in one phase. Weights go over in the
// headers and tokens in the steps. A batch's dot products come back in one more step.
#include "algos/poison.cuh"
#include "algos/stream/messages.cuh"
#include "rows/products.cuh"

namespace moe::stream {
namespace {

template <class Sum>
MOE_INLINE void swap_dots(Pipeline<Sum>& pipeline, const WeightedRedispatch& redispatch, int step) {
  constexpr int kBytes = 32 * sizeof(Sum);
  Channel& channel = pipeline.channel;
  channel.in_groups(pipeline.sources(kAllLanes), [&](unsigned group, int first_buffer) {
    int buffer_id = first_buffer;
    for_each_lane(group, [&](int source) {
      reinterpret_cast<Sum*>(channel.buffer(buffer_id++))[lane_id()] =
          pipeline.spares(source)[lane_id()];
    });
    channel.send(group, first_buffer, /*each=*/true, kBytes, step);
  });
  channel.finish_sending();
  auto store = [&](int rank, const char* message) {
    if (among(pipeline.lanes_going_to(rank)))
      static_cast<Sum*>(redispatch.dots)[pipeline.own_index()] =
          reinterpret_cast<const Sum*>(message)[lane_id()];
  };
  channel.receive(pipeline.destinations(kAllLanes), nullptr, kBytes, step, store);
  channel.finish_receiving();
}

template <class F>
MOE_KERNEL weight_rows(MOE_PARAM Call call, MOE_PARAM WeightedRedispatch redispatch,
                       MOE_PARAM Payload x, MOE_PARAM MessageShape x_shape,
                       MOE_PARAM PipelineShape shape) {
  using Sum = typename F::Sum;
  using RowChunk = typename F::RowChunk;
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  const Placement& placement = redispatch.placement;
  auto work = [&](int, int item) {
    Range tokens = Range{0, placement.tokens}.part(item, work_items());
    Pipeline<Sum> pipeline(comm, placement, shape, redispatch.weights, tokens, item,
                           /*is_fast_path=*/false);
    Messages<false> messages(x, x_shape);
    auto clear_dots = [&] {
      for (int source = 0; source < pipeline.channel.peers(); ++source)
        pipeline.spares(source)[lane_id()] = 0;
    };
    auto multiply = [&](const Step& step) {
      int64_t offset = int64_t{step.chunk} * RowChunk::kBytes;
      messages.receive(pipeline, step, [&](unsigned group, int buffer_id) {
        for_each_lane(group, [&](int source) {
          RowChunk chunk;
          chunk.load_shared(pipeline.channel.buffer(buffer_id++), redispatch.row_bytes - offset);
          multiply_chunk<F>(redispatch, pipeline.arrival(source, step), chunk, offset,
                            pipeline.spares(source)[lane_id()]);
        });
      });
    };
    bool moved = pipeline.template run</*kPushes=*/true>(
        [] { return true; }, clear_dots, [&](const Step& step) { messages.send(pipeline, step); },
        multiply, redispatch.gives_dots, [&](int step) { swap_dots(pipeline, redispatch, step); });
    zero_unused<Sum>(redispatch, comm.size(), item);
    comm.sync_ok(moved);
  };
  scheduler.run(work, [&] { poison(redispatch); });
}

}  // namespace

void launch(const Caller& caller, const WeightedRedispatch& redispatch) {
  CallBuilder builder = start_call(caller, CallKind::kWeightedRedispatch, redispatch.placement,
                                   redispatch.placement.layout.rows * redispatch.row_bytes);
  builder.sign_rows(redispatch.row_bytes, redispatch.codec);
  builder.sign({redispatch.gives_rows, redispatch.gives_dots});
  Payload x{1, {redispatch.x_field()}};
  with_floats(redispatch.codec.type, is_wide(redispatch.row_bytes), [&](auto floats) {
    using F = decltype(floats);
    MessageShape x_shape = MessageShape::of(x, F::RowChunk::kBytes);
    // One warp adds up a whole dot product, which fixes the order of its terms.
    PipelineShape shape = add_channels(builder, redispatch.placement, x_shape.chunks,
                                       2 * sizeof(typename F::Sum), redispatch.gives_dots);
    builder.launch(preloaded<weight_rows<F>>, redispatch, x, x_shape, shape);
  });
}

}  // namespace moe::stream
