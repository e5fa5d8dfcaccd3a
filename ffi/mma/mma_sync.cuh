// One step of a warp's part of a tile, with the instructions that every GPU has from sm_80 on.
#pragma once

#include "mma/strips.cuh"

namespace moe::mma {

constexpr int kWarpStrips = 2;
constexpr int kWarpChunks = 2;
using WarpSums = float[kWarpStrips][kWarpChunks * kStripSums];

// Where the warp's operands lie in shared memory.
struct WarpOperands {
  const char* left;   // A chunk,
  int first_row;      // and where the warp's strips start in it.
  const char* right;  // Its first chunk.
};

// Loads 16 x 16 values as four matrices of 8 x 8. The left operand of mma.sync has those of one
// depth together, and the right one those of the same columns.
template <bool kIsKMajor, bool kIsLeft>
MOE_INLINE void load_operand(uint32_t (&to)[4], const char* chunk, int across, int depth) {
  unsigned inner = lane_id() / 8 % 2, outer = lane_id() / 16;
  bool has_lines_inside = kIsKMajor == kIsLeft;
  unsigned line = lane_id() % 8 + 8 * (has_lines_inside ? inner : outer);
  unsigned piece = (kIsKMajor ? depth : across) / 8 + (has_lines_inside ? outer : inner);
  // Runs of 16 lines are swizzled alike, so they share the register of this lane's offset.
  uint32_t address =
      shared_address(chunk) + swizzled(line, piece) + (kIsKMajor ? across : depth) * kSwizzleBytes;
  load_matrices<!kIsKMajor>(to, address);
}

#define MOE_MMA_SYNC(depth, type)                                            \
  asm("mma.sync.aligned.m16n8k" #depth ".row.col.f32." type "." type         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// Adds to the sums of 16 rows and 8 columns.
template <class Element>
MOE_INLINE void mma_sync(float* sums, const uint32_t (&left)[4], const uint32_t* right) {
  if constexpr (std::is_same_v<Element, float>) {
    MOE_MMA_SYNC(8, "tf32");
  } else if constexpr (std::is_same_v<Element, __half>) {
    MOE_MMA_SYNC(16, "f16");
  } else {
    MOE_MMA_SYNC(16, "bf16");
  }
}

template <class Element, MatmulResult kResult, int kChunks>
MOE_INLINE void multiply_16_bit(WarpSums& sums, const WarpOperands& operands) {
#pragma unroll
  for (int depth = 0; depth < kDepth<Element>; depth += 16) {
    uint32_t left[kWarpStrips][4], right[4];
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      load_operand<kIsLeftKMajor<kResult>, true>(left[strip], operands.left,
                                                 operands.first_row + strip * kStripRows, depth);
    }
#pragma unroll
    for (int column = 0; column < kChunks * kChunkColumns; column += 16) {
      load_operand<kIsRightKMajor<kResult>, false>(
          right, operands.right + column / kChunkColumns * kChunkBytes, column % kChunkColumns,
          depth);
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip) {
        mma_sync<Element>(sums[strip] + column / 2, left[strip], right);
        mma_sync<Element>(sums[strip] + column / 2 + 4, left[strip], right + 2);
      }
    }
  }
}

// A place along one side of a chunk. The two parts are apart so that the compiler can make a
// constant offset of the first.
struct Index {
  int run;          // A multiple of 8,
  unsigned within;  // and what is below that.
};

// Two float32 values of a chunk, at `depth`, which is even, and the next.
template <bool kIsKMajor>
MOE_INLINE float2 two_depths(const char* chunk, Index across, Index depth) {
  auto at = [&](int first_line, unsigned line, Index place) {
    return chunk + first_line * kSwizzleBytes +
           (swizzled(line, place.run % kDepth<float> / 4 + place.within / 4) +
            place.within % 4 * 4);
  };
  if (kIsKMajor) return *reinterpret_cast<const float2*>(at(across.run, across.within, depth));
  int first_line = across.run / kDepth<float> * kDepth<float> + depth.run;
  return {*reinterpret_cast<const float*>(at(first_line, depth.within, across)),
          *reinterpret_cast<const float*>(at(first_line, depth.within + 1, across))};
}

MOE_INLINE uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// A lane takes two neighbouring depths where the instruction has two that are four apart. That only
// reorders the sum, and spares bank conflicts.
template <MatmulResult kResult, int kChunks>
MOE_INLINE void multiply_tf32(WarpSums& sums, const WarpOperands& operands) {
#pragma unroll 1
  for (int run = 0; run < kDepth<float>; run += 8) {
    Index depth{run, lane_id() % 4 * 2u};
    uint32_t left[kWarpStrips][4];
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      float2 values = two_depths<kIsLeftKMajor<kResult>>(
          operands.left, {operands.first_row + 8 * i, lane_id() / 4u}, depth);
      left[i / 2][i % 2] = to_tf32(values.x), left[i / 2][i % 2 + 2] = to_tf32(values.y);
    }
#pragma unroll
    for (int column = 0; column < kChunks * kChunkColumns; column += 8) {
      float2 values =
          two_depths<kIsRightKMajor<kResult>>(operands.right + column / kChunkColumns * kChunkBytes,
                                              {column % kChunkColumns, lane_id() / 4u}, depth);
      uint32_t right[] = {to_tf32(values.x), to_tf32(values.y)};
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip)
        mma_sync<float>(sums[strip] + column / 2, left[strip], right);
    }
  }
}

// In full precision, each lane computes its own sums.
template <MatmulResult kResult, int kChunks>
MOE_INLINE void multiply_float32(WarpSums& sums, const WarpOperands& operands) {
#pragma unroll 1
  for (unsigned place = 0; place < kDepth<float>; place += 2) {
    Index depth{int(place / 8 * 8), place % 8};
    float2 left[2 * kWarpStrips];
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      left[i] = two_depths<kIsLeftKMajor<kResult>>(
          operands.left, {operands.first_row + 8 * i, lane_id() / 4u}, depth);
    }
#pragma unroll
    for (int own = 0; own < kChunks * kStripPairs; ++own) {
      Index column{own % kStripPairs / 2 * 8, lane_id() % 4 * 2u + own % 2};
      float2 right = two_depths<kIsRightKMajor<kResult>>(
          operands.right + own / kStripPairs * kChunkBytes, column, depth);
#pragma unroll
      for (int i = 0; i < 2 * kWarpStrips; ++i) {
        float& sum = sums[i / 2][own / 2 * 4 + i % 2 * 2 + own % 2];
        sum = fmaf(left[i].y, right.y, fmaf(left[i].x, right.x, sum));
      }
    }
  }
}

template <class Element, MatmulResult kResult, int kChunks>
MOE_INLINE void multiply_step(WarpSums& sums, const WarpOperands& operands, bool allows_tf32) {
  if constexpr (!std::is_same_v<Element, float>) {
    multiply_16_bit<Element, kResult, kChunks>(sums, operands);
  } else if (allows_tf32) {
    multiply_tf32<kResult, kChunks>(sums, operands);
  } else {
    multiply_float32<kResult, kChunks>(sums, operands);
  }
}

}  // namespace moe::mma
