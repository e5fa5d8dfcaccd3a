// What becomes of a tile's sums in fp8. A warp has 16 rows of both halves, and so whole blocks of
// the next matmul's inputs.
#pragma once

#include "mma/epilogue.cuh"
#include "mma/scales.cuh"
#include "rows/codec.cuh"

namespace moe::mma {

using Fp8Sums = float[kHalves * kHalfSums];

// The scale of a block of activations. If their largest magnitude is not finite, neither is the
// scale, and the next matmul's whole row becomes NaN, as it would by such a value's code on the
// wire.
struct BlockScale {
  float scale;
  float inverse;

  // An exact division would call a function, which a kernel with wgmma cannot afford.
  __device__ explicit BlockScale(float largest) {
    scale = largest * (1 / codec::kLargestFp8);
    inverse = scale >= FLT_MIN ? __fdividef(1, scale) : 0;
  }
};

// `Stores` is TmaStores, or has the same methods.
template <class Stores>
class Fp8Epilogue {
 public:
  // `first_row` counts within the tile.
  __device__ Fp8Epilogue(const Problem& problem, const Tile& tile, int first_row, Stores& stores)
      : problem_(problem), tile_(tile), row_(tile.row + first_row), stores_(stores) {}

  __device__ void finish(Fp8Sums& sums) const {
    if (problem_.row_weights) RowWeights(problem_, row_).multiply(sums);
    round(sums);
    if (!problem_.activated_scales) return;
#pragma unroll 1
    for (int half = 0; half < tile_.chunks / kHalfChunks; half += problem_.projections) {
      with_activation(problem_.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kHalfSums; ++i) sums[i] = function(sums[i], sums[kHalfSums + i]).value;
      });
      quantise(sums, Half(tile_, half, problem_.projections).column);
      // Registers cannot be indexed, so the second half moves to the front.
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) sums[i] = sums[kHalfSums + i];
    }
  }

 private:
  // Adds the biases and any earlier outputs, rounds the sums to the outputs' type, and stores any
  // outputs.
  __device__ void round(Fp8Sums& sums) const {
    if (problem_.type == FloatType::kBfloat16) return round_to<__nv_bfloat16>(sums);
    problem_.type == FloatType::kFloat16 ? round_to<__half>(sums) : round_to<float>(sums);
  }

  template <class Element>
  __device__ void round_to(Fp8Sums& sums) const {
#pragma unroll
    for (int chunk = 0; chunk < kMostColumnChunks; ++chunk) {
      if (chunk >= tile_.chunks) break;
      Fp8Chunk place(tile_, chunk, problem_.projections);
      float* own = sums + chunk * kStripSums;
      if (problem_.biases[0] && tile_.steps > 0)
        add_bias<Element>(problem_, tile_.group, place.projection, place.column, own);
      Corner corner{kOutputs + place.projection, 0, row_, place.column, tile_.group_end};
      Strip<Element> strip = {};
      if (problem_.adds_to_outputs && tile_.steps > 0) {
        StripInMemory<Element>(problem_, corner).for_each_pair([&](int pair, auto* from) {
          strip.pairs[pair] = __ldcg(from);
        });
#pragma unroll
        for (int pair = 0; pair < kStripPairs; ++pair)
          own[2 * pair] += strip.get(pair).x, own[2 * pair + 1] += strip.get(pair).y;
      }
#pragma unroll
      for (int pair = 0; pair < kStripPairs; ++pair)
        strip.set(pair, own[2 * pair], own[2 * pair + 1]);
      if (problem_.arrays[kOutputs].data) stores_.store(corner, strip);
      if (!problem_.activated_scales) continue;
#pragma unroll
      for (int pair = 0; pair < kStripPairs; ++pair)
        own[2 * pair] = strip.get(pair).x, own[2 * pair + 1] = strip.get(pair).y;
    }
  }

  // Stores the first half.
  __device__ void quantise(const Fp8Sums& values, int column) const {
    int lane = opaque(threadIdx.x) % 32u, columns = problem_.output_width - column;
    float largest[2] = {}, inverses[2];
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) {
      if (i / 4 * 8 < columns)
        largest[i / 2 % 2] = max_or_nan(largest[i / 2 % 2], fabsf(values[i]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = max_or_nan(largest[i], __shfl_xor_sync(kAllLanes, largest[i], 1));
      largest[i] = max_or_nan(largest[i], __shfl_xor_sync(kAllLanes, largest[i], 2));
      BlockScale own(largest[i]);
      inverses[i] = own.inverse;
      int64_t row = row_ + row_of_pair(i, lane),
              blocks = ceil_div<unsigned>(problem_.output_width, kFp8Block);
      if (lane % 4 == 0 && row < tile_.group_end)
        problem_.activated_scales[row * blocks + column / kFp8Block] = own.scale;
    }
    char* staging = stores_.take_staging();
#pragma unroll
    for (int pair = 0; pair < kHalfSums / 2; ++pair) {
      float inverse = inverses[pair % 2];
      char* piece = staging + swizzled(row_of_pair(pair, lane), pair / 4);
      reinterpret_cast<uint16_t*>(piece)[pair / 2 % 2 * 4 + lane % 4] =
          codec::to_e4m3(values[2 * pair] * inverse, values[2 * pair + 1] * inverse);
    }
    stores_.store_staged({kActivated, 0, row_, column / 2, tile_.group_end}, staging);
  }

  const Problem& problem_;
  const Tile& tile_;
  int row_;
  Stores& stores_;
};

}  // namespace moe::mma
