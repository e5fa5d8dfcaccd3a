// The scales of a step in fp8, which travel through shared memory with its codes.
#pragma once

#include "mma/strips.cuh"

namespace moe::mma {

constexpr int kTileRows = kMostRowChunks * kChunkLines;
constexpr int kHalves = kMostColumnChunks / kHalfChunks;
constexpr int kHalfSums = kHalfChunks * kStripSums;

struct StepScales {
  float of_rows[kTileRows];
  float of_halves[kHalves];
};

// What this lane multiplies the sums of a step by: for each half, and each of its two rows.
struct Factors {
  float at[kHalves][2];

  __device__ Factors(const StepScales& scales, int first_row, float common = 1) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      at[i / 2][i % 2] =
          scales.of_rows[first_row + row_of_pair(i % 2)] * (common * scales.of_halves[i / 2]);
    }
  }
};

// Starts a copy to shared memory.
MOE_INLINE void copy_scale(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Copies them with cp.async. Each of kTileRows threads has a row, and the first ones a half too.
class ScaleCopier {
 public:
  ScaleCopier() = default;

  __device__ ScaleCopier(const Problem& problem, const Tile& tile, int thread) : thread_(thread) {
    unsigned row = tile.row + min(thread, tile.rows - 1);
    if (problem.row_tokens) row = min(unsigned(problem.row_tokens[row]), problem.tokens - 1u);
    of_row_ = problem.input_scales + uint64_t{row} * tile.steps;
    Half half(tile, min(thread, tile.chunks / kHalfChunks - 1), problem.projections);
    int64_t blocks_down = (problem.output_width + kFp8Block - 1u) / kFp8Block;
    of_half_ = problem.weight_scales[half.projection] +
               (tile.group * blocks_down + half.column / kFp8Block) * tile.steps;
  }

  __device__ void copy(int step, StepScales& to) const {
    copy_scale(&to.of_rows[thread_], of_row_ + step);
    if (thread_ < kHalves) copy_scale(&to.of_halves[thread_], of_half_ + step);
  }

 private:
  int thread_ = 0;
  const float* of_row_ = nullptr;
  const float* of_half_ = nullptr;
};

}  // namespace moe::mma
