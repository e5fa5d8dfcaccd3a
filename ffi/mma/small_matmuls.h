// Both matmuls of a small batch, as their one kernel for Hopper sees them.
//
// A tile has up to 64 rows of one group, and up to four chunks of columns. The rows of a tile are a
// run, and every run has tiles across both results. All tiles of the first matmul come before those
// of the second, each of which needs all of the first's tiles of its run.
#pragma once

#include <cuda.h>

#include "mma/problem.h"

namespace moe::mma {

constexpr int kMostRuns = kPassCounters - 1;

// Members that have the name of one in GroupedMatmul mean the same.
struct SmallMatmul {
  CUtensorMap weights[kMostProjections];
  const float* weight_scales[kMostProjections];
  const char* biases[kMostProjections];
  const char* inputs;
  const float* input_scales;
  char* results;         // The activation, or else the outputs.
  float* result_scales;  // If not null, the results are codes.
  int input_row_bytes;
  int output_width;
  int projections;

  int steps;
  int chunks;        // A tile's. With two projections, they alternate between them.
  int tile_columns;  // Of each projection.
  int tiles_across;
  int most_in_flight;  // Of the stages whose weights are being loaded.
};

struct SmallMatmuls {
  SmallMatmul up;
  SmallMatmul down;
  FloatType type;
  KernelActivation activation;
  const int32_t* group_sizes;  // As the sorting leaves them, so within the rows.
  int groups;
  const int32_t* row_tokens;
  const float* row_weights;

  int run_rows;     // The most that a run has. It is a multiple of 8.
  int stage_bytes;  // A stage has a line for each row of a run, and then the weights' chunks.
  int stages;
  int32_t* tile_counter;
  int32_t* stored_tiles;  // [kMostRuns]: those of the first matmul. Both counters start at zero.
};

struct SmallTile {
  bool is_down;
  int run;
  int group;
  int row;
  int rows;  // 0 if there is no further tile.
  int column;

  __device__ const SmallMatmul& matmul(const SmallMatmuls& both) const {
    return is_down ? both.down : both.up;
  }
};

}  // namespace moe::mma
