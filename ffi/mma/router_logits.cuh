// The router's logits for a small batch, in float32 and in a fixed order that does not depend on
// the other tokens. Reading the matrix takes the time, so it is cut into tiles for many blocks, and
// each gives partial sums. A block takes a run of kRouterTokens tokens at a time.
#pragma once

#include "base/threads.cuh"
#include "mma/loaded_floats.cuh"

namespace moe::mma {

static_assert(kRouterRows == kThreads, "a thread loads one value of each token");

MOE_HOST_DEVICE int token_runs(const ChooseExperts& choose) {
  return ceil_div(choose.tokens, kRouterTokens);
}

MOE_INLINE Range tokens_of_run(const ChooseExperts& choose, int run) {
  return {run * kRouterTokens, min((run + 1) * kRouterTokens, choose.tokens)};
}

// A tile has kRouterRows rows of the matrix, and a column for each lane.
MOE_HOST_DEVICE int router_tiles(const ChooseExperts& choose) {
  return ceil_div(choose.hidden, kRouterRows) * ceil_div(choose.columns, 32);
}

// 0 if the array is null.
MOE_INLINE LoadedFloats<1> load_bias(const FloatArray& bias, int column) {
  return {bias, column, 0, bias.data != nullptr};
}

struct TileMemory {
  float x[kRouterTokens][kRouterRows];
  float sums[kRouterTokens][kWarps][32];
};

// The whole block calls it. Each warp takes 32 of the tile's rows.
MOE_INLINE void multiply_router_tile(const ChooseExperts& choose, int run, int tile,
                                     TileMemory& memory) {
  Range tokens = tokens_of_run(choose, run);
  int tiles_across = ceil_div(choose.columns, 32), part = small_quotient(tile, tiles_across);
  int column = (tile - part * tiles_across) * 32 + lane_id();
  int first_row = part * kRouterRows + warp_id() * 32, own_row = first_row + lane_id();
  LoadedFloats<32> of_matrix(choose.matrix, int64_t{first_row} * choose.columns + column,
                             choose.columns,
                             column < choose.columns ? choose.hidden - first_row : 0);
  LoadedFloats<kRouterTokens> x(choose.x, int64_t{tokens.begin} * choose.hidden + own_row,
                                choose.hidden, own_row < choose.hidden ? tokens.size() : 0);
#pragma unroll
  for (int token = 0; token < kRouterTokens; ++token) memory.x[token][threadIdx.x] = x[token];
  float matrix[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) matrix[i] = of_matrix[i];
  __syncthreads();  // The sums of the block's last tile have been read too.
#pragma unroll 1
  for (int token = 0; token < tokens.size(); ++token) {
    float4 sums{};
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      auto own = reinterpret_cast<const float4&>(memory.x[token][warp_id() * 32 + i]);
      sums = {fmaf(own.x, matrix[i], sums.x), fmaf(own.y, matrix[i + 1], sums.y),
              fmaf(own.z, matrix[i + 2], sums.z), fmaf(own.w, matrix[i + 3], sums.w)};
    }
    memory.sums[token][warp_id()][lane_id()] = (sums.x + sums.y) + (sums.z + sums.w);
  }
  __syncthreads();
  if (warp_id() >= tokens.size() || column >= choose.columns) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += memory.sums[warp_id()][warp][lane_id()];
  choose
      .partial_logits[(part * choose.tokens + tokens.begin + warp_id()) * choose.columns + column] =
      sum;
}

// One logit, by its flat index, once all of its tiles are done.
MOE_INLINE float finish_logit(const ChooseExperts& choose, int index, int column) {
  constexpr int kInFlight = 8;
  int parts = ceil_div(choose.hidden, kRouterRows), stride = choose.tokens * choose.columns;
  auto bias = load_bias(choose.logit_bias, column);
  float logit = 0;
#pragma unroll 1
  for (int first = 0; first < parts; first += kInFlight) {
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      terms[i] = first + i < parts ? choose.partial_logits[(first + i) * stride + index] : 0;
#pragma unroll
    for (float term : terms) logit += term;
  }
  logit += bias[0];
  return choose.logit_cap != 0 ? choose.logit_cap * tanhf(logit / choose.logit_cap) : logit;
}

}  // namespace moe::mma
