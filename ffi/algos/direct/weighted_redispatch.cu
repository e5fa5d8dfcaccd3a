// Weighted redispatch and the weights' gradient on `direct`. The experts' rank has to touch every
// row for these anyway, so it pulls the tokens. A push would add a barrier and a pass over memory.
//
//   kPack   Only with a quantised wire. Each rank packs its tokens into its scratch memory.
//   kWeight Each rank pulls each token once, and multiplies it into its rows. It stores the dot
//           products on the token's rank.
#include "algos/direct/arrivals.cuh"
#include "algos/poison.cuh"
#include "rows/packing.cuh"
#include "rows/products.cuh"

namespace moe::direct {
namespace {

enum Phase { kPack, kWeight };
enum Buffer { kXBuffer = kFirstFreeBuffer, kWeightsBuffer, kDotsBuffer };

template <class F>
MOE_INLINE void weight_arrivals(const Comm& comm, const WeightedRedispatch& redispatch, int item) {
  using Sum = typename F::Sum;
  using RowChunk = typename F::RowChunk;
  const Placement& placement = redispatch.placement;
  Codec codec = redispatch.codec;
  // One warp adds up a whole dot product, which fixes the order of its terms.
  Spans spans(redispatch.row_bytes, RowChunk::kBytes, arrival_batches(comm, placement),
              redispatch.gives_dots);
  int weights_buffer = redispatch.gives_rows ? kWeightsBuffer : kNoWeights;
  int64_t stride =
      codec.quantises() ? codec.packed_offset(redispatch.row_bytes) : redispatch.row_bytes;
  for_each_arrival<Sum>(
      comm, placement, item, spans.count(), weights_buffer, 1, [&](auto arrival, int span) {
        const char* token = comm.peer_buffer(kXBuffer, arrival.source) + arrival.token * stride;
        Sum own_dot = 0;
        spans.for_each_chunk(span, [&](int64_t offset, int64_t bytes_left) {
          RowChunk x;
          pace(comm.self(), Direction::kIn, arrival.source,
               (lane_id() == 0) * codec.packed_bytes(x.bytes_of(bytes_left)));
          if (codec.quantises()) {
            x = unpack<F>(codec, token + codec.packed_offset(offset), x.bytes_of(bytes_left),
                          comm.warp_memory());
          } else {
            x.load(token + offset, bytes_left);
          }
          multiply_chunk<F>(redispatch, arrival, x, offset, own_dot);
        });
        if (redispatch.gives_dots && among(arrival.duplicates)) {
          pace_entries(comm.self(), Direction::kOut, arrival.source, sizeof(Sum));
          comm.peer_buffer<Sum>(kDotsBuffer, arrival.source)[arrival.choice_index] = own_dot;
        }
      });
}

template <class F>
MOE_KERNEL weight_rows(MOE_PARAM Call call, MOE_PARAM WeightedRedispatch redispatch) {
  // Packed tokens reach the peers by way of the handshake, so then it has to follow kPack.
  bool packs = redispatch.codec.quantises();
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases,
                      packs ? SendHandshake::kByKernel : SendHandshake::kAtStart);
  auto work = [&](int phase, int item) {
    if (phase == kPack) {
      for (int token = warp_id() * work_items() + item; token < redispatch.placement.tokens;
           token += kWarps * work_items())
        pack_span<F>(
            redispatch.codec, redispatch.x + token * redispatch.row_bytes, 0, redispatch.row_bytes,
            redispatch.packed + token * redispatch.codec.packed_offset(redispatch.row_bytes),
            comm.warp_memory());
      return;
    }
    if (item == 0 && packs) scheduler.handshake.send();
    zero_unused<typename F::Sum>(redispatch, comm.size(), item);
    if (scheduler.handshake.wait()) weight_arrivals<F>(comm, redispatch, item);
  };
  scheduler.run(work, [&] { poison(redispatch); });
}

}  // namespace

void launch(const Caller& caller, const WeightedRedispatch& redispatch) {
  bool quantises = redispatch.codec.quantises();
  CallBuilder builder =
      start_call(caller, CallKind::kWeightedRedispatch, redispatch.placement, redispatch.row_bytes);
  if (quantises) builder.comm.warp_memory_bytes = kCodecBufferBytes;
  builder.sign_rows(redispatch.row_bytes, redispatch.codec);
  builder.sign({redispatch.gives_rows, redispatch.gives_dots});
  builder.share(kXBuffer, quantises ? redispatch.packed : redispatch.x);
  builder.share(kWeightsBuffer, redispatch.weights);
  builder.share(kDotsBuffer, redispatch.dots);
  if (quantises) builder.phases.add_local(kPack);
  builder.phases.add_global(kWeight, redispatch.gives_dots ? kReadsAndWritesPeers : kReadsPeers);
  with_floats(redispatch.codec.type, is_wide(redispatch.row_bytes), [&](auto floats) {
    builder.launch(preloaded<weight_rows<decltype(floats)>>, redispatch);
  });
}

}  // namespace moe::direct
