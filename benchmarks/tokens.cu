#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "base/constants.h"
#include "random_bits.cuh"
#include "tokens.h"

namespace moe::bench {
namespace {

using bf16 = __nv_bfloat16;

constexpr int kLargestInteger = 14;
constexpr float kLargestFp8 = 448;
constexpr int kBlockThreads = 256;

// Rows are compared as unsigned numbers, so -1 stands for none.
__device__ unsigned first_wrong;

// A power of two for each fp8 block, so that a scale in the wrong place shows.
__device__ float block_factor(int64_t token, int column) {
  return 1 << random_bits(token, ~(column / kFp8Block)) % 4;
}

// Every block of either wire starts with the largest value of the set, which fixes its scale.
__device__ bf16 value_at(const Tokens& tokens, int index, int column) {
  int64_t token = tokens.first + index;
  uint32_t bits = random_bits(token, column);
  if (tokens.values == ValueSet::kAnyBits) return __ushort_as_bfloat16(bits);
  int largest = tokens.values == ValueSet::kE2m1 ? 7 : kLargestInteger;
  int code = column % kNvfp4Block == 0 ? largest : int(bits % (2 * largest + 1)) - largest;
  float size = abs(code);
  // The magnitudes of e2m1 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  if (tokens.values == ValueSet::kE2m1) size = fmaxf(size / 2, fmaxf(size - 2, 2 * size - 8));
  return (code < 0 ? -size : size) * block_factor(token, column);
}

// Each kernel has a block for each row.

__global__ void fill_kernel(Tokens tokens, bf16* rows) {
  rows += size_t{blockIdx.x} * tokens.hidden;
  for (int column = threadIdx.x; column < tokens.hidden; column += blockDim.x)
    rows[column] = value_at(tokens, blockIdx.x, column);
}

__global__ void check_sums(Tokens tokens, const bf16* sums, const float* factors, int ranks,
                           float tolerance) {
  sums += size_t{blockIdx.x} * tokens.hidden;
  factors += size_t{blockIdx.x} * ranks;
  for (int column = threadIdx.x; column < tokens.hidden; column += blockDim.x) {
    float value = value_at(tokens, blockIdx.x, column), sum = 0;
    for (int rank = 0; rank < ranks; ++rank) sum += float(bf16(factors[rank] * value));
    float wanted = bf16(sum);
    if (!(fabsf(float(sums[column]) - wanted) <= tolerance * fabsf(wanted)))
      atomicMin(&first_wrong, blockIdx.x);
  }
}

__global__ void check_rows(Tokens tokens, const char* rows, const float* scales,
                           const int32_t* origins) {
  int origin = origins[blockIdx.x];
  if (origin == kUnspecifiedRow) return;
  for (int column = threadIdx.x; column < tokens.hidden; column += blockDim.x) {
    size_t place = size_t{blockIdx.x} * tokens.hidden + column;
    bool is_zero = origin == kZeroRow, is_right;
    bf16 wanted = is_zero ? bf16(0.f) : value_at(tokens, origin, column);
    if (scales) {
      float scale = scales[place / kFp8Block];
      float largest = is_zero ? 0 : kLargestInteger * block_factor(tokens.first + origin, column);
      is_right =
          scale == largest / kLargestFp8 &&
          float(reinterpret_cast<const __nv_fp8_e4m3*>(rows)[place]) * scale == float(wanted);
    } else {
      is_right = reinterpret_cast<const uint16_t*>(rows)[place] == __bfloat16_as_ushort(wanted);
    }
    if (!is_right) atomicMin(&first_wrong, blockIdx.x);
  }
}

template <class Launch>
int run_check(Launch launch) {
  int row = -1;
  check(cudaMemcpyToSymbol(first_wrong, &row, sizeof(row)), "starting a check");
  launch();
  check(cudaGetLastError(), "launching a check");
  check(cudaMemcpyFromSymbol(&row, first_wrong, sizeof(row)), "checking results");
  return row;
}

}  // namespace

void fill(const Tokens& tokens, int count, char* rows) {
  fill_kernel<<<count, kBlockThreads>>>(tokens, reinterpret_cast<bf16*>(rows));
  check(cudaGetLastError(), "filling tokens");
}

int first_wrong_sum(const Tokens& tokens, int count, const char* sums, const float* factors,
                    int ranks, float tolerance) {
  return run_check([&] {
    check_sums<<<count, kBlockThreads>>>(tokens, reinterpret_cast<const bf16*>(sums), factors,
                                         ranks, tolerance);
  });
}

int first_wrong_row(const Tokens& tokens, int count, const char* rows, const float* scales,
                    const int32_t* origins) {
  return run_check([&] { check_rows<<<count, kBlockThreads>>>(tokens, rows, scales, origins); });
}

}  // namespace moe::bench
