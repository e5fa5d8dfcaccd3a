// Each warp adds up a span of one token's rows.
#include "comm/atomics.cuh"
#include "mma/launch.cuh"
#include "mma/problem.h"
#include "rows/floats.cuh"

namespace moe::mma {
namespace {

constexpr int kSumWarps = 4;
constexpr int kWordsInFlight = 8;

// Short spans make more warps with less to do, which is quicker where the GPU is not full.
template <class Element, int kLaneWords>
__global__ void __launch_bounds__(32 * kSumWarps)
    sum_by_token(const __grid_constant__ SumByToken sum, int row_words) {
  using F = Floats<Element, true>;
  constexpr int kSpanWords = 32 * kLaneWords, kRowsInFlight = kWordsInFlight / kLaneWords;
  int64_t token = int64_t(blockIdx.x) * kSumWarps + warp_id();
  if (token >= sum.tokens) return;
  int64_t choice = token * sum.top_k + lane_id();
  bool is_choice = lane_id() < sum.top_k;
  unsigned row = is_choice ? sum.choice_rows[choice] : -1;
  float weight = is_choice && sum.weights ? sum.weights[choice] : 1;
  unsigned with_rows = __ballot_sync(kAllLanes, row < unsigned(sum.rows));
  wait_for_earlier_kernels();

  for (int first = blockIdx.y * kSpanWords + lane_id(); first - lane_id() < row_words;
       first += gridDim.y * kSpanWords) {
    typename F::Values sums[kLaneWords] = {};
    for (unsigned left = with_rows; left != 0;) {
      uint4 words[kRowsInFlight][kLaneWords] = {};
      float weights[kRowsInFlight];
#pragma unroll
      for (int term = 0; term < kRowsInFlight; ++term, left &= left - 1) {
        int lane = max(first_lane(left), 0);
        int64_t start = int64_t(__shfl_sync(kAllLanes, row, lane)) * row_words + first;
        float own_weight = __shfl_sync(kAllLanes, weight, lane);
        weights[term] = left ? own_weight : 0;
#pragma unroll
        for (int i = 0; i < kLaneWords; ++i) {
          if (left && first + 32 * i < row_words)
            words[term][i] = __ldcs(reinterpret_cast<const uint4*>(sum.terms) + start + 32 * i);
        }
      }
#pragma unroll
      for (int term = 0; term < kRowsInFlight; ++term) {
#pragma unroll
        for (int i = 0; i < kLaneWords; ++i) {
          auto values = F::scaled(words[term][i], weights[term]);
#pragma unroll
          for (int j = 0; j < F::kCount; ++j) sums[i][j] = add(sums[i][j], values[j]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      if (first + 32 * i < row_words)
        reinterpret_cast<uint4*>(sum.sums)[token * row_words + first + 32 * i] = F::narrow(sums[i]);
    }
  }
}

}  // namespace

void launch(const SumByToken& sum, cudaStream_t stream, bool starts_early) {
  const PreparedDevice& device = prepare_current_device();
  // So many blocks fill the GPU several times over. Beyond that, a warp takes several spans.
  int enough_blocks = 64 * device.sms;
  with_element(sum.type, [&](auto element) {
    int row_words = sum.width / (16 / sizeof(element)), blocks = ceil_div(sum.tokens, kSumWarps);
    bool is_small = sum.tokens <= kMostSmallTokens;
    int spans = ceil_div(row_words, is_small ? 32 : 64);
    dim3 grid(blocks, ceil_div(spans, ceil_div(spans, ceil_div(enough_blocks, blocks))));
    launch_kernel(is_small ? preloaded<sum_by_token<decltype(element), 1>, KernelKind::kLocal>
                           : preloaded<sum_by_token<decltype(element), 2>, KernelKind::kLocal>,
                  grid, 32 * kSumWarps, 0, stream, starts_early && device.is_sm90_or_later, sum,
                  row_words);
  });
}

}  // namespace moe::mma
