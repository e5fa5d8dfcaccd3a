// The grouped matmul of 16-bit floats for Hopper: its consumers. wgmma_block.cuh has the rest.
#include "mma/tma_stores.cuh"
#include "mma/wgmma.cuh"
#include "mma/wgmma_block.cuh"

namespace moe::mma {
namespace {

// It is also the epilogue's Memory.
template <class Element, MatmulResult kResult>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, const TensorMaps& maps, Shared& shared)
      : problem_(problem),
        shared_(shared),
        ring_(problem, shared),
        stores_(problem, maps, shared, warp_) {}

  __device__ void run() {
    OwnEpilogue epilogue(problem_, *this);
    for (;;) {
      ring_.wait_until_full();
      Tile tile = ring_.tile();
      tile.steps += adapter_steps<kResult>(problem_, tile);
      bool has_rows = tile.rows > row_chunk() * kChunkLines;
      bool is_narrowing = kResult != MatmulResult::kWeights && tile.is_narrowing();
      typename OwnEpilogue::Sums sums = {};
      pin<kMostColumnChunks * kChunkColumns>(sums);
      if (has_rows && tile.steps > 0) {
        if (tile.chunks == 4) {
          multiply<4>(tile, sums, epilogue);
        } else if (tile.chunks == 3) {
          multiply<3>(tile, sums, epilogue);
        } else if (tile.chunks == 2) {
          multiply<2>(tile, sums, epilogue);
        } else {
          multiply<1>(tile, sums, epilogue);
        }
      } else {
        bool has_hidden = reads_hidden<kResult>(problem_) && !is_narrowing;
        ring_.skip(max(tile.steps, 1) + (has_hidden && !has_rows ? tile.chunks : 0));
      }
      if (is_narrowing && has_rows) store_narrow_rows(tile, sums);
      epilogue.do_all_pieces();
      if (is_narrowing) continue;
      if (has_relay<kResult>(problem_)) note_stored(epilogue, /*is_last=*/tile.rows == 0);
      if (tile.rows == 0) break;
      if (!has_rows) tile.chunks = 0;
      epilogue.take(sums, tile, warp_ * kStripRows, 0);
    }
    stores_.finish();
  }

  __device__ void store(const Corner& corner, const Strip<Element>& strip) {
    stores_.store(corner, strip);
  }

  __device__ void load_hidden(const Corner&, int projections, Strip<Element> (&strips)[2]) {
    ring_.wait_until_full();
#pragma unroll
    for (int projection = 0; projection < projections; ++projection) {
      char* strip =
          ring_.chunk(row_chunk() * kMostProjections + projection) + warp_ % 4 * kStagingBytes;
#pragma unroll
      for (int i = 0; i < kStripPairs; i += 4)
        load_matrices<false>(strips[projection].pairs + i, matrix_address(strip, i));
    }
    // TMA's next write to the stage must not overtake these reads.
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    Ring::release(ring_.is_empty());
    ring_.advance();
  }

 private:
  using OwnEpilogue = Epilogue<Element, kResult, kMostColumnChunks, Consumer>;

  __device__ int row_chunk() const { return warp_ / 4; }

  // Other tiles wait for them, so they cannot be left to the pieces of an epilogue.
  __device__ void store_narrow_rows(const Tile& tile, const float* sums) const {
#pragma unroll
    for (int chunk = 0; chunk < kMostColumnChunks; ++chunk, sums += kStripSums) {
      if (chunk >= tile.chunks) break;
      Corner corner{kNarrow, 0, tile.row + warp_ * kStripRows, ~tile.column + chunk * kChunkColumns,
                    tile.group_end};
      StripInMemory<Element>(problem_, corner).for_each_pair([&](int pair, uint32_t* to) {
        store_global(to, Strip<Element>::narrow(sums[2 * pair], sums[2 * pair + 1]));
      });
    }
    __syncwarp();
    if (lane_id() == 0) count_stored_tile(stored_narrow_rows(problem_, tile, row_chunk()));
  }

  __device__ void note_stored(const OwnEpilogue& epilogue, bool is_last) {
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});  // Their end includes a proxy fence.
    if (is_elected()) {
      if (Range rows = epilogue.rows(); rows.size() > 0)
        shared_.relay.note(problem_.beside.stored, rows, epilogue.end_chunk());
      if (is_last) shared_.relay.note_end();
    }
    __syncwarp();
  }

  // While a step is multiplied, the warp does a piece of the last tile's epilogue. Tiles of few
  // columns do without, since their time goes to their loads.
  template <int kChunks>
  __device__ void multiply(const Tile& tile, float* sums, OwnEpilogue& epilogue) {
    constexpr int kColumns = kChunks * kChunkColumns;
    uint64_t* last_stage = nullptr;
    // The consumers take turns with their pieces where the tile has steps enough, so that one of
    // them keeps the tensor cores busy.
    int pieces = problem_.activation.kind == ActivationKind::kNone ? 4 : 6;
    int period = tile.steps >= 4 * pieces ? 4 : tile.steps >= 2 * pieces ? 2 : 1;
    int turn = row_chunk() * period / 2;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      // wgmma reads through the async proxy, and cp.async has written through the generic one.
      if (problem_.row_tokens) ptx::fence_proxy_async(ptx::space_shared);
      uint32_t left = shared_address(ring_.chunk(row_chunk()));
      uint32_t right = shared_address(ring_.chunk(problem_.row_chunks));
      pin<kColumns>(sums);
      begin_wgmma_group();
      wgmma_step<Element, kIsLeftKMajor<kResult>, kIsRightKMajor<kResult>, kColumns>(sums, left,
                                                                                     right);
      end_wgmma_group();
      // This step stays in flight, so only the stage before it is free.
      wait_for_wgmma_groups<1>();
      pin<kColumns>(sums);
      if (step > 0) Ring::release(last_stage);
      last_stage = ring_.is_empty();
      if (kChunks >= 3 && (step & period - 1) == turn && epilogue.has_pieces()) epilogue.do_piece();
    }
    wait_for_wgmma_groups<0>();
    pin<kColumns>(sums);
    Ring::release(last_stage);
  }

  const Problem& problem_;
  Shared& shared_;
  Ring ring_;
  int warp_ = __shfl_sync(kAllLanes, warp_id(), 0);
  TmaStores<kResult> stores_;
};

template <class Element, MatmulResult kResult>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  run_block<Element, kResult, Consumer<Element, kResult>>(problem, maps);
}

}  // namespace

void launch_with_wgmma(Problem problem, const Launch& launch) {
  if (problem.arrays[kHidden].data)
    problem.stage_chunks = std::max(problem.stage_chunks, problem.row_chunks * kMostProjections);
  with_result(launch.result, [&](auto result) {
    constexpr MatmulResult kResult = decltype(result)::value;
    auto kernel = problem.type == FloatType::kFloat16
                      ? preloaded<wgmma_matmul<__half, kResult>, KernelKind::kHopperOnly>
                      : preloaded<wgmma_matmul<__nv_bfloat16, kResult>, KernelKind::kHopperOnly>;
    launch_blocks(kernel, problem, launch);
  });
}

}  // namespace moe::mma
