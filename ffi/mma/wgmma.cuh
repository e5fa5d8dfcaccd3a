// Hopper's warpgroup matmul, on chunks in shared memory. libcu++ has no wrapper for it, and CuTe's
// would make CUTLASS a requirement of every build.
#pragma once

#include "mma/strips.cuh"

namespace moe::mma {

constexpr int kWgmmaDepth = 16;

// Describes chunks that lie one after another, from their `index`th run of kWgmmaDepth on.
template <bool kIsKMajor>
MOE_INLINE uint64_t wgmma_operand(uint32_t first_chunk, int index) {
  constexpr uint64_t kBetweenChunks = kChunkBytes / 16, kBetweenEightLines = 8 * kSwizzleBytes / 16;
  constexpr uint64_t kSwizzleOf128Bytes = 1;
  constexpr int kRunBytes = kWgmmaDepth * (kIsKMajor ? 2 : kSwizzleBytes);
  uint32_t low = first_chunk / 16 + (index * kRunBytes / 16 | kBetweenChunks << 16);
  return low | kBetweenEightLines << 32 | kSwizzleOf128Bytes << 62;
}

// The sums are operands 0 and up, and an instruction's name has their number in it.
// clang-format off
#define MOE_SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
    "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define MOE_SUMS_32(i) MOE_SUMS_8(i), MOE_SUMS_8(i + 8), MOE_SUMS_8(i + 16), MOE_SUMS_8(i + 24)
#define MOE_TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" \
    #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define MOE_UP_TO_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MOE_UP_TO_30 MOE_TEN() MOE_TEN(1) MOE_TEN(2)
#define MOE_UP_TO_60 MOE_UP_TO_30 MOE_TEN(3) MOE_TEN(4) MOE_TEN(5)
#define MOE_UP_TO_90 MOE_UP_TO_60 MOE_TEN(6) MOE_TEN(7) MOE_TEN(8)
#define MOE_UP_TO_120 MOE_UP_TO_90 MOE_TEN(9) MOE_TEN(10) MOE_TEN(11)
#define MOE_WGMMA(type, columns, names, operands, transposes, ...)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type               \
               " {" names "}, " operands ", 1, 1, 1, " transposes ";"                              \
               : __VA_ARGS__                                                                       \
               : "l"(left), "l"(right), "n"(int(!kLeftIsKMajor)),                                  \
                 "n"(int(!kRightIsKMajor)))
#define MOE_WGMMA_OF_ANY_WIDTH(type)                                                               \
  if constexpr (kColumns == 16)                                                                    \
    MOE_WGMMA(type, 16, MOE_UP_TO_8, "%8, %9", "%10, %11", MOE_SUMS_8(0));                         \
  else if constexpr (kColumns == 64)                                                               \
    MOE_WGMMA(type, 64, MOE_UP_TO_30 "%30, %31", "%32, %33", "%34, %35", MOE_SUMS_32(0));          \
  else if constexpr (kColumns == 128)                                                              \
    MOE_WGMMA(type, 128, MOE_UP_TO_60 "%60, %61, %62, %63", "%64, %65", "%66, %67",                \
              MOE_SUMS_32(0), MOE_SUMS_32(32));                                                    \
  else if constexpr (kColumns == 192)                                                              \
    MOE_WGMMA(type, 192, MOE_UP_TO_90 "%90, %91, %92, %93, %94, %95", "%96, %97", "%98, %99",      \
              MOE_SUMS_32(0), MOE_SUMS_32(32), MOE_SUMS_32(64));                                   \
  else                                                                                             \
    MOE_WGMMA(type, 256, MOE_UP_TO_120 "%120, %121, %122, %123, %124, %125, %126, %127",           \
              "%128, %129", "%130, %131", MOE_SUMS_32(0), MOE_SUMS_32(32), MOE_SUMS_32(64),        \
              MOE_SUMS_32(96))
// clang-format on

// Starts `sums += left @ right` for 64 rows, and 16 columns or whole chunks of them.
template <class Element, bool kLeftIsKMajor, bool kRightIsKMajor, int kColumns>
MOE_INLINE void wgmma(float* sums, uint64_t left, uint64_t right) {
  if constexpr (std::is_same_v<Element, __half>) {
    MOE_WGMMA_OF_ANY_WIDTH("f16");
  } else {
    MOE_WGMMA_OF_ANY_WIDTH("bf16");
  }
}

// The same over a whole step. Both operands are the addresses of chunks.
template <class Element, bool kLeftIsKMajor, bool kRightIsKMajor, int kColumns>
MOE_INLINE void wgmma_step(float* sums, uint32_t left_chunk, uint32_t right_chunks) {
#pragma unroll
  for (int i = 0; i < kDepth<Element> / kWgmmaDepth; ++i) {
    wgmma<Element, kLeftIsKMajor, kRightIsKMajor, kColumns>(
        sums, wgmma_operand<kLeftIsKMajor>(left_chunk, i),
        wgmma_operand<kRightIsKMajor>(right_chunks, i));
  }
}

// Like wgmma(), for 128 columns, whose operand is K-major. Each warp holds 16 rows of `left`, as it
// would for mma.sync, and must leave those registers alone until the instruction has ended.
template <class Element>
MOE_INLINE void wgmma_from_registers(float* sums, const uint32_t (&left)[4], uint64_t right) {
  // clang-format off
#define MOE_WGMMA_FROM_REGISTERS(type)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                        \
               " {" MOE_UP_TO_60 "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"     \
               : MOE_SUMS_32(0), MOE_SUMS_32(32)                                                   \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  // clang-format on
  if constexpr (std::is_same_v<Element, __half>) {
    MOE_WGMMA_FROM_REGISTERS("f16");
  } else {
    MOE_WGMMA_FROM_REGISTERS("bf16");
  }
}

// Starts `sums = left @ right` over a whole step of codes, for 64 rows and 16, 64 or 128 columns.
// Both operands are the addresses of K-major chunks.
template <int kColumns>
MOE_INLINE void wgmma_fp8_step(float* sums, uint32_t left_chunk, uint32_t right_chunks) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint64_t left = wgmma_operand<true>(left_chunk, i),
             right = wgmma_operand<true>(right_chunks, i);
    // clang-format off
#define MOE_WGMMA_FP8(columns, names, operands, adds, ...)                                         \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 {" names "}, "      \
               operands ", adds, 1, 1; }" : __VA_ARGS__ : "l"(left), "l"(right), "r"(i))
    if constexpr (kColumns == 16) {
      MOE_WGMMA_FP8(16, MOE_UP_TO_8, "%8, %9", "%10", MOE_SUMS_8(0));
    } else if constexpr (kColumns == 64) {
      MOE_WGMMA_FP8(64, MOE_UP_TO_30 "%30, %31", "%32, %33", "%34", MOE_SUMS_32(0));
    } else {
      MOE_WGMMA_FP8(128, MOE_UP_TO_60 "%60, %61, %62, %63", "%64, %65", "%66", MOE_SUMS_32(0),
                    MOE_SUMS_32(32));
    }
    // clang-format on
  }
}

// Keeps the compiler from moving any use of the sums across this point.
template <int kColumns>
MOE_INLINE void pin(float* sums) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

MOE_INLINE void begin_wgmma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_INLINE void end_wgmma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
MOE_INLINE void wait_for_wgmma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace moe::mma
