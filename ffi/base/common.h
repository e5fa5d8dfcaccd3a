// What every layer uses, on the host and on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#define MOE_INLINE __device__ __forceinline__
#define MOE_HOST_DEVICE __host__ __device__ __forceinline__

namespace moe {

// The size of an exchange's blocks. 512 threads may have 128 registers each, which keeps many loads
// going.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

template <class Int>
MOE_HOST_DEVICE Int ceil_div(Int dividend, Int divisor) {
  return dividend / divisor + (dividend % divisor != 0);
}

template <class Int>
MOE_HOST_DEVICE Int round_up(Int value, int multiple) {
  return ceil_div<Int>(value, multiple) * multiple;
}

inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

}  // namespace moe
