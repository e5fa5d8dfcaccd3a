// The grouped matmul of fp8 codes for every GPU from sm_80 on. Each warp multiplies 16 rows of the
// tile by all of its columns. A step's product starts from zero, and is then scaled and added.
#include "mma/fp8_epilogue.cuh"
#include "mma/mma_sync.cuh"
#include "mma/mma_sync_block.cuh"

namespace moe::mma {
namespace {

static_assert(kSyncThreads / 32 * kStripRows == kTileRows);
constexpr int kPieces = kSwizzleBytes / 16;

// Two codes, from the upper byte of each half of a word, as float16 values that are 2^8 too small.
// The exponent of e4m3 fits the lower four bits of that of float16. Only a NaN sets the fifth.
MOE_INLINE uint32_t widen_upper_bytes(uint32_t word) {
  uint32_t sizes = word & 0x7f007f00, nans = (sizes + 0x01000100) & 0x80008000;
  return (word & 0x80008000) | (sizes | nans) >> 1;
}

// Adds the product of 16 rows and 8 columns over 32 codes. Both operands hold those as ldmatrix
// gives two pieces: the left one in rows 0 to 7 and then 8 to 15 of each.
template <bool kWidens>
MOE_INLINE void multiply_codes(float* sums, const uint32_t (&left)[4], const uint32_t* right) {
  if constexpr (kWidens) {
    // Both operands take the even codes first, which only reorders the sum.
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      uint32_t upper = left[2 * piece], lower = left[2 * piece + 1], codes = right[piece];
      uint32_t wide_left[] = {widen_upper_bytes(upper << 8), widen_upper_bytes(lower << 8),
                              widen_upper_bytes(upper), widen_upper_bytes(lower)};
      uint32_t wide_right[] = {widen_upper_bytes(codes << 8), widen_upper_bytes(codes)};
      mma_sync<__half>(sums, wide_left, wide_right);
    }
  } else {
    MOE_MMA_SYNC(32, "e4m3");
  }
}

template <bool kWidens>
MOE_INLINE void multiply_step(Fp8Sums& sums, const char* left_chunk, const char* right, int chunks,
                              const StepScales& scales) {
  int first_row = warp_id() * kStripRows;
  Factors factors(scales, first_row, kWidens ? 0x1p16f : 1);
  // To ldmatrix, a pair of codes is one value.
  uint32_t left[kPieces / 2][4];
#pragma unroll
  for (int i = 0; i < kPieces / 2; ++i)
    load_operand<true, true>(left[i], left_chunk, first_row % kChunkLines, 16 * i);
#pragma unroll
  for (int column = 0; column < kMostColumnChunks * kChunkColumns; column += 16) {
    if (column == kFp8Block && chunks == kHalfChunks) break;
    float product[8] = {};
#pragma unroll
    for (int i = 0; i < kPieces / 2; ++i) {
      uint32_t codes[4];
      load_operand<true, false>(codes, right + column / kChunkColumns * kChunkBytes,
                                column % kChunkColumns, 16 * i);
      multiply_codes<kWidens>(product, left[i], codes);
      multiply_codes<kWidens>(product + 4, left[i], codes + 2);
    }
    float* own = sums + column / 2;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      own[i] = fmaf(factors.at[column / kFp8Block][i / 2 % 2], product[i], own[i]);
  }
}

// The epilogue's Stores, with a warp's kStagingBytes of shared memory.
struct PlainStores {
  const Problem& problem;
  char* staging;

  template <class Element>
  __device__ void store(const Corner& corner, const Strip<Element>& strip) const {
    StripMemory<Element>{problem, staging}.store(corner, strip);
  }

  __device__ char* take_staging() const { return staging; }

  __device__ void store_staged(const Corner& corner, const char*) const {
    __syncwarp();
    StripInMemory<uint16_t>(problem, corner).store_from(staging);
    __syncwarp();
  }
};

// The ring is followed by the scales of each stage.
template <bool kWidens>
__device__ void compute(const Problem& problem, const Tile& tile, char* ring) {
  int first_row = warp_id() * kStripRows;
  auto chunk_in = [&](int stage, int chunk) {
    return ring + (stage * problem.stage_chunks + chunk) * kChunkBytes;
  };
  auto* scales = reinterpret_cast<StepScales*>(chunk_in(problem.stages, 0));
  using OwnCopier = Copier<Fp8, MatmulResult::kOutputs, kSyncThreads>;
  OwnCopier copier(problem, tile, OwnCopier::load_tokens(problem, tile));
  ScaleCopier scale_copier(problem, tile, threadIdx.x);
  Fp8Sums sums = {};
  // The first rounds only copy. The stage that a round fills is the one that the last multiplied.
  for (int step = 1 - problem.stages, stage = 0; step < tile.steps; ++step) {
    if (step >= 0) {
      wait_for_copies(problem.stages - 2);
      __syncthreads();
    }
    if (int ahead = step + problem.stages - 1; ahead < tile.steps) {
      Step<Fp8, MatmulResult::kOutputs> copied(problem, tile, ahead);
      copier.copy_left(copied, shared_address(chunk_in(stage, 0)), problem.gathers_left);
      copier.copy_right(copied, shared_address(chunk_in(stage, problem.row_chunks)), false);
      if (threadIdx.x < kTileRows) scale_copier.copy(ahead, scales[stage]);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (++stage == problem.stages) stage = 0;
    if (step >= 0 && first_row < tile.rows) {
      multiply_step<kWidens>(sums, chunk_in(stage, first_row / kChunkLines),
                             chunk_in(stage, problem.row_chunks), tile.chunks, scales[stage]);
    }
  }
  __syncthreads();  // The ring now serves for staging.
  PlainStores stores{problem, ring + warp_id() * kStagingBytes};
  if (first_row < tile.rows) Fp8Epilogue(problem, tile, first_row, stores).finish(sums);
}

template <bool kMustWiden>
__global__ void __launch_bounds__(kSyncThreads, 1)
    mma_sync_fp8_matmul(const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 890
  constexpr bool kWidens = kMustWiden;
#else
  constexpr bool kWidens = true;
#endif
  extern __shared__ __align__(kSwizzleBytes) char ring[];
  for_each_tile<Fp8, MatmulResult::kOutputs>(
      problem, [&](const Tile& tile) { compute<kWidens>(problem, tile, ring); });
}

}  // namespace

void launch_fp8_with_mma_sync(Problem problem, const Launch& launch) {
  launch_with_stages(launch.widens_codes
                         ? preloaded<mma_sync_fp8_matmul<true>, KernelKind::kLocal>
                         : preloaded<mma_sync_fp8_matmul<false>, KernelKind::kLocal>,
                     problem, launch, problem.stage_chunks * kChunkBytes + sizeof(StepScales));
}

}  // namespace moe::mma
