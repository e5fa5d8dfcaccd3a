// Floats whose dtype a kernel learns at run time.
#pragma once

#include <cuda_fp16.h>

#include "mma/calls.h"

namespace moe::mma {

// Value i is the array's at `first + i * stride`, or 0 from `count` on. Nothing waits for the loads
// until a value is used, so those of several arrays overlap.
template <int kCount>
class LoadedFloats {
 public:
  __device__ LoadedFloats(const FloatArray& array, int64_t first, int stride, int count)
      : type_(array.type) {
    auto load = [&](auto* from) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits_[i] = i < count ? from[first + i * stride] : 0u;
    };
    type_ == FloatType::kFloat32 ? load(reinterpret_cast<const uint32_t*>(array.data))
                                 : load(reinterpret_cast<const uint16_t*>(array.data));
  }

  __device__ float operator[](int i) const {
    return type_ == FloatType::kFloat16
               ? __half2float(__ushort_as_half(bits_[i]))
               : __uint_as_float(bits_[i] << (type_ == FloatType::kBfloat16 ? 16 : 0));
  }

 private:
  FloatType type_;
  uint32_t bits_[kCount];
};

}  // namespace moe::mma
