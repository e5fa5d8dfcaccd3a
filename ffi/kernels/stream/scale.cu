// Weighted redispatch and the weights' gradient through FIFOs. Weights go over in the manifests,
// and dot products come back in one answer per batch.
#include "kernels/poison.cuh"
#include "kernels/products.cuh"
#include "kernels/stream/parcel.cuh"

namespace moe::stream {
namespace {

template <class Sum>
__device__ __forceinline__ void swap_dots(Conveyor<Sum>& conveyor, const Scale& scale, int step) {
  constexpr int kBytes = 32 * sizeof(Sum);
  Channel& channel = conveyor.channel;
  channel.in_groups(conveyor.sources(kAllLanes), [&](unsigned group, int first_slot) {
    int slot = first_slot;
    for_each_lane(group, [&](int source) {
      reinterpret_cast<Sum*>(channel.buffer(slot++))[lane_id()] =
          conveyor.spares(source)[lane_id()];
    });
    channel.send(group, first_slot, /*each=*/true, kBytes, step);
  });
  channel.receive(conveyor.destinations(kAllLanes), nullptr, kBytes, step,
                  [&](int rank, const char* message) {
                    if (!among(conveyor.lanes_going_to(rank))) return;
                    static_cast<Sum*>(scale.dots)[conveyor.own_index()] =
                        reinterpret_cast<const Sum*>(message)[lane_id()];
                  });
}

template <class F>
__global__ void __launch_bounds__(kThreads, 1)
    scale_rows(const __grid_constant__ Call call, const __grid_constant__ Scale scale,
               const __grid_constant__ Payload x, const __grid_constant__ ParcelShape x_shape,
               const __grid_constant__ StreamShape shape) {
  using Sum = typename F::Sum;
  using RowPiece = typename F::RowPiece;
  Exchange exchange(call);
  const Plan& plan = scale.plan;
  exchange.run(
      [&](int, int share) {
        Range tokens = Range{0, plan.tokens}.part(share, exchange.shares());
        Conveyor<Sum> conveyor(exchange, plan, shape, scale.weights, tokens, share,
                               /*is_common=*/false);
        Parcel<false> parcel(x, x_shape);
        auto clear_dots = [&] {
          for (int source = 0; source < conveyor.channel.peers(); ++source)
            conveyor.spares(source)[lane_id()] = 0;
        };
        auto multiply = [&](const Unit& unit) {
          int64_t offset = int64_t{unit.piece} * RowPiece::kBytes;
          parcel.receive(conveyor, unit, [&](unsigned group, int slot) {
            for_each_lane(group, [&](int source) {
              RowPiece piece;
              piece.load_shared(conveyor.channel.buffer(slot++), scale.row_bytes - offset);
              multiply_piece<F>(scale, conveyor.arrival(source, unit), piece, offset,
                                conveyor.spares(source)[lane_id()]);
            });
          });
        };
        bool moved = conveyor.template run<true>(
            [] { return true; }, clear_dots, [&](const Unit& unit) { parcel.send(conveyor, unit); },
            multiply, scale.takes_dots, [&](int step) { swap_dots(conveyor, scale, step); });
        zero_unused<Sum>(scale, exchange.size(), share, exchange.shares());
        exchange.agree(moved);
      },
      [&] { poison(scale); });
}

[[maybe_unused]] const bool kRegistered =
    for_all_floats([](auto floats) { register_kernels(scale_rows<decltype(floats)>); });

}  // namespace

void launch(const Caller& caller, const Scale& scale) {
  CallBuilder builder(caller, CallKind::kScale, scale.plan);
  builder.sign_rows(scale.row_bytes, scale.codec);
  builder.sign({scale.scales, scale.takes_dots});
  choose_blocks(builder, scale.plan, scale.plan.layout.rows * scale.row_bytes);
  Payload x{1, {scale.x_field()}};
  with_floats(scale.codec.type, is_wide(scale.row_bytes), [&](auto floats) {
    using F = decltype(floats);
    ParcelShape x_shape = ParcelShape::of(x, F::RowPiece::kBytes);
    // One warp adds up a whole dot product, which fixes the order of its terms.
    StreamShape shape = add_channels(builder, scale.plan, x_shape.pieces,
                                     2 * sizeof(typename F::Sum), scale.takes_dots);
    builder.launch(scale_rows<F>, scale, x, x_shape, shape);
  });
}

}  // namespace moe::stream
