// The grouped matmul for every GPU from sm_80 on, and for float32. All of a block's warps copy the
// steps ahead into a ring of stages, and each multiplies 32 rows and two chunks of the tile.
#include "mma/epilogue.cuh"
#include "mma/mma_sync.cuh"

namespace moe::mma {
namespace {

constexpr int kWarpsAcross = kMostColumnChunks / kWarpChunks;
constexpr int kWarpRows = kWarpStrips * kStripRows;
constexpr int kBlockThreads = 32 * kWarpsAcross * kMostRowChunks * kChunkLines / kWarpRows;
constexpr int kMostStages = 8;
constexpr int kStaticSharedBytes = 1024;  // At most.

// The epilogue's Memory. Once a tile is multiplied, the ring serves for staging.
template <class Element>
struct StripMemory {
  const Problem& problem;
  char* staging;

  __device__ void store(const Corner& corner, const Strip<Element>& strip) const {
    StripInMemory<Element> place(problem, corner);
    if constexpr (Strip<Element>::kIsFloat32) {  // Four lanes' pairs fill a sector as they are.
      place.for_each_pair([&](int pair, auto* to) { store_global(to, strip.pairs[pair]); });
    } else {
      unsigned lane = opaque(threadIdx.x) % 32u;
#pragma unroll
      for (int pair = 0; pair < kStripPairs; ++pair) {
        char* piece = staging + swizzled(row_of_pair(pair, lane), pair / 2);
        reinterpret_cast<uint32_t*>(piece)[lane % 4] = strip.pairs[pair];
      }
      __syncwarp();
      place.store_from(staging);
      __syncwarp();
    }
  }

  __device__ void load_hidden(Corner corner, int projections, Strip<Element> (&strips)[2]) const {
#pragma unroll
    for (int i = 0; i < projections; ++i, ++corner.slot) {
      StripInMemory<Element>(problem, corner).for_each_pair([&](int pair, auto* from) {
        strips[i].pairs[pair] = __ldg(from);
      });
    }
  }
};

// Waits until at most `pending` of this thread's steps are still being copied.
MOE_INLINE void wait_for_copies(int pending) {
  if (pending >= kMostStages - 2) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kMostStages - 2) : "memory");
  } else if (pending >= 2) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (pending == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

template <class Element, MatmulResult kResult>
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

  using OwnCopier = Copier<Element, kResult, kBlockThreads>;
  OwnCopier copier(problem, tile, OwnCopier::load_tokens(problem, tile));
  // Of the two warps that share a tensor core, one copies while the other multiplies. With only two
  // stages, a late copy would not arrive in time.
  int copying_turn = warp >= 4 && problem.stages > 2;
  WarpSums sums = {};
  // The first rounds only copy.
  for (int step = 1 - problem.stages, copied_stage = 0; step < tile.steps; ++step) {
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
        copier.copy_right(copied, shared_address(chunk_in(copied_stage, problem.row_chunks)),
                          problem.gathers_right);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    if (copying_turn == 0) copy_ahead();
    WarpOperands operands{chunk_in(stage, first_row / kChunkLines), first_row % kChunkLines,
                          chunk_in(stage, problem.row_chunks + first_chunk)};
    if (step >= 0 && chunks >= 2) {
      multiply_step<Element, kResult, 2>(sums, operands, problem.allows_tf32);
    } else if (step >= 0 && chunks == 1) {
      multiply_step<Element, kResult, 1>(sums, operands, problem.allows_tf32);
    }
    if (copying_turn == 1) copy_ahead();
    copied_stage = stage;
  }
  __syncthreads();

  StripMemory<Element> memory{problem, ring + warp_id() * kStagingBytes};
#pragma unroll
  for (int strip = 0; strip < kWarpStrips; ++strip) {
    if (first_row + strip * kStripRows >= tile.rows) break;
    Epilogue<Element, kResult, kWarpChunks, StripMemory<Element>> epilogue(problem, memory);
    epilogue.take(sums[strip], tile, first_row + strip * kStripRows, first_chunk);
    epilogue.do_all_pieces();
  }
}

template <class Element, MatmulResult kResult>
__global__ void __launch_bounds__(kBlockThreads, 1)
    mma_sync_matmul(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kSwizzleBytes) char ring[];
  __shared__ Tile next_tile;
  Schedule<Element, kResult> schedule(problem);
  Tickets tickets;
  for (;;) {
    if (warp_id() == 0) {
      int number = lane_id() == 0 ? tickets.next(problem) : 0;
      Tile tile = schedule.tile(__shfl_sync(kAllLanes, number, 0));
      if (lane_id() == 0) next_tile = tile;
    }
    __syncthreads();
    Tile tile = next_tile;
    if (tile.rows == 0) return;
    compute<Element, kResult>(problem, tile, ring);
  }
}

}  // namespace

void launch_with_mma_sync(Problem problem, const Launch& launch) {
  int stage_bytes = problem.stage_chunks * kChunkBytes;
  problem.stages = std::min((launch.shared_bytes - kStaticSharedBytes) / stage_bytes, kMostStages);
  with_element(launch.type, [&](auto element) {
    with_result(launch.result, [&](auto result) {
      preloaded<mma_sync_matmul<decltype(element), decltype(result)::value>, KernelKind::kLocal>
          <<<launch.blocks, kBlockThreads, problem.stages * stage_bytes, launch.stream>>>(problem);
    });
  });
}

}  // namespace moe::mma
