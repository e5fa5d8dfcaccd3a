// Parts of rows as low-latency messages, which leave a lane of each line to the flag.
#pragma once

#include "comm/cells.cuh"
#include "rows/floats.cuh"

namespace moe {

inline __device__ __noinline__ uint4 load_unaligned(const char* from, int bytes) {
  uint32_t quads[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) quads[i / 4] |= (i < bytes ? uint8_t(from[i]) : 0u) << i % 4 * 8;
  return {quads[0], quads[1], quads[2], quads[3]};
}

inline __device__ __noinline__ void store_unaligned(char* to, uint4 word, int bytes) {
  uint32_t quads[] = {word.x, word.y, word.z, word.w};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < bytes) to[i] = quads[i / 4] >> i % 4 * 8;
  }
}

// Like Chunk in rows/copy.cuh. `is_wide` says whether rows are a multiple of 16 bytes.
template <int kWords>
struct MessageChunk : Message<kWords> {
  using Message<kWords>::kBytes;
  using Message<kWords>::words;
  using Message<kWords>::offset;

  __device__ static int bytes_of(int64_t bytes_left) { return min(bytes_left, int64_t{kBytes}); }

  MOE_INLINE void load(const char* from, int64_t bytes_left, Caching caching = Caching::kOrdinary,
                       bool is_wide = true) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      int bytes = bytes_in_word(i, bytes_left);
      words[i] = bytes <= 0 ? uint4{}
                 : is_wide  ? load_word(reinterpret_cast<const uint4*>(from + offset(i)), caching)
                            : load_unaligned(from + offset(i), bytes);
    }
  }

  MOE_INLINE void store(char* to, int64_t bytes_left, bool is_wide = true) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      int bytes = bytes_in_word(i, bytes_left);
      if (bytes <= 0) continue;
      is_wide ? store_global(reinterpret_cast<uint4*>(to + offset(i)), words[i])
              : store_unaligned(to + offset(i), words[i], bytes);
    }
  }

 private:
  __device__ static int bytes_in_word(int word, int64_t bytes_left) {
    return Message<kWords>::is_flag_lane() ? 0 : bytes_of(bytes_left) - offset(word);
  }
};

// Wide floats whose chunks are such messages.
template <class F, int kMessageWords>
struct MessageFloats : F {
  static constexpr int kWords = kMessageWords;
  using RowChunk = MessageChunk<kWords>;
};

}  // namespace moe
