// The gradient of the inputs of fp8 weights, for Hopper: its consumers. wgmma_block.cuh has the
// rest.
//
// The weights must be widened to 16 bits, and only wgmma's left operand can come from registers. So
// a consumer computes the transpose of half of the tile: 128 columns by all rows. The widened
// weights then never pass through shared memory.
#include "mma/wgmma.cuh"
#include "mma/wgmma_block.cuh"
#include "rows/codec.cuh"

namespace moe::mma {
namespace {

// A warp has two runs of 16 columns, each of which is its part of one wgmma's left operand. The
// lanes that wgmma gives the operand's lines g and g + 8 have the columns 2g and 2g + 1 of the run,
// since ldmatrix moves codes in pairs.
constexpr int kRuns = 2;
constexpr int kRunColumns = 16;
constexpr int kWgmmasPerStep = kDepth<__half> / kWgmmaDepth;

template <class Element>
class WideningConsumer {
 public:
  __device__ WideningConsumer(const Problem& problem, const TensorMaps&, Shared& shared)
      : problem_(problem), ring_(problem, shared) {}

  __device__ void run() {
    for (;;) {
      ring_.wait_until_full();
      Tile tile = ring_.tile();
      if (tile.rows == 0) return;
      int steps = tile.steps + adapter_steps<kResult>(problem_, tile);
      bool has_columns = half() * kHalfChunks < tile.chunks;
      Sums sums = {};
      if (has_columns && steps > 0) {
        multiply(tile, steps, sums);
      } else {
        ring_.skip(max(steps, 1));
      }
      if (has_columns) store(tile, sums);
    }
  }

 private:
  static constexpr MatmulResult kResult = MatmulResult::kInputs;
  using Sums = float[kRuns][kTileRows / 2];
  using Left = uint32_t[kWgmmasPerStep][4];

  __device__ int half() const { return warp_ / 4; }
  // Counts within the consumer's half.
  __device__ int first_column(int run) const { return (warp_ % 4 * kRuns + run) * kRunColumns; }

  // One run is widened while the tensor cores are busy with the other.
  __device__ void multiply(const Tile& tile, int steps, Sums& sums) {
    uint64_t* last_stage = nullptr;
    float next_scale = load_scale(tile, 0);
    Left left[kRuns];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      float scale = next_scale;
      ring_.wait_until_full();
      // wgmma reads through the async proxy, and cp.async has written through the generic one.
      if (problem_.row_tokens) ptx::fence_proxy_async(ptx::space_shared);
      next_scale = load_scale(tile, min(step + 1, tile.steps - 1));
      // After a shuffle, the compiler knows that wgmma's descriptors are alike in all lanes.
      uint32_t rows = __shfl_sync(kAllLanes, shared_address(ring_.chunk(0)), 0);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        step < tile.steps ? widen(run, scale, left[run]) : load_adapter(run, left[run]);
        pin<kTileRows>(sums[run]);
        begin_wgmma_group();
#pragma unroll
        for (int i = 0; i < kWgmmasPerStep; ++i)
          wgmma_from_registers<Element>(sums[run], left[run][i], wgmma_operand<true>(rows, i));
        end_wgmma_group();
        wait_for_wgmma_groups<1>();
        if (run == 0 && step > 0) Ring::release(last_stage);
      }
      last_stage = ring_.is_empty();
    }
    wait_for_wgmma_groups<0>();
#pragma unroll
    for (float* own : sums) pin<kTileRows>(own);
    Ring::release(last_stage);
  }

  __device__ float load_scale(const Tile& tile, int step) const {
    return Step<Element, kResult>(problem_, tile, step).scale_of_codes(half() * kFp8Block);
  }

  __device__ void widen(int run, float scale, Left& left) const {
    const char* codes = ring_.chunk(problem_.row_chunks + half());
#pragma unroll
    for (int i = 0; i < kWgmmasPerStep; i += 2) {
      // Each word has two columns at one depth, and then the same two at the next.
      uint32_t words[4];
      load_matrices<true>(words, shared_address(codes) + swizzled(i * kWgmmaDepth + lane_id(),
                                                                  first_column(run) / kRunColumns));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float2 first = codec::from_e4m3(words[j]), second = codec::from_e4m3(words[j] >> 16);
        uint32_t* lines = left[i + j / 2] + j % 2 * 2;
        lines[0] = Strip<Element>::narrow(first.x * scale, second.x * scale);
        lines[1] = Strip<Element>::narrow(first.y * scale, second.y * scale);
      }
    }
  }

  // An adapter has a line for each column of the tile.
  __device__ void load_adapter(int run, Left& left) const {
    const char* adapter = ring_.chunk(problem_.row_chunks + half() * kHalfChunks);
    int line = first_column(run) + lane_id() % 8 * 2 + lane_id() / 8 % 2;
#pragma unroll
    for (int i = 0; i < kWgmmasPerStep; ++i)
      load_matrices<false>(left[i],
                           shared_address(adapter) + swizzled(line, 2 * i + lane_id() / 16));
  }

  // Eight lanes fill a sector of a row.
  __device__ void store(const Tile& tile, const Sums& sums) const {
    int width = problem_.input_width, first_row = lane_id() % 4 * 2;
    int column = tile.column + half() * kFp8Block + first_column(0) + lane_id() / 4 * 2;
    Element* first = reinterpret_cast<Element*>(problem_.arrays[kInputs].data) +
                     int64_t{tile.row + first_row} * width + column;
#pragma unroll
    for (int i = 0; i < kTileRows / 4; ++i) {
      int row = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (first_row + row < tile.rows && column + run * kRunColumns < width) {
          store_global(
              reinterpret_cast<uint32_t*>(first + int64_t{row} * width + run * kRunColumns),
              Strip<Element>::narrow(sums[run][sum], sums[run][sum + 2]));
        }
      }
    }
  }

  const Problem& problem_;
  Ring ring_;
  int warp_ = __shfl_sync(kAllLanes, warp_id(), 0);
};

template <class Element>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wgmma_widening_matmul(const __grid_constant__ Problem problem,
                          const __grid_constant__ TensorMaps maps) {
  run_block<Element, MatmulResult::kInputs, WideningConsumer<Element>, /*kWidensWeights=*/true>(
      problem, maps);
}

}  // namespace

void launch_widening_with_wgmma(Problem problem, const Launch& launch) {
  launch_blocks(problem.type == FloatType::kFloat16
                    ? preloaded<wgmma_widening_matmul<__half>, KernelKind::kHopperOnly>
                    : preloaded<wgmma_widening_matmul<__nv_bfloat16>, KernelKind::kHopperOnly>,
                problem, launch);
}

}  // namespace moe::mma
