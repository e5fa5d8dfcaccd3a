#include <cuda_bf16.h>

#include "base/common.h"
#include "layer_arrays.h"
#include "random_bits.cuh"

namespace moe::bench {
namespace {

// Calls `use(i)` for each i below `count`.
template <class Use>
__global__ void for_each_index(int64_t count, Use use) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    use(i);
}

template <class Use>
void launch_for_each(int64_t count, cudaStream_t stream, Use use) {
  int blocks = std::min<int64_t>(ceil_div<int64_t>(count, kThreads), 1024);
  for_each_index<<<blocks, kThreads, 0, stream>>>(count, use);
  check(cudaGetLastError(), "launching a kernel");
}

__device__ bool has_found;

template <class Mark>
bool finds_any(int64_t count, Mark mark) {
  bool found = false;
  check(cudaMemcpyToSymbol(has_found, &found, sizeof(found)), "starting a check");
  launch_for_each(count, nullptr, mark);
  check(cudaMemcpyFromSymbol(&found, has_found, sizeof(found)), "checking results");
  return found;
}

}  // namespace

void draw(char* values, int64_t count, float deviation, uint64_t seed) {
  launch_for_each(count, nullptr, [=] __device__(int64_t i) {
    int sum = __dp4a(random_bits(seed << 8 | i >> 32, i), 0x01010101u, 0u);  // Of four bytes.
    reinterpret_cast<__nv_bfloat16*>(values)[i] = (sum - 510) / 147.8f * deviation;
  });
}

bool have_same_bits(const void* first, const void* second, int64_t bytes) {
  return !finds_any(bytes / 4, [=] __device__(int64_t i) {
    if (static_cast<const int*>(first)[i] != static_cast<const int*>(second)[i]) has_found = true;
  });
}

bool are_finite(const char* values, int64_t count) {
  return !finds_any(count, [=] __device__(int64_t i) {
    if (!isfinite(float(reinterpret_cast<const __nv_bfloat16*>(values)[i]))) has_found = true;
  });
}

void find_leading_ranks(const int32_t* slot_ids, int tokens, int top_k, int slots, int32_t* ranks,
                        cudaStream_t stream) {
  launch_for_each(tokens * top_k, stream, [=] __device__(int i) {
    int rank = slot_ids[i] / slots;
    for (int earlier = i - i % top_k; earlier < i; ++earlier) {
      if (slot_ids[earlier] / slots == rank) rank = -1;
    }
    ranks[i] = rank;
  });
}

void find_own_slots(const int32_t* slot_ids, int arrivals, int top_k, const int32_t* used,
                    int first_slot, int32_t* own, cudaStream_t stream) {
  launch_for_each(arrivals * top_k, stream, [=] __device__(int i) {
    own[i] = i / top_k < *used ? slot_ids[i] - first_slot : -1;
  });
}

void gather_sums(const float* from, const int32_t* indices, int count, int parts, int stride,
                 float* values, cudaStream_t stream) {
  launch_for_each(count, stream, [=] __device__(int i) {
    float sum = 0;
    for (int part = 0; indices[i] >= 0 && part < parts; ++part)
      sum += from[part * stride + indices[i]];
    values[i] = sum;
  });
}

}  // namespace moe::bench
