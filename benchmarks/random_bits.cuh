// Random bits that depend only on a place, so that any thread can have them again.
#pragma once

#include <cstdint>

namespace moe::bench {

// SplitMix64's finaliser.
inline __device__ uint32_t random_bits(int64_t token, uint32_t index) {
  uint64_t bits = (uint64_t(token) << 32 | index) + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits >> 32;
}

}  // namespace moe::bench
