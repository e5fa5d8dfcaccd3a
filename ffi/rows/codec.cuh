// Quantises a chunk of a row for the wire and dequantises it, in place, in a warp's buffer in
// shared memory. jax_moe_comm/_transports/xla/codec.py has the same arithmetic.
//
// One copy of these functions serves every kernel, so they take the dtype at run time. They work on
// one segment at a time, a lane to each run of eight values, to take few of the caller's registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "rows/copy.cuh"
#include "rows/formats.h"

namespace moe {
namespace codec {

constexpr float kLargestFp8 = 448;
constexpr float kLargestFp4 = 6;

template <class Element>
struct alignas(16) Octet {
  Element at[8];
};

using Values = Octet<float>;

template <class Use>
MOE_INLINE void with_element(FloatType type, Use use) {
  switch (type) {
    case FloatType::kBfloat16:
      return use(__nv_bfloat16{});
    case FloatType::kFloat16:
      return use(__half{});
    case FloatType::kFloat32:
      return use(float{});
    case FloatType::kFloat64:
      return use(double{});
  }
}

// This lane's values of a segment.
template <class Element>
MOE_INLINE Values load(const char* chunk, int segment) {
  auto octet = reinterpret_cast<const Octet<Element>*>(chunk)[segment * 32 + lane_id()];
  Values values;
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = octet.at[i];
  return values;
}

// Those past the chunk's `count` are zero.
MOE_INLINE Values load(FloatType type, const char* chunk, int segment, int count) {
  int index = segment * 32 + lane_id();
  Values values;
  with_element(type, [&](auto zero) { values = load<decltype(zero)>(chunk, segment); });
  if ((segment + 1) * kSegmentValues > count) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = index * 8 + i < count ? values.at[i] : 0;
  }
  return values;
}

template <class Element>
MOE_INLINE void store(char* chunk, int segment, const Values& values) {
  Octet<Element> octet;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      __nv_bfloat162 pair = __floats2bfloat162_rn(values.at[i], values.at[i + 1]);
      octet.at[i] = pair.x, octet.at[i + 1] = pair.y;
    } else {
      octet.at[i] = values.at[i], octet.at[i + 1] = values.at[i + 1];
    }
  }
  reinterpret_cast<Octet<Element>*>(chunk)[segment * 32 + lane_id()] = octet;
}

MOE_INLINE void store(FloatType type, char* chunk, int segment, const Values& values) {
  with_element(type, [&](auto zero) { store<decltype(zero)>(chunk, segment, values); });
}

MOE_INLINE float finite_size(float value) { return isfinite(value) ? fabsf(value) : 0; }

// Magnitudes are ordered like their bits.
MOE_INLINE float warp_max(float size) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(size)));
}

// The largest finite magnitude in each run of `kValues`.
template <int kValues>
MOE_INLINE float finite_max(const Values& values) {
  float largest = 0;
#pragma unroll
  for (float value : values.at) largest = fmaxf(largest, finite_size(value));
#pragma unroll
  for (int distance = 1; distance < kValues / 8; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  return largest;
}

// Divides many values by one scale, correctly rounded, in three instructions each. A scale that is
// zero or subnormal gives zero. A zero has the sign of the value, and a value that is not finite
// gives NaN.
class Divisor {
 public:
  __device__ explicit Divisor(float scale) {
    scale_ = scale;
    inverse_ = scale >= FLT_MIN ? __frcp_rn(scale) : 0;
  }

  __device__ float operator()(float value) const {
    float guess = __fmul_rn(value, inverse_);
    return fmaf(-fmaf(guess, scale_, -value), inverse_, guess);
  }

  // The divisor of one lane in each run of `width`, as for __shfl_sync.
  __device__ Divisor shuffled(int lane, int width) const {
    Divisor theirs = *this;
    theirs.scale_ = __shfl_sync(kAllLanes, scale_, lane, width);
    theirs.inverse_ = __shfl_sync(kAllLanes, inverse_, lane, width);
    return theirs;
  }

 private:
  float scale_;
  float inverse_;
};

MOE_INLINE uint32_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

MOE_INLINE float2 from_e4m3(uint32_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes & 0xffff, __NV_E4M3));
}

constexpr uint32_t kE2m1Bias = 0x4b000000;  // The bits of 2^23.

// The code of a value's magnitude, plus kE2m1Bias. The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and
// 6. Adding 2^23 rounds to an integer, ties to even, and leaves it in the low bits. NaN becomes 6.
MOE_INLINE uint32_t biased_e2m1(float value) {
  constexpr float kRounder = 1 << 23;
  float size = fminf(fabsf(value), kLargestFp4);
  return __vimin3_u32(__float_as_uint(fmaf(size, 2, kRounder)),
                      __float_as_uint(size + (kRounder + 2)),
                      __float_as_uint(fmaf(size, 0.5f, kRounder + 4)));
}

// A magnitude's three bits, moved to a float32's lowest exponents, have its value times 2^-126.
MOE_INLINE float from_e2m1(uint32_t code) {
  return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
}

constexpr int kLanesPerFp8Block = kFp8Block / 8;

// A lane's codes, and the scale of their block.
struct Fp8Values {
  uint2 codes;
  float scale;
};

MOE_INLINE Fp8Values to_fp8(const Values& values) {
  float scale = __fdiv_rn(finite_max<kFp8Block>(values), kLargestFp8);
  Divisor divide(scale);
  auto quad = [&](const float* first) {
    return to_e4m3(divide(first[0]), divide(first[1])) | to_e4m3(divide(first[2]), divide(first[3]))
                                                             << 16;
  };
  return {{quad(values.at), quad(values.at + 4)}, scale};
}

MOE_INLINE Values from_fp8(const Fp8Values& own) {
  Values values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 pair = from_e4m3((i < 2 ? own.codes.x : own.codes.y) >> i % 2 * 16);
    values.at[2 * i] = pair.x * own.scale;
    values.at[2 * i + 1] = pair.y * own.scale;
  }
  return values;
}

MOE_INLINE void quantise_fp8(const Values& values, char* packed) {
  Fp8Values own = to_fp8(values);
  if (lane_id() % kLanesPerFp8Block == 0)
    reinterpret_cast<float*>(packed)[lane_id() / kLanesPerFp8Block] = own.scale;
  reinterpret_cast<uint2*>(packed + kFp8ScaleBytes)[lane_id()] = own.codes;
}

MOE_INLINE Values dequantise_fp8(const char* packed) {
  int lane = lane_id();
  float scale = reinterpret_cast<const float*>(packed)[lane / kLanesPerFp8Block];
  return from_fp8({reinterpret_cast<const uint2*>(packed + kFp8ScaleBytes)[lane], scale});
}

MOE_INLINE void quantise_nvfp4(const Values& values, float row_scale, char* packed) {
  constexpr uint32_t kNanE4m3 = 0x7f;
  uint32_t scale =
      to_e4m3(Divisor(row_scale)(__fdiv_rn(finite_max<kNvfp4Block>(values), kLargestFp4)), 0);
  Divisor divide(__fmul_rn(from_e4m3(scale).x, row_scale));
  uint32_t codes = 0;
  bool finite = true;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint32_t sign = __float_as_uint(values.at[i]) >> 31 << 3;
    codes |= ((biased_e2m1(divide(values.at[i])) & 7) | sign) << 4 * i;
    finite &= isfinite(values.at[i]);
  }
  // e2m1 has no NaN, so the block's scale has to say it.
  if (!(__shfl_xor_sync(kAllLanes, finite, 1) && finite)) scale = kNanE4m3;
  if (lane_id() % 2 == 0) packed[lane_id() / 2] = scale;
  reinterpret_cast<uint32_t*>(packed + kNvfp4ScaleBytes)[lane_id()] = codes;
}

MOE_INLINE Values dequantise_nvfp4(const char* packed, float row_scale) {
  int lane = lane_id();
  float step = from_e4m3(uint8_t(packed[lane / 2])).x * row_scale;
  uint32_t codes = reinterpret_cast<const uint32_t*>(packed + kNvfp4ScaleBytes)[lane];
  Values values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float value = from_e2m1(codes >> 4 * i);
    values.at[i] = value == 0 ? value : value * step;  // Zero stays zero beside a NaN.
  }
  return values;
}

MOE_INLINE float row_scale(float row_max) { return __fdiv_rn(row_max, kLargestFp8 * kLargestFp4); }

}  // namespace codec

// The whole warp calls the rest. `bytes` is the size of the chunk when it is not quantised, and
// `chunk` has room for kCodecBufferBytes.

// The largest finite magnitude in the chunk. nvfp4 needs that of the whole row before it can start.
inline __device__ __noinline__ float finite_max(Codec format, const char* chunk, int bytes) {
  __builtin_assume(__isShared(chunk));
  __syncwarp();
  int count = format.values_in(bytes);
  float largest = 0;
#pragma unroll 1
  for (int segment = 0; segment * kSegmentValues < count; ++segment)
    largest = fmaxf(largest, codec::finite_max<8>(codec::load(format.type, chunk, segment, count)));
  __syncwarp();
  return codec::warp_max(largest);
}

// The result is shorter, so going forwards overwrites only what has been read.
inline __device__ __noinline__ void quantise(Codec format, char* chunk, int bytes, float row_max) {
  __builtin_assume(__isShared(chunk));
  __syncwarp();
  int count = format.values_in(bytes);
  float row_scale = codec::row_scale(row_max);
#pragma unroll 1
  for (int segment = 0; segment * kSegmentValues < count; ++segment) {
    codec::Values values = codec::load(format.type, chunk, segment, count);
    __syncwarp();
    char* packed = chunk + format.segment_offset(segment);
    format.wire == Wire::kFp8 ? codec::quantise_fp8(values, packed)
                              : codec::quantise_nvfp4(values, row_scale, packed);
  }
  if (format.wire == Wire::kNvfp4 && lane_id() == 0) *reinterpret_cast<float*>(chunk) = row_scale;
  __syncwarp();
}

// The result is longer, so going backwards overwrites only what has been read.
inline __device__ __noinline__ void dequantise(Codec format, char* chunk, int bytes) {
  __builtin_assume(__isShared(chunk));
  __syncwarp();
  float row_scale = *reinterpret_cast<const float*>(chunk);
#pragma unroll 1
  for (int segment = unsigned(format.values_in(bytes) - 1) / kSegmentValues; segment >= 0;
       --segment) {
    const char* packed = chunk + format.segment_offset(segment);
    codec::Values values = format.wire == Wire::kFp8 ? codec::dequantise_fp8(packed)
                                                     : codec::dequantise_nvfp4(packed, row_scale);
    __syncwarp();
    codec::store(format.type, chunk, segment, values);
  }
  __syncwarp();
}

// The largest finite magnitude in a row in global memory, which passes through `chunk`.
MOE_INLINE float row_max(Codec format, const char* row, int64_t row_bytes, char* chunk) {
  float largest = 0;
#pragma unroll 1
  for (int64_t offset = 0; offset < row_bytes; offset += kCodecBufferBytes) {
    int bytes = min(row_bytes - offset, int64_t{kCodecBufferBytes});
    copy_to_each(row + offset, chunk, 1, bytes, row_bytes);
    largest = fmaxf(largest, finite_max(format, chunk, bytes));
  }
  return largest;
}

}  // namespace moe
