// Combine through FIFOs, in one phase. A batch's header asks for rows and brings their weights.
// Each rank answers with one row per token: the weighted sum of its duplicates, or a lone row as it
// is, which the token's rank then weights. That rank adds the answers in order of rank.
#include "algos/poison.cuh"
#include "algos/stream/pipeline.cuh"
#include "rows/sums.cuh"

namespace moe::stream {
namespace {

// With several windows, their warps take turns to add to one sum, which keeps the order of ranks.
template <class F>
struct alignas(16) SharedSum {
  Total<F> totals[32];
  int turn;
};

template <class F, bool kFastPath>
class Combiner {
 public:
  using Sum = typename F::Sum;
  using RowChunk = typename F::RowChunk;

  // The whole block makes it.
  __device__ Combiner(const Comm& comm, const Combine& combine, Pipeline<Sum>& pipeline)
      : comm_(comm), combine_(combine), pipeline_(pipeline) {
    if (pipeline.windows() == 1) return;
    if (pipeline.window() == pipeline.windows() - 1 && lane_id() == 0) shared_sum().turn = 0;
    __syncthreads();
  }

  MOE_INLINE void send(const Step& step) {
    Channel& channel = pipeline_.channel;
    Codec codec = this->codec();
    int64_t offset = offset_of(step), bytes_left = combine_.row_bytes - offset;
    int bytes = RowChunk::bytes_of(bytes_left), message_bytes = codec.packed_bytes(bytes);
    unsigned own_duplicates = pipeline_.arriving(step.lanes);
    unsigned lone = __ballot_sync(kAllLanes, goes_as_it_is(own_duplicates));
    // A rank reads its own lone rows where they are.
    unsigned askers = pipeline_.sources(step.lanes) & ~(lone & channel.self());
    channel.in_groups(askers, [&](unsigned group, int buffer_id) {
      char* own_message = channel.buffer(buffer_id + lanes_before(group));
      int row = among(lone) ? pipeline_.rows(lane_id())[first_lane(own_duplicates)] : 0;
      channel.copier().load(group & lone, own_message,
                            combine_.y + row * combine_.row_bytes + offset, bytes);
      for_each_lane(group & ~lone, [&](int source) {
        char* message = shuffle_pointer(own_message, source);
        Terms<F, 2> terms(combine_, pipeline_.arrival(source, step));
        if (codec.wire == Wire::kNvfp4 && step.starts_span) {
          float row_max = terms.row_max(combine_);
          if (lane_id() == source) row_max_ = row_max;
        }
        RowChunk sum = terms.template sum<false>(offset, bytes_left, combine_.rounding);
        if (codec.quantises()) {
          pack<F>(codec, sum, bytes, __shfl_sync(kAllLanes, row_max_, source), message, message);
        } else {
          sum.store_shared(message);
        }
      });
      channel.copier().wait_for_loads();
      channel.send(group, buffer_id, /*each=*/true, message_bytes, step.number);
    });
  }

  MOE_INLINE void receive(const Step& step) const {
    Codec codec = this->codec();
    int64_t offset = offset_of(step), bytes_left = combine_.row_bytes - offset;
    int bytes = RowChunk::bytes_of(bytes_left);
    int self = first_lane(pipeline_.channel.self());
    unsigned own_duplicates = self < 0 ? 0 : pipeline_.lanes_going_to(self) & step.lanes;
    const char* own = nullptr;
    if (goes_as_it_is(own_duplicates))
      own = combine_.y + pipeline_.rows(self)[first_lane(own_duplicates)] * combine_.row_bytes +
            offset;
    Total<F> total;
    int turn = step.number * pipeline_.windows() + pipeline_.window();
    if (pipeline_.windows() > 1) {
      if (!pipeline_.channel.wait_for_turn(shared_sum().turn, turn)) return;
      if (pipeline_.window() > 0) total = shared_sum().totals[lane_id()];
    }
    pipeline_.channel.receive(
        pipeline_.destinations(step.lanes), own, codec.packed_bytes(bytes), step.number,
        [&](int rank, char* message) {
          unsigned duplicates = pipeline_.lanes_going_to(rank) & step.lanes;
          Sum weight = __shfl_sync(kAllLanes, pipeline_.own_extra(), first_lane(duplicates));
          RowChunk chunk;
          if (codec.quantises()) {
            chunk = unpack<F>(codec, message, bytes, message);
          } else {
            chunk.load_shared(message, bytes_left);
          }
          total.template add<true>(chunk, goes_as_it_is(duplicates) ? weight : 1,
                                   combine_.rounding);
        });
    if (pipeline_.windows() > 1) {
      shared_sum().totals[lane_id()] = total;
      Channel::end_turn(shared_sum().turn, turn);
    }
    if (pipeline_.window() < pipeline_.windows() - 1) return;
    total.rounded(combine_.rounding)
        .store(combine_.out + step.token * combine_.row_bytes + offset, bytes_left);
  }

 private:
  __device__ Codec codec() const {
    return {combine_.codec.type, kFastPath ? Wire::kPlain : combine_.codec.wire};
  }
  __device__ static int64_t offset_of(const Step& step) {
    return int64_t{step.chunk} * RowChunk::kBytes;
  }

  __device__ SharedSum<F>& shared_sum() const {
    return static_cast<SharedSum<F>*>(comm_.block_memory())[pipeline_.index()];
  }

  // A bulk copy can take such a row without passing it through registers.
  __device__ bool goes_as_it_is(unsigned duplicates) const {
    return F::kIsWide && !codec().quantises() && __popc(duplicates) == 1;
  }

  const Comm& comm_;
  const Combine& combine_;
  Pipeline<Sum>& pipeline_;
  float row_max_ = 0;  // In lane s: of the row being sent to rank s.
};

template <class F, bool kFastPath>
MOE_KERNEL combine_rows(MOE_PARAM Call call, MOE_PARAM Combine combine,
                        MOE_PARAM PipelineShape shape) {
  using Sum = typename F::Sum;
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  auto work = [&](int, int item) {
    Range tokens = Range{0, combine.placement.tokens}.part(item, work_items());
    Pipeline<Sum> pipeline(comm, combine.placement, shape, combine.weights, tokens, item,
                           kFastPath);
    Combiner<F, kFastPath> combiner(comm, combine, pipeline);
    comm.sync_ok(pipeline.template run</*kPushes=*/false>(
        [] { return true; }, DoNothing{}, [&](const Step& step) { combiner.send(step); },
        [&](const Step& step) { combiner.receive(step); }));
  };
  scheduler.run(work, [&] { poison(combine); });
}

}  // namespace

void launch(const Caller& caller, const Combine& combine) {
  CallBuilder builder = start_call(caller, CallKind::kCombine, combine.placement, 0);
  builder.sign_rows(combine.row_bytes, combine.codec);
  builder.sign({combine.weights != nullptr, combine.rounding.verbatim});
  with_floats(combine.codec.type, is_wide(combine.row_bytes, combine.rounding), [&](auto floats) {
    using F = decltype(floats);
    int chunks = ceil_div<int64_t>(combine.row_bytes, F::RowChunk::kBytes);
    if (int windows = caller.self.windows(); windows > 1)
      builder.block_memory_bytes = kWarps / windows * sizeof(SharedSum<F>);
    PipelineShape shape = add_channels(builder, combine.placement, chunks, sizeof(typename F::Sum),
                                       /*whole_rows=*/false);
    bool fast =
        suits_fast_path(combine.row_bytes, combine.codec) && links_suit_fast_path(caller.self);
    builder.launch(fast ? preloaded<combine_rows<F, (kHasFastPath && F::kIsWide)>>
                        : preloaded<combine_rows<F, false>>,
                   combine, shape);
  });
}

}  // namespace moe::stream
