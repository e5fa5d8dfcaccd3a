// Combine through FIFOs. A manifest asks for rows and brings their weights. Each rank answers with
// one row per token: the sum of siblings, or a lone row as it is, which its owner then weights.
#include "kernels/poison.cuh"
#include "kernels/stream/conveyor.cuh"
#include "kernels/sums.cuh"

namespace moe::stream {
namespace {

// The warps of a channel take turns with a sum, so that ranks are added in order across windows.
template <class F>
struct alignas(16) Relay {
  Total<F> totals[32];
  int turn;
};

template <class F, bool kCommon>
class Combiner {
 public:
  using Sum = typename F::Sum;
  using RowPiece = typename F::RowPiece;

  // The whole block makes it.
  __device__ Combiner(const Exchange& exchange, const Combine& combine, Conveyor<Sum>& conveyor)
      : exchange_(exchange), combine_(combine), conveyor_(conveyor) {
    if (conveyor.windows() == 1) return;
    if (conveyor.window() == conveyor.windows() - 1 && lane_id() == 0) relay().turn = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void send(const Unit& unit) {
    Channel& channel = conveyor_.channel;
    Codec codec = this->codec();
    int64_t offset = offset_of(unit), bytes_left = combine_.row_bytes - offset;
    int bytes = RowPiece::bytes_of(bytes_left), message_bytes = codec.packed_bytes(bytes);
    unsigned own_siblings = conveyor_.arriving(unit.lanes);
    unsigned lone = __ballot_sync(kAllLanes, goes_as_it_is(own_siblings));
    // A rank reads its own lone rows where they are.
    channel.in_groups(conveyor_.sources(unit.lanes) & ~(lone & channel.self()), [&](unsigned group,
                                                                                    int slot) {
      char* own_message = channel.buffer(slot + lanes_before(group));
      int row = among(lone) ? conveyor_.rows(lane_id())[first_lane(own_siblings)] : 0;
      channel.copier().load(group & lone, own_message,
                            combine_.y + row * combine_.row_bytes + offset, bytes);
      for_each_lane(group & ~lone, [&](int source) {
        char* message = shuffle_pointer(own_message, source);
        Terms<F, 2> terms(combine_, conveyor_.arrival(source, unit));
        if (codec.wire == Wire::kNvfp4 && unit.starts_span) {
          float row_max = terms.row_max(combine_);
          if (lane_id() == source) row_max_ = row_max;
        }
        RowPiece sum = terms.template sum<false>(offset, bytes_left, combine_.rounding);
        if (codec.quantises()) {
          pack<F>(codec, sum, bytes, __shfl_sync(kAllLanes, row_max_, source), message, message);
        } else {
          sum.store_shared(message);
        }
      });
      channel.copier().await_loads();
      channel.send(group, slot, /*each=*/true, message_bytes, unit.step);
    });
  }

  __device__ __forceinline__ void receive(const Unit& unit) const {
    Codec codec = this->codec();
    int64_t offset = offset_of(unit), bytes_left = combine_.row_bytes - offset;
    int bytes = RowPiece::bytes_of(bytes_left);
    int self = first_lane(conveyor_.channel.self());
    unsigned own_siblings = self < 0 ? 0 : conveyor_.lanes_going_to(self) & unit.lanes;
    const char* own =
        goes_as_it_is(own_siblings)
            ? combine_.y + conveyor_.rows(self)[first_lane(own_siblings)] * combine_.row_bytes +
                  offset
            : nullptr;
    Total<F> total;
    if (conveyor_.windows() > 1 && !take_turn(unit, total)) return;
    conveyor_.channel.receive(
        conveyor_.destinations(unit.lanes), own, codec.packed_bytes(bytes), unit.step,
        [&](int rank, char* message) {
          unsigned siblings = conveyor_.lanes_going_to(rank) & unit.lanes;
          Sum weight = __shfl_sync(kAllLanes, conveyor_.own_extra(), first_lane(siblings));
          RowPiece piece;
          if (codec.quantises()) {
            piece = unpack<F>(codec, message, bytes, message);
          } else {
            piece.load_shared(message, bytes_left);
          }
          total.template add<true>(piece, goes_as_it_is(siblings) ? weight : 1, combine_.rounding);
        });
    if (conveyor_.windows() > 1) pass_turn(unit, total);
    if (conveyor_.window() < conveyor_.windows() - 1) return;
    total.rounded(combine_.rounding)
        .store(combine_.out + unit.token * combine_.row_bytes + offset, bytes_left);
  }

 private:
  __device__ Codec codec() const {
    return {combine_.codec.type, kCommon ? Wire::kPlain : combine_.codec.wire};
  }
  __device__ static int64_t offset_of(const Unit& unit) {
    return int64_t{unit.piece} * RowPiece::kBytes;
  }

  __device__ Relay<F>& relay() const {
    return static_cast<Relay<F>*>(exchange_.block_memory())[conveyor_.index()];
  }
  __device__ auto turn() const {
    return cuda::atomic_ref<int, cuda::thread_scope_block>(relay().turn);
  }
  __device__ int own_turn(const Unit& unit) const {
    return unit.step * conveyor_.windows() + conveyor_.window();
  }

  __device__ __forceinline__ bool take_turn(const Unit& unit, Total<F>& total) const {
    Channel& channel = conveyor_.channel;
    Stopwatch watch;
    unsigned misses = 0;
    while (__any_sync(kAllLanes, turn().load(cuda::memory_order_acquire) < own_turn(unit))) {
      channel.note_miss(misses, watch, exchange_.rank(), Cause::kStalled);
      if (channel.failed()) return false;
    }
    if (conveyor_.window() > 0) total = relay().totals[lane_id()];
    return true;
  }

  __device__ __forceinline__ void pass_turn(const Unit& unit, const Total<F>& total) const {
    relay().totals[lane_id()] = total;
    __syncwarp();
    if (lane_id() == 0) turn().store(own_turn(unit) + 1, cuda::memory_order_release);
  }

  // A bulk copy can take such a row without passing it through registers.
  __device__ bool goes_as_it_is(unsigned siblings) const {
    return F::kIsWide && !codec().quantises() && __popc(siblings) == 1;
  }

  const Exchange& exchange_;
  const Combine& combine_;
  Conveyor<Sum>& conveyor_;
  float row_max_ = 0;  // In lane s: of the row being sent to rank s.
};

template <class F, bool kCommon>
__global__ void __launch_bounds__(kThreads, 1)
    combine_rows(const __grid_constant__ Call call, const __grid_constant__ Combine combine,
                 const __grid_constant__ StreamShape shape) {
  using Sum = typename F::Sum;
  Exchange exchange(call);
  exchange.run(
      [&](int, int share) {
        Range tokens = Range{0, combine.plan.tokens}.part(share, exchange.shares());
        Conveyor<Sum> conveyor(exchange, combine.plan, shape, combine.weights, tokens, share,
                               kCommon);
        Combiner<F, kCommon> combiner(exchange, combine, conveyor);
        exchange.agree(conveyor.template run<false>(
            [] { return true; }, [] {}, [&](const Unit& unit) { combiner.send(unit); },
            [&](const Unit& unit) { combiner.receive(unit); }, /*answers=*/false, [](int) {}));
      },
      [&] { poison(combine); });
}

[[maybe_unused]] const bool kRegistered = for_all_floats([](auto floats) {
  using F = decltype(floats);
  register_kernels(combine_rows<F, false>, combine_rows < F, kHasCommon && F::kIsWide >);
});

}  // namespace

void launch(const Caller& caller, const Combine& combine) {
  CallBuilder builder(caller, CallKind::kCombine, combine.plan);
  builder.sign_rows(combine.row_bytes, combine.codec);
  builder.sign({combine.weights != nullptr, combine.rounding.verbatim});
  choose_blocks(builder, combine.plan, 0);
  with_floats(combine.codec.type, is_wide(combine.row_bytes, combine.rounding), [&](auto floats) {
    using F = decltype(floats);
    int pieces = ceil_div<int64_t>(combine.row_bytes, F::RowPiece::kBytes);
    if (int windows = caller.self.windows(); windows > 1)
      builder.block_memory_bytes = kWarps / windows * sizeof(Relay<F>);
    StreamShape shape =
        add_channels(builder, combine.plan, pieces, sizeof(typename F::Sum), /*whole_rows=*/false);
    bool common = is_common(combine.row_bytes, combine.codec) && has_common_links(caller.self);
    builder.launch(common ? combine_rows < F, kHasCommon && F::kIsWide > : combine_rows<F, false>,
                   combine, shape);
  });
}

}  // namespace moe::stream
