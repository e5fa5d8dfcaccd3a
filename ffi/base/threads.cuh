// Lanes, warps and ranges. A set of lanes is a bit mask, as in CUDA's warp intrinsics.
#pragma once

#include "base/common.h"

namespace moe {

constexpr unsigned kAllLanes = 0xffffffff;

// Exact for dividends below 2^20, in fewer instructions than an integer division.
MOE_INLINE int small_quotient(int dividend, int divisor) {
  float quotient;  // Without ftz, this would also scale for subnormal divisors.
  asm("div.approx.ftz.f32 %0, %1, %2;"
      : "=f"(quotient)
      : "f"(dividend + 0.5f), "f"(float(divisor)));
  return quotient;
}

inline __device__ __noinline__ int large_quotient(unsigned dividend, unsigned divisor) {
  return dividend / divisor;
}

MOE_INLINE int quotient(int dividend, int divisor) {
  return dividend < 1 << 20 ? small_quotient(dividend, divisor) : large_quotient(dividend, divisor);
}

MOE_INLINE int ceil_quotient(int dividend, int divisor) {
  return quotient(dividend + divisor - 1, divisor);
}

MOE_INLINE int lane_id() { return threadIdx.x % 32; }
MOE_INLINE int warp_id() { return threadIdx.x / 32; }
// Each phase of a call is cut into this many work items: as many as the kernel has blocks.
MOE_INLINE int work_items() { return gridDim.x; }
MOE_INLINE int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }
MOE_INLINE int lanes_before(unsigned lanes) { return __popc(lanes & ((1u << lane_id()) - 1)); }

MOE_INLINE bool among(unsigned lanes) { return lanes >> lane_id() & 1; }

// The whole warp calls `use(lane)` for each of `lanes`, in order.
template <class Use>
MOE_INLINE void for_each_lane(unsigned lanes, Use use) {
#pragma unroll 1
  for (; lanes != 0; lanes &= lanes - 1) use(first_lane(lanes));
}

template <class T>
MOE_INLINE T* shuffle_pointer(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
}

// A pointer to shared memory, as PTX's instructions take it.
MOE_INLINE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// A plain store that the compiler knows to go to global memory.
template <class Word>
MOE_INLINE void store_global(Word* to, Word word) {
  __builtin_assume(__isGlobal(to));
  *to = word;
}

struct Range {
  int begin;
  int end;

  __device__ int size() const { return end - begin; }

  // One of `parts` consecutive ranges whose sizes differ by at most one.
  __device__ Range part(int index, int parts) const {
    int each = quotient(size(), parts), remainder = size() - each * parts;
    int first = begin + index * each + min(index, remainder);
    return {first, first + each + (index < remainder)};
  }
};

}  // namespace moe
