// The grouped matmul for every GPU from sm_80 on, and for float32. All of a block's warps copy the
// steps ahead into a ring of stages, and each multiplies 32 rows and two chunks of the tile.
#include "mma/epilogue.cuh"
#include "mma/mma_sync.cuh"
#include "mma/mma_sync_block.cuh"
#include "rows/codec.cuh"
#include "rows/floats.cuh"

namespace moe::mma {
namespace {

constexpr int kWarpsAcross = kMostColumnChunks / kWarpChunks;
constexpr int kWarpRows = kWarpStrips * kStripRows;
static_assert(kSyncThreads == 32 * kWarpsAcross * kMostRowChunks * kChunkLines / kWarpRows);

// Loads a step's weights from fp8 codes, and stores their values as the Copier would a right
// operand that is not K-major.
template <class Element>
MOE_INLINE void widen_weights(const Problem& problem, const Tile& tile, int step, char* to) {
  using F = Floats<Element, true>;
  using Codes = std::conditional_t<F::kCount == 8, uint64_t, uint32_t>;
  Step<Element, MatmulResult::kInputs> own(problem, tile, step);
  Corner corner = own.codes(0);
  const Matrices& array = problem.arrays[corner.slot];
  const char* matrix = array.data + int64_t{corner.matrix} * array.height * array.width;
  unsigned thread = opaque(threadIdx.x), piece = thread % 8;
  constexpr int kPasses = kChunkLines * 8 / kSyncThreads;
  Codes codes[kMostColumnChunks][kPasses];
  float scale[kMostColumnChunks];
#pragma unroll
  for (int chunk = 0; chunk < kMostColumnChunks; ++chunk) {
    int first_column = corner.column + chunk * kChunkColumns;
    scale[chunk] = chunk < tile.chunks ? own.scale_of_codes(chunk * kChunkColumns) : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // A chunk of float32 has two halves of 32 lines, each 32 columns wide.
      int line = thread / 8 + pass * kSyncThreads / 8, row = corner.row + line % kDepth<Element>;
      int column = first_column + line - line % kDepth<Element> + piece * F::kCount;
      auto* from = reinterpret_cast<const Codes*>(matrix + int64_t{row} * array.width + column);
      bool exists = chunk < tile.chunks && row < array.height && column < array.width;
      codes[chunk][pass] = exists ? __ldg(from) : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kMostColumnChunks * kPasses; ++i) {
    int chunk = i / kPasses, pass = i % kPasses;
    if (chunk >= tile.chunks) break;
    typename F::Values values;
#pragma unroll
    for (int j = 0; j < F::kCount; j += 2) {
      float2 pair = codec::from_e4m3(codes[chunk][pass] >> 8 * j);
      values[j] = pair.x * scale[chunk], values[j + 1] = pair.y * scale[chunk];
    }
    char* place = to + chunk * kChunkBytes + swizzled(thread / 8 + pass * kSyncThreads / 8, piece);
    *reinterpret_cast<uint4*>(place) = F::narrow(values);
  }
}

template <class Element, MatmulResult kResult, bool kWidensWeights>
__device__ void compute(const Problem& problem, const Tile& tile, char* ring) {
  int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // The compiler then knows it to be uniform.
  int first_row = warp / kWarpsAcross * kWarpRows, first_chunk = warp % kWarpsAcross * kWarpChunks;
  int chunks = first_row < tile.rows ? tile.chunks - first_chunk : 0;
  // Without the shuffle, every step would read this from a special register again.
  uint32_t ring_address = __shfl_sync(kAllLanes, shared_address(ring), 0);
  auto chunk_in = [&](int stage, int chunk) {
    uint32_t address = ring_address + (stage * problem.stage_chunks + chunk) * kChunkBytes;
    return static_cast<char*>(__cvta_shared_to_generic(address));
  };

  using OwnCopier = Copier<Element, kResult, kSyncThreads>;
  OwnCopier copier(problem, tile, OwnCopier::load_tokens(problem, tile));
  // Of the two warps that share a tensor core, one copies while the other multiplies. With only two
  // stages, a late copy would not arrive in time.
  int copying_turn = warp >= 4 && problem.stages > 2;
  int steps = tile.steps + adapter_steps<kResult>(problem, tile);
  WarpSums sums = {};
  // The first rounds only copy.
  for (int step = 1 - problem.stages, copied_stage = 0; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies(problem.stages - 2);
      __syncthreads();  // All have this step's operands, and are done with those of the last.
    }
    // The stage that the next round fills is the one that is multiplied now.
    int stage = copied_stage + 1 == problem.stages ? 0 : copied_stage + 1;
    auto copy_ahead = [&] {
      if (int ahead = step + problem.stages - 1; ahead < tile.steps) {
        Step<Element, kResult> copied(problem, tile, ahead);
        copier.begin(ahead);
        copier.copy_left(copied, shared_address(chunk_in(copied_stage, 0)), problem.gathers_left);
        char* right = chunk_in(copied_stage, problem.row_chunks);
        if constexpr (kWidensWeights) {
          widen_weights<Element>(problem, tile, ahead, right);
        } else {
          copier.copy_right(copied, shared_address(right), problem.gathers_right);
        }
      } else if (kResult != MatmulResult::kWeights && ahead < steps) {
        copier.copy_adapter({problem, tile, ahead - tile.steps},
                            shared_address(chunk_in(copied_stage, 0)),
                            shared_address(chunk_in(copied_stage, problem.row_chunks)));
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    if (copying_turn == 0) copy_ahead();
    WarpOperands operands{chunk_in(stage, first_row / kChunkLines), first_row % kChunkLines,
                          chunk_in(stage, problem.row_chunks + first_chunk)};
    auto multiply = [&](auto like) {
      constexpr MatmulResult kLike = decltype(like)::value;
      if (step >= 0 && chunks >= 2) {
        multiply_step<Element, kLike, 2>(sums, operands, problem.allows_tf32);
      } else if (!kWidensWeights && step >= 0 && chunks == 1) {  // Those come in pairs.
        multiply_step<Element, kLike, 1>(sums, operands, problem.allows_tf32);
      }
    };
    // Widened weights lie in shared memory as other weights do for outputs.
    if (kWidensWeights && step < tile.steps) {
      multiply(std::integral_constant<MatmulResult, MatmulResult::kOutputs>{});
    } else {
      multiply(std::integral_constant<MatmulResult, kResult>{});
    }
    if (copying_turn == 1) copy_ahead();
    copied_stage = stage;
  }
  __syncthreads();

  // Once a tile is multiplied, the ring serves for staging.
  StripMemory<Element> memory{problem, ring + warp_id() * kStagingBytes};
#pragma unroll
  for (int strip = 0; strip < kWarpStrips; ++strip) {
    if (first_row + strip * kStripRows >= tile.rows) break;
    Epilogue<Element, kResult, kWarpChunks, StripMemory<Element>> epilogue(problem, memory);
    epilogue.take(sums[strip], tile, first_row + strip * kStripRows, first_chunk);
    epilogue.do_all_pieces();
  }
}

template <class Element, MatmulResult kResult, bool kWidensWeights = false>
__global__ void __launch_bounds__(kSyncThreads, 1)
    mma_sync_matmul(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kSwizzleBytes) char ring[];
  for_each_tile<Element, kResult>(problem, [&](const Tile& tile) {
    compute<Element, kResult, kWidensWeights>(problem, tile, ring);
  });
}

}  // namespace

void launch_with_mma_sync(Problem problem, const Launch& launch) {
  with_element(problem.type, [&](auto element) {
    using Element = decltype(element);
    auto kernel =
        preloaded<mma_sync_matmul<Element, MatmulResult::kInputs, true>, KernelKind::kLocal>;
    with_result(launch.result, [&](auto result) {
      if (!problem.weight_scales[0])
        kernel = preloaded<mma_sync_matmul<Element, decltype(result)::value>, KernelKind::kLocal>;
    });
    launch_with_stages(kernel, problem, launch, problem.stage_chunks * kChunkBytes);
  });
}

}  // namespace moe::mma
