// What a kernel can tell the L2 cache about rows.
#pragma once

#include "base/threads.cuh"

namespace moe {

// Marks an access to a row that this call has no more use for. Such lines leave the cache first,
// which keeps it for those that are read again. The L2 cache limits large calls with duplicates, so
// on an H200 this gains them 10 to 17%.
struct EvictFirst {
  __device__ static uint64_t policy() {
    uint64_t bits;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    return bits;
  }
};

template <class Word>
MOE_INLINE Word load_word(const Word* from, EvictFirst) {
  return *from;
}

MOE_INLINE uint4 load_word(const uint4* from, EvictFirst hint) {
  uint4 word;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(from), "l"(hint.policy()));
  return word;
}

template <class Word>
MOE_INLINE void store_global(Word* to, Word word, EvictFirst) {
  store_global(to, word);
}

MOE_INLINE void store_global(uint4* to, uint4 word, EvictFirst hint) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(word.x),
               "r"(word.y), "r"(word.z), "r"(word.w), "l"(hint.policy()));
}

constexpr int kCacheLineBytes = 128;

// The warp discards the whole cache lines in a range of this GPU's memory, which may then hold
// anything. That spares the cache writing them back. All lanes must have used what they read there.
// A line that is only partly in the range stays, since the rest may be another step's.
//
// It counts as a plain write. The item's barrier flag and the next handshake release it, so it
// cannot undo what a peer writes there in a later call.
MOE_INLINE void discard(const char* from, int64_t bytes) {
  int64_t offset = -reinterpret_cast<uint64_t>(from) % kCacheLineBytes;
#pragma unroll 1
  for (offset += lane_id() * kCacheLineBytes; offset + kCacheLineBytes <= bytes;
       offset += 32 * kCacheLineBytes)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(from + offset) : "memory");
}

}  // namespace moe
