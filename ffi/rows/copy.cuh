// Copying and filling rows of any width.
#pragma once

#include <type_traits>

#include "rows/cache.cuh"

namespace moe {

// How a load of 16 bytes treats the caches. The gains are an H200's. Outside the pipeline of steps,
// streaming stores, evict-first loads, prefetching and bulk stores gain 1% at most.
enum class Caching {
  // Its line is the first to go, which spares the placement and unread rows.
  kReadOnce,
  // For a dispatch's tokens. At 128 tokens it gains 8% for Mixtral, and loses 1% for DeepSeek-V3.
  kL2Only,
  // With short spans it gains up to 4% on kReadOnce where memory is the limit. It loses up to 8%
  // where a call is short of SMs, or its rows partly fit the L2 cache.
  kOrdinary,
};

template <class Word>
MOE_INLINE Word load_word(const Word* from, Caching) {
  return *from;
}

MOE_INLINE uint4 load_word(const uint4* from, Caching caching) {
  uint4 word;
#define MOE_LOAD(qualifier)                                             \
  asm volatile("ld.global" qualifier ".v4.u32 {%0, %1, %2, %3}, [%4];"  \
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) \
               : "l"(from))
  if (caching == Caching::kReadOnce) MOE_LOAD(".L1::no_allocate");
  if (caching == Caching::kL2Only) MOE_LOAD(".cg");
  if (caching == Caching::kOrdinary) MOE_LOAD("");
#undef MOE_LOAD
  return word;
}

// The part of a row that a warp holds in its registers at once. All of its loads are in flight
// together. `bytes_left` counts from the start of the chunk to the end of the row.
template <class Word, int kWords>
struct Chunk {
  static constexpr int kBytes = 32 * kWords * sizeof(Word);
  Word words[kWords];

  // `bytes_left` has 32 bits where the caller knows that those are enough, as that is quicker.
  template <class Int>
  __device__ static int bytes_of(Int bytes_left) {
    return min(bytes_left, Int{kBytes});
  }

  template <class Int>
  __device__ static bool holds(int index, Int bytes_left) {
    return int((index * 32 + lane_id()) * sizeof(Word)) < bytes_of(bytes_left);
  }

  // `caching` is a Caching or EvictFirst.
  template <class Hint = Caching>
  MOE_INLINE void load(const char* from, int64_t bytes_left, Hint caching = Caching::kReadOnce) {
    const Word* first = reinterpret_cast<const Word*>(from) + lane_id();
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = holds(i, bytes_left) ? load_word(first + i * 32, caching) : Word{};
    }
  }

  // EvictFirst may follow, here and in store_each().
  template <class Int, class... Policy>
  MOE_INLINE void store(char* to, Int bytes_left, Policy... policy) const {
    Word* first = reinterpret_cast<Word*>(to) + lane_id();
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (holds(i, bytes_left)) store_global(first + i * 32, words[i], policy...);
    }
  }

  // Stores it at the address that each of `lanes` holds in `to`.
  template <class Int, class... Policy>
  MOE_INLINE void store_each(char* to, unsigned lanes, Int bytes_left, Policy... policy) const {
    for_each_lane(lanes,
                  [&](int lane) { store(shuffle_pointer(to, lane), bytes_left, policy...); });
  }

  // Shared memory always has room for a whole chunk. Words past the row's end may hold anything.
  MOE_INLINE void load_shared(const char* from) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = reinterpret_cast<const Word*>(from)[i * 32 + lane_id()];
  }

  MOE_INLINE void load_shared(const char* from, int64_t bytes_left) {
    load_shared(from);
    clear_past(bytes_left);
  }

  template <class Int>
  MOE_INLINE void clear_past(Int bytes_left) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = holds(i, bytes_left) ? words[i] : Word{};
  }

  MOE_INLINE void store_shared(char* to) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(to)[i * 32 + lane_id()] = words[i];
  }
};

// Calls `use(chunk)` with the widest kind of Chunk that suits rows of `row_bytes`. Buffers start at
// multiples of 16 bytes, so the width alone decides the alignment.
template <bool kKnownWide = false, class Use>
MOE_INLINE void with_widest_chunk(int64_t row_bytes, Use use) {
  if (kKnownWide || row_bytes % 16 == 0) return use(Chunk<uint4, 8>{});
  if (row_bytes % 4 == 0) return use(Chunk<uint32_t, 8>{});
  if (row_bytes % 2 == 0) return use(Chunk<uint16_t, 8>{});
  use(Chunk<uint8_t, 8>{});
}

// The warp copies part of a row, from or to any memory, to the address in each of `lanes`.
inline __device__ __noinline__ void copy_to_each(const char* from, char* to, unsigned lanes,
                                                 int bytes, int64_t row_bytes) {
  __syncwarp();
  with_widest_chunk(row_bytes, [&](auto chunk) {
    using Word = std::remove_reference_t<decltype(chunk.words[0])>;
    for_each_lane(lanes, [&](int lane) {
      Word* __restrict__ target = reinterpret_cast<Word*>(shuffle_pointer(to, lane));
      const Word* __restrict__ source = reinterpret_cast<const Word*>(from);
#pragma unroll 4
      for (int i = lane_id(); i < bytes / int(sizeof(Word)); i += 32) target[i] = source[i];
    });
  });
  __syncwarp();
}

// The whole block does one of `parts` equal parts of filling `bytes` bytes. They get what they
// would have if `pattern` were stored at every multiple of 8 bytes.
__device__ inline void fill_bytes(void* to, int64_t bytes, uint64_t pattern, int part = 0,
                                  int parts = 1) {
  char* start = static_cast<char*>(to);
  int head = min(bytes, int64_t(-reinterpret_cast<uint64_t>(start) % 16));
  int64_t words = (bytes - head) / 16;
  int worker = part * kThreads + threadIdx.x;
  uint32_t low = pattern, high = pattern >> 32;
#pragma unroll 2
  for (int64_t i = worker; i < words; i += parts * kThreads) {
    store_global(reinterpret_cast<uint4*>(start + head) + i, uint4{low, high, low, high});
  }
  auto fill_byte = [&](char* byte) { *byte = pattern >> reinterpret_cast<uint64_t>(byte) % 8 * 8; };
  if (worker < head) fill_byte(start + worker);
  if (head + words * 16 + worker < bytes) fill_byte(start + head + words * 16 + worker);
}

}  // namespace moe
