// Tests delay warps at chosen points, to bring about orders of events that are otherwise rare.
// The benchmark delays signals, to imitate a link. Only builds that ask for them have these hooks.
#pragma once

#include "comm/atomics.cuh"

namespace moe {

// One warp in eight also gets a random delay, so that those that do fall behind the rest. A
// kernel with wgmma can call no function, so it uses this one.
MOE_INLINE void sleep_in_line(const InjectedDelays& delays) {
  uint32_t draw = (uint32_t(clock()) + threadIdx.x / 32) * 0x9e3779b1;
  uint64_t duration_ns = delays.fixed_ns + (draw >> 29 ? 0 : __umulhi(draw << 3, delays.random_ns));
  for (Stopwatch watch; watch.elapsed_ns() < duration_ns;) __nanosleep(100);
}

inline __device__ __noinline__ void sleep_for(const InjectedDelays& delays) {
  sleep_in_line(delays);
}

MOE_INLINE bool injects_delay(const InjectedDelays& delays, DelayPoint point) {
#ifdef MOE_NO_FAULT_INJECTION
  return false;
#else
  return delays.points >> int(point) & 1;
#endif
}

MOE_INLINE void inject_delay(const RankView& self, DelayPoint point) {
  if (injects_delay(self.delays, point)) sleep_for(self.delays);
}

}  // namespace moe
