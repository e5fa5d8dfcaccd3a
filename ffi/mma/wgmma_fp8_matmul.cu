// The grouped matmul of fp8 codes for Hopper: its consumers. wgmma_block.cuh has the rest.
#include "mma/fp8_epilogue.cuh"
#include "mma/tma_stores.cuh"
#include "mma/wgmma.cuh"
#include "mma/wgmma_block.cuh"

namespace moe::mma {
namespace {

// The tensor cores add fp8 products with few bits, and each step has scales of its own. So a step's
// product starts from zero, half of the columns at a time, and is then scaled and added in float32.
// Meanwhile the other consumer has the tensor cores.
class Fp8Consumer {
 public:
  __device__ Fp8Consumer(const Problem& problem, const TensorMaps& maps, Shared& shared)
      : problem_(problem), ring_(problem, shared), stores_(problem, maps, shared, warp_) {}

  __device__ void run() {
    for (;;) {
      ring_.wait_until_full();
      Tile tile = ring_.tile();
      if (tile.rows == 0) return stores_.finish();
      int of_adapter = adapter_steps<MatmulResult::kOutputs>(problem_, tile);
      Fp8Sums sums = {};
      if (tile.rows <= warp_ / 4 * kChunkLines || tile.steps == 0) {
        ring_.skip(max(tile.steps + of_adapter, 1));
      } else if (tile.chunks == kMostColumnChunks) {
        multiply<kHalves>(tile.steps, sums);
        add_adapter<kHalves>(of_adapter, sums);
      } else {
        multiply<1>(tile.steps, sums);
        add_adapter<1>(of_adapter, sums);
      }
      if (int first_row = warp_ * kStripRows; first_row < tile.rows)
        Fp8Epilogue(problem_, tile, first_row, stores_).finish(sums);
    }
  }

 private:
  __device__ Factors wait_for_stage() const {
    ring_.wait_until_full();
    // wgmma reads through the async proxy, and cp.async has written through the generic one.
    if (problem_.row_tokens) ptx::fence_proxy_async(ptx::space_shared);
    return Factors(ring_.scales(), warp_ * kStripRows);
  }

  // The next step is prepared while the tensor cores are busy with the last half of this one.
  template <int kTileHalves>
  __device__ void multiply(int steps, Fp8Sums& sums) {
    float product[kHalfSums] = {};
    Factors next = wait_for_stage();
#pragma unroll 1
    for (; steps > 0; --steps) {
      Factors factors = next;
      // After a shuffle, the compiler knows that wgmma's descriptors are alike in all lanes.
      uint32_t first = __shfl_sync(kAllLanes, shared_address(ring_.chunk(0)), 0);
      uint32_t left = first + warp_ / 4 * kChunkBytes,
               right = first + problem_.row_chunks * kChunkBytes;
      uint64_t* is_empty = ring_.is_empty();
#pragma unroll
      for (int half = 0; half < kTileHalves; ++half) {
        bool is_last = half == kTileHalves - 1;
        pin<kFp8Block>(product);
        begin_wgmma_group();
        wgmma_fp8_step<kFp8Block>(product, left, right + half * kHalfChunks * kChunkBytes);
        end_wgmma_group();
        if (is_last) ring_.advance();
        if (is_last && steps > 1) next = wait_for_stage();
        wait_for_wgmma_groups<0>();
        pin<kFp8Block>(product);
        if (is_last) {
          __syncwarp();  // All lanes have read the scales.
          Ring::release(is_empty);
        }
        float* own = sums + half * kHalfSums;
#pragma unroll
        for (int i = 0; i < kHalfSums; ++i)
          own[i] = fmaf(factors.at[half][i / 2 % 2], product[i], own[i]);
      }
    }
  }

  template <int kTileHalves>
  __device__ void add_adapter(int steps, Fp8Sums& sums) {
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      ring_.wait_until_full();
      problem_.type == FloatType::kFloat16 ? add_step<__half, kTileHalves * kFp8Block>(sums)
                                           : add_step<__nv_bfloat16, kTileHalves * kFp8Block>(sums);
      Ring::release(ring_.is_empty());
    }
  }

  template <class Element, int kColumns>
  __device__ void add_step(float* sums) const {
    uint32_t first = __shfl_sync(kAllLanes, shared_address(ring_.chunk(0)), 0);
    pin<kColumns>(sums);
    begin_wgmma_group();
    wgmma_step<Element, true, false, kColumns>(sums, first + warp_ / 4 * kChunkBytes,
                                               first + problem_.row_chunks * kChunkBytes);
    end_wgmma_group();
    wait_for_wgmma_groups<0>();
    pin<kColumns>(sums);
  }

  const Problem& problem_;
  Ring ring_;
  int warp_ = __shfl_sync(kAllLanes, warp_id(), 0);
  TmaStores<MatmulResult::kOutputs> stores_;
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    wgmma_fp8_matmul(const __grid_constant__ Problem problem,
                     const __grid_constant__ TensorMaps maps) {
  run_block<Fp8, MatmulResult::kOutputs, Fp8Consumer>(problem, maps);
}

}  // namespace

void launch_fp8_with_wgmma(Problem problem, const Launch& launch) {
  launch_blocks(preloaded<wgmma_fp8_matmul, KernelKind::kHopperOnly>, problem, launch);
}

}  // namespace moe::mma
