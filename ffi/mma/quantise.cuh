// Quantises rows for the fp8 matmuls, with the arithmetic of the fp8 wire.
#pragma once

#include <climits>

#include "mma/calls.h"
#include "rows/codec.cuh"

namespace moe::mma {

// A warp takes one segment of a row at a time.
MOE_HOST_DEVICE int64_t segments_of(const Quantise& quantise) {
  return quantise.values ? int64_t{quantise.rows} * ceil_div(quantise.width, kSegmentValues) : 0;
}

// The whole block does one of so many equal parts of the work.
MOE_INLINE void quantise_part(const Quantise& quantise, int part, int parts) {
  unsigned per_row = ceil_div(quantise.width, kSegmentValues);
  int value_bytes = quantise.type == FloatType::kFloat32 ? 4 : 2;
#pragma unroll 1
  for (unsigned task = part * kWarps + warp_id(); task < segments_of(quantise);
       task += parts * kWarps) {
    int64_t row = task / per_row;
    int segment = task % per_row, column = segment * kSegmentValues + lane_id() * 8;
    bool is_within = column < quantise.width;
    codec::Values values{};
    if (is_within) {
      values = codec::load(quantise.type, quantise.values + row * quantise.width * value_bytes,
                           segment, INT_MAX);
    }
    codec::Fp8Values own = codec::to_fp8(values);
    if (!is_within) continue;
    store_global(reinterpret_cast<uint2*>(quantise.codes + row * quantise.width + column),
                 own.codes);
    if (column % kFp8Block == 0)
      quantise.scales[row * ceil_div(quantise.width, kFp8Block) + column / kFp8Block] = own.scale;
  }
}

}  // namespace moe::mma
