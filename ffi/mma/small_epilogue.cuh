// What becomes of a tile's sums in the kernel of a small batch, where each warpgroup has a chunk of
// the columns, transposed. Eight rows at a time pass through shared memory, and each warp finishes
// 128 columns of one of them. So one row costs few instructions, and a warp has a whole fp8 block.
#pragma once

#include "mma/fp8_epilogue.cuh"
#include "mma/loaded_floats.cuh"
#include "mma/small_matmuls.h"

namespace moe::mma {

constexpr int kSmallConsumerWarps = 4 * kMostColumnChunks;
constexpr int kPassRows = 8;

// The padding spreads a warp's stores over all banks.
using SmallStaging = float[kPassRows][kMostColumnChunks * kChunkColumns + 4];

// All consumer warps make one as a tile begins, so that its biases arrive meanwhile.
class SmallEpilogue {
 public:
  __device__ SmallEpilogue(const SmallMatmuls& both, const SmallTile& tile, int warp)
      : both_(both), matmul_(tile.matmul(both)), tile_(tile), warp_(warp) {}

  __device__ void finish(float (&sums)[kStripSums], SmallStaging& staging) const {
    int chunk = warp_ / 4, shift = matmul_.projections - 1;
    int place =
        (chunk & shift) * kFp8Block + (chunk >> shift) * kChunkColumns + warp_ % 4 * kStripRows;
#pragma unroll 1
    for (int first = 0; first < tile_.rows; first += kPassRows) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        staging[column_of_pair(0) + i % 2][place + row_of_pair(i / 2)] = sums[i];
      // Registers cannot be indexed, so the next rows move to the front.
#pragma unroll
      for (int i = 4; i < kStripSums; ++i) sums[i - 4] = sums[i];
      sync_consumers();
      if (int row = first + warp_ % kPassRows;
          row < tile_.rows && offset_ / kFp8Block * kFp8Block < matmul_.tile_columns)
        finish_row(staging[warp_ % kPassRows] + offset_, tile_.row + row);
      sync_consumers();
    }
  }

 private:
  using Quad = float[4];

  __device__ static void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(32 * kSmallConsumerWarps) : "memory");
  }

  __device__ LoadedFloats<4> load_biases(int projection) const {
    const char* biases = matmul_.biases[projection];
    return {{biases, both_.type},
            int64_t{tile_.group} * matmul_.output_width + column_,
            1,
            biases && is_within_ ? 4 : 0};
  }

  __device__ float rounded(float value) const {
    if (both_.type == FloatType::kBfloat16) return __nv_bfloat16(value);
    return both_.type == FloatType::kFloat16 ? float(__half(value)) : value;
  }

  // With two projections, the second's sums are a block further on.
  __device__ void finish_row(const float* sums, int64_t row) const {
    float weight = !tile_.is_down && both_.row_weights ? both_.row_weights[row] : 1;
    Quad values[kMostProjections];
#pragma unroll
    for (int projection = 0; projection < kMostProjections; ++projection) {
      auto own =
          reinterpret_cast<const float4&>(sums[(projection & matmul_.projections - 1) * kFp8Block]);
      Quad products = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[projection][i] = rounded(__fmul_rn(products[i], weight) + biases_[projection][i]);
    }
    if (!tile_.is_down) {
      with_activation(both_.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < 4; ++i) values[0][i] = function(values[0][i], values[1][i]).value;
      });
    }
    matmul_.result_scales ? store_codes(values[0], row) : store_floats(values[0], row);
  }

  __device__ void store_floats(const Quad& values, int64_t row) const {
    if (!is_within_) return;
    int64_t index = (row * matmul_.output_width + column_) / 4;
    auto store_16_bit = [&](auto strip) {
      strip.set(0, values[0], values[1]), strip.set(1, values[2], values[3]);
      store_global(reinterpret_cast<uint2*>(matmul_.results) + index,
                   {strip.pairs[0], strip.pairs[1]});
    };
    if (both_.type == FloatType::kBfloat16) return store_16_bit(Strip<__nv_bfloat16>{});
    if (both_.type == FloatType::kFloat16) return store_16_bit(Strip<__half>{});
    store_global(reinterpret_cast<float4*>(matmul_.results) + index,
                 {values[0], values[1], values[2], values[3]});
  }

  __device__ void store_codes(const Quad& values, int64_t row) const {
    uint32_t largest = 0;  // Magnitudes are ordered like their bits, and a NaN is above them all.
#pragma unroll
    for (float value : values)
      largest = max(largest, is_within_ ? __float_as_uint(fabsf(value)) : 0);
    BlockScale own(__uint_as_float(__reduce_max_sync(kAllLanes, largest)));
    if (!is_within_) return;
    auto pair = [&](int i) {
      return codec::to_e4m3(values[i] * own.inverse, values[i + 1] * own.inverse);
    };
    store_global(
        reinterpret_cast<uint32_t*>(matmul_.results + row * matmul_.output_width + column_),
        pair(0) | pair(2) << 16);
    if (lane_id() == 0)
      matmul_.result_scales[row * both_.down.steps + column_ / kFp8Block] = own.scale;
  }

  const SmallMatmuls& both_;
  const SmallMatmul& matmul_;
  const SmallTile& tile_;
  int warp_;
  int offset_ =
      warp_ / kPassRows * kFp8Block + 4 * lane_id();  // Of this lane's columns, in the tile.
  int column_ = tile_.column + offset_;
  bool is_within_ = offset_ < matmul_.tile_columns && column_ < matmul_.output_width;
  LoadedFloats<4> biases_[kMostProjections] = {load_biases(0), load_biases(1)};
};

}  // namespace moe::mma
