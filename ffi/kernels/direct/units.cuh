// How a phase's rows are cut into units of work, and dealt to warps.
#pragma once

#include "device/exchange.cuh"

namespace moe::direct {

// Rows are cut into spans when there are too few of them to keep every warp busy.
class Spans {
 public:
  __device__ Spans(int64_t row_bytes, int piece_bytes, int rows, int shares)
      : row_bytes_(row_bytes),
        piece_bytes_(piece_bytes),
        pieces_(ceil_div<int64_t>(row_bytes, piece_bytes)) {
    count_ = max(1, min(pieces_, ceil_quotient(kUnitsPerWarp * kWarps * shares, max(rows, 1))));
  }

  __device__ static Spans whole(int64_t row_bytes, int piece_bytes) {
    return {row_bytes, piece_bytes, 1, 0};
  }
  __device__ int count() const { return count_; }

  // Memory is faster when the warps of a call read close together.
  __device__ void keep_short() { count_ = max(count_, int(ceil_div(row_bytes_, kShortSpanBytes))); }

  // Calls `use(offset, bytes_left)` for each piece of a span.
  template <class Use>
  __device__ __forceinline__ void for_each_piece(int span, Use use) const {
    Range pieces = Range{0, pieces_}.part(span, count_);
#pragma unroll 1
    for (int piece = pieces.begin; piece < pieces.end; ++piece) {
      int64_t offset = int64_t{piece} * piece_bytes_;
      use(offset, row_bytes_ - offset);
    }
  }

 private:
  static constexpr int kUnitsPerWarp = 8;
  static constexpr int64_t kShortSpanBytes = 4096;  // No piece is longer.

  int64_t row_bytes_;
  int piece_bytes_;
  int pieces_;
  int count_;
};

// The units that one warp gets. Which warp gets which never shows in a result.
struct Units {
  int first;
  int end;
  int stride;
  int* drawn;  // Counts what warps have drawn after their first. Without it they take turns.
  int first_drawn;

  __device__ static Units of_block(Range units) {
    return {units.begin + warp_id(), units.end, kWarps, nullptr, 0};
  }

  // The whole block calls it.
  __device__ static Units drawn_in_block(Range units) {
    __shared__ int drawn;
    __syncthreads();
    if (threadIdx.x == 0) drawn = 0;
    __syncthreads();
    return {units.begin + warp_id(), units.end, kWarps, &drawn, units.begin + kWarps};
  }

  // All shares of a phase work through the same units. Drawing keeps them close together in memory,
  // and lets them end together. Few or small units are not worth a trip to the counter.
  __device__ static Units of_call(const Exchange& exchange, int field, int share, int count,
                                  int64_t row_bytes) {
    constexpr int kFewestTurns = 4, kFewestBytes = 1024;
    int warps = exchange.shares() * kWarps;
    bool draws = count > kFewestTurns * warps && row_bytes >= kFewestBytes;
    return {warp_id() * exchange.shares() + share, count, warps,
            draws ? &exchange.units_drawn(field) : nullptr, warps};
  }

  // The warp asks for the unit after `unit`, and can do other work before it calls answer().
  __device__ int ask(int unit) const {
    return drawn && lane_id() == 0 ? atomicAdd(drawn, 1) : unit + stride;
  }
  __device__ int answer(int asked) const {
    return drawn ? first_drawn + __shfl_sync(kAllLanes, asked, 0) : asked;
  }
};

// `fetch(unit)` starts the loads that describe a unit one turn before `work(unit, fetched)` needs
// them, which hides a link's latency. The first loads also overlap `is_ready()`, which the whole
// block calls before any work.
template <class Fetch, class Work, class Ready>
__device__ __forceinline__ void for_each_unit(const Units& units, Fetch fetch, Work work,
                                              Ready is_ready) {
  int unit = units.first;
  decltype(fetch(unit)) fetched;
  if (unit < units.end) fetched = fetch(unit);
  if (!is_ready()) return;
  while (unit < units.end) {
    int following = units.answer(units.ask(unit));
    auto current = fetched;
    if (following < units.end) fetched = fetch(following);
    work(unit, current);
    unit = following;
  }
}

}  // namespace moe::direct
