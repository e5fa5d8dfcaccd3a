// Both matmuls of a small batch in one kernel for Hopper, which does little else than read weights.
//
// The weights are wgmma's left operand, and the few rows its right one. One warp draws tiles from a
// counter and loads their weights into a ring of stages. It waits for nothing but room there, so
// the second matmul's weights arrive while the first is still being multiplied. Another warp adds
// the rows to each stage, and alone waits for the first matmul's tiles. Running blocks have drawn
// all of those by then, so the kernel ends however few blocks are resident. Each of four consumer
// warpgroups multiplies one chunk of the columns.
#include <cmath>
#include <cub/block/block_scan.cuh>

#include "comm/tile_counts.cuh"
#include "mma/barriers.cuh"
#include "mma/launch.cuh"
#include "mma/small_epilogue.cuh"
#include "mma/tma.cuh"
#include "mma/wgmma.cuh"
#include "rows/cache.cuh"

namespace moe::mma {
namespace {

constexpr int kWeightsWarp = kSmallConsumerWarps, kRowsWarp = kWeightsWarp + 1;
constexpr int kSmallThreads = 32 * (kRowsWarp + 1);
constexpr int kRingBytes = 210 * 1024;
constexpr int kMostStages = 12;
// So many keep the memory busy. More would only make the loads of rows wait behind them.
constexpr int kMostChunksInFlight = 8;

using RunScan = cub::BlockScan<int, kSmallThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Run {
  uint32_t group : 12;
  uint32_t row : 14;
  uint32_t last : 6;  // Its rows, less one.
};
static_assert(kMaxExperts <= 1 << 12 && kMostSmallChoices <= 1 << 14);

struct Shared {
  char ring[kRingBytes];
  SmallStaging staging;
  float row_scales[kMostStages][kChunkLines];
  float chunk_scales[kMostStages][kMostColumnChunks];
  uint64_t is_claimed[kMostStages];  // The stage is empty, and the weights' warp has begun on it.
  uint64_t has_weights[kMostStages];
  uint64_t has_rows[kMostStages];
  uint64_t is_empty[kMostStages];
  SmallTile tiles[kMostStages];  // A tile comes with its first stage.
  Run runs[kMostRuns];
  RunScan::TempStorage scan;
};
static_assert(sizeof(Shared) <= 227 * 1024);

// A warp's place in the ring. Every warp passes through every stage.
struct Place {
  const SmallMatmuls& both;
  Shared& shared;
  int stage = 0;
  uint32_t parity = 0;

  __device__ uint32_t line(int row) const {
    return shared_address(shared.ring) + stage * both.stage_bytes + row * kSwizzleBytes;
  }
  __device__ uint32_t chunk(int index) const { return line(both.run_rows) + index * kChunkBytes; }

  __device__ void wait_until_claimed() const { wait(shared.is_claimed, parity); }
  __device__ void wait_for_weights() const { wait(shared.has_weights, parity); }
  __device__ void wait_for_rows() const { wait(shared.has_rows, parity); }
  __device__ void wait_until_empty() const { wait(shared.is_empty, parity ^ 1); }
  __device__ void advance() {
    if (++stage == both.stages) stage = 0, parity ^= 1;
  }

 private:
  __device__ void wait(uint64_t* barriers, uint32_t phase) const {
    spin_until(nullptr, [&] { return ptx::mbarrier_try_wait_parity(barriers + stage, phase); });
  }
};

// The whole block cuts the groups into runs, and returns their number.
MOE_INLINE int list_runs(const SmallMatmuls& both, Shared& shared) {
  int all = 0;  // Runs are counted in the upper half, and rows in the lower.
#pragma unroll 1
  for (int first = 0; first < both.groups; first += kSmallThreads) {
    int group = first + threadIdx.x, size = group < both.groups ? both.group_sizes[group] : 0;
    int before, these;
    RunScan(shared.scan)
        .ExclusiveSum(small_quotient(size + both.run_rows - 1, both.run_rows) << 16 | size, before,
                      these);
    before += all, all += these;
#pragma unroll 1
    for (int done = 0, run = before >> 16; done < size; done += both.run_rows, ++run) {
      shared.runs[run] = {uint32_t(group), uint32_t(before % 65536 + done),
                          uint32_t(min(size - done, both.run_rows) - 1)};
    }
    __syncthreads();
  }
  return all >> 16;
}

MOE_INLINE int draw_ticket(const SmallMatmuls& both) {
  return lane_id() == 0 ? atomicAdd(both.tile_counter, 1) : 0;
}

MOE_INLINE SmallTile find_tile(const SmallMatmuls& both, const Shared& shared, int runs,
                               int number) {
  SmallTile tile{number >= runs * both.up.tiles_across};
  if (tile.is_down) number -= runs * both.up.tiles_across;
  const SmallMatmul& matmul = tile.matmul(both);
  tile.run = small_quotient(number, matmul.tiles_across);
  if (tile.run >= runs) return tile;
  Run run = shared.runs[tile.run];
  tile.group = run.group, tile.row = run.row, tile.rows = run.last + 1;
  tile.column = (number - tile.run * matmul.tiles_across) * matmul.tile_columns;
  return tile;
}

// The first lane has drawn `ticket`.
template <class Element>
MOE_INLINE void load_weights(Place place, int runs, int ticket) {
  const SmallMatmuls& both = place.both;
  Shared& shared = place.shared;
  // Nothing reads the weights again, so they should push nothing else out of the L2 cache.
  uint64_t policy = EvictFirst::policy();
  Place oldest = place;
  int in_flight = 0;
  for (;;) {
    int number = __shfl_sync(kAllLanes, ticket, 0);
    SmallTile tile = find_tile(both, shared, runs, number);
    // Among the last tiles, a block whose ring is full leaves the next to one that can start on it.
    bool draws_early =
        number + 2 * gridDim.x < runs * (both.up.tiles_across + both.down.tiles_across);
    if (draws_early) ticket = draw_ticket(both);
    const SmallMatmul& matmul = tile.matmul(both);
    if (is_elected()) shared.tiles[place.stage] = tile;
    int shift = matmul.projections - 1, chunks = tile.rows ? matmul.chunks : 0;
    auto column_of = [&](int chunk) { return tile.column + (chunk >> shift) * kChunkColumns; };
    const float* scales = nullptr;
    if constexpr (kIsFp8<Element>) {
      int blocks = ceil_div<unsigned>(matmul.output_width, kFp8Block);
      int64_t block = tile.group * blocks + min(column_of(lane_id()) / kFp8Block, blocks - 1);
      scales = matmul.weight_scales[lane_id() & shift] + block * matmul.steps;
    }
#pragma unroll 1
    for (int step = 0, steps = matmul.steps; step < steps; ++step) {
      uint64_t* has_weights = &shared.has_weights[place.stage];
      if constexpr (kIsFp8<Element>) {
        if (lane_id() < chunks)
          copy_scale(&shared.chunk_scales[place.stage][lane_id()], scales + step);
        arrive_after_copies(has_weights);
      }
      if (is_elected()) {
        ptx::mbarrier_arrive(&shared.is_claimed[place.stage]);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                       has_weights, chunks * kChunkBytes);
#pragma unroll
        for (int chunk = 0; chunk < kMostColumnChunks; ++chunk) {
          if (chunk >= chunks) break;
          int column = column_of(chunk), depth = step * kDepth<Element>;
          asm volatile(
              "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::"
              "cache_hint"
              " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(place.chunk(chunk)),
              "l"(&matmul.weights[chunk & shift]), "r"(kIsFp8<Element> ? depth : column),
              "r"(kIsFp8<Element> ? column : depth), "r"(tile.group),
              "r"(shared_address(has_weights)), "l"(policy)
              : "memory");
        }
      }
      if (tile.rows == 0) return;
      place.advance();
#pragma unroll 1
      for (++in_flight; in_flight >= matmul.most_in_flight; --in_flight, oldest.advance())
        oldest.wait_for_weights();
      place.wait_until_empty();
    }
    if (!draws_early) ticket = draw_ticket(both);
  }
}

// Lines past a run's last row stay as they are. They only reach sums that are never stored.
template <class Element>
MOE_INLINE void load_rows(Place place) {
  const SmallMatmuls& both = place.both;
  Shared& shared = place.shared;
  for (;;) {
    place.wait_until_claimed();
    SmallTile tile = shared.tiles[place.stage];
    if (tile.rows == 0) return;
    const SmallMatmul& matmul = tile.matmul(both);
    int sources[2];  // The input's rows for this lane's two lines.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = tile.row + min(32 * i + lane_id(), tile.rows - 1);
      sources[i] = tile.is_down ? row : both.row_tokens[row];
    }
    // Eight lanes copy a line.
    int piece = lane_id() % 8, row_bytes = matmul.input_row_bytes;
    auto piece_of = [&](int line) {
      int64_t source = __shfl_sync(kAllLanes, line < 32 ? sources[0] : sources[1], line);
      return matmul.inputs + source * row_bytes + piece * 16;
    };
    const char* first_piece = piece_of(lane_id() / 8);
    const float* scales[] = {matmul.input_scales + sources[0] * matmul.steps,
                             matmul.input_scales + sources[1] * matmul.steps};
    if (tile.is_down)
      spin_until(nullptr, [&] {
        return are_tiles_stored(both.stored_tiles[tile.run], both.up.tiles_across);
      });
    __syncwarp();
#pragma unroll 1
    for (int step = 0, offset = 0; offset < row_bytes;
         ++step, offset += kSwizzleBytes, place.advance()) {
      place.wait_until_claimed();
      auto copy = [&](int line, const char* from) {
        asm volatile(
            "{ .reg .pred is_zero; setp.ge.s32 is_zero, %2, %3;"
            "cp.async.cg.shared.global [%0], [%1], 16, is_zero; }" ::"r"(place.line(0) +
                                                                         swizzled(line, piece)),
            "l"(from + offset), "r"(offset + piece * 16), "r"(row_bytes)
            : "memory");
      };
      copy(lane_id() / 8, first_piece);
#pragma unroll 1
      for (int first = 4; first < tile.rows; first += 4)
        copy(first + lane_id() / 8, piece_of(first + lane_id() / 8));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (int line = 32 * i + lane_id(); kIsFp8<Element> && line < tile.rows)
          copy_scale(&shared.row_scales[place.stage][line], scales[i] + step);
      }
      arrive_after_copies(&shared.has_rows[place.stage]);
    }
  }
}

// Adds a stage to the sums of `kRows` rows and a chunk of columns, which wgmma has transposed.
template <class Element, int kRows>
MOE_INLINE void multiply_stage(const Place& place, int chunk, float* sums) {
  // wgmma reads through the async proxy, and cp.async has written through the generic one.
  ptx::fence_proxy_async(ptx::space_shared);
  float product[kRows / 2] = {};
  float* result = kIsFp8<Element> ? product : sums;
  pin<kRows>(result);
  begin_wgmma_group();
  if constexpr (kIsFp8<Element>) {
    wgmma_fp8_step<kRows>(result, place.chunk(chunk), place.line(0));
  } else {
#pragma unroll
    for (int i = 0; i < kDepth<Element> / kWgmmaDepth; ++i) {
      wgmma<Element, false, true, kRows>(result, wgmma_operand<false>(place.chunk(chunk), i),
                                         wgmma_operand<true>(place.line(0), i));
    }
  }
  end_wgmma_group();
  wait_for_wgmma_groups<0>();
  pin<kRows>(result);
  if constexpr (kIsFp8<Element>) {
    float of_chunk = place.shared.chunk_scales[place.stage][chunk];
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      float of_row = place.shared.row_scales[place.stage][column_of_pair(i / 2) + i % 2];
      sums[i] = fmaf(of_row * of_chunk, product[i], sums[i]);
    }
  }
}

template <class Element, int kRows>
MOE_INLINE void multiply_tile(Place& place, const SmallMatmul& matmul, int chunk, float* sums) {
  bool has_chunk = chunk < matmul.chunks;
#pragma unroll 1
  for (int steps = matmul.steps; steps > 0; --steps, place.advance()) {
    place.wait_for_weights();
    place.wait_for_rows();
    if (has_chunk) multiply_stage<Element, kRows>(place, chunk, sums);
    __syncwarp();  // All lanes have read the tile and the scales.
    if (is_elected()) ptx::mbarrier_arrive(&place.shared.is_empty[place.stage]);
  }
}

template <class Element>
MOE_INLINE void consume(Place place, int warp) {
  const SmallMatmuls& both = place.both;
  Shared& shared = place.shared;
  for (;;) {
    place.wait_until_claimed();
    SmallTile tile = shared.tiles[place.stage];
    if (tile.rows == 0) return;
    const SmallMatmul& matmul = tile.matmul(both);
    SmallEpilogue epilogue(both, tile, warp);
    float sums[kStripSums] = {};
    if (tile.rows <= 16) {
      multiply_tile<Element, 16>(place, matmul, warp / 4, sums);
    } else {
      multiply_tile<Element, kChunkLines>(place, matmul, warp / 4, sums);
    }
    epilogue.finish(sums, shared.staging);
    if (!tile.is_down && threadIdx.x == 0) count_stored_tile(both.stored_tiles[tile.run]);
  }
}

template <class Element>
__global__ void __launch_bounds__(kSmallThreads, 1)
    wgmma_small_matmuls(const __grid_constant__ SmallMatmuls both) {
  extern __shared__ __align__(1024) char small_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(small_memory);
  int warp = __shfl_sync(kAllLanes, warp_id(), 0);
  if (threadIdx.x < kMostStages) {
    ptx::mbarrier_init(&shared.is_claimed[threadIdx.x], 1);
    ptx::mbarrier_init(&shared.has_weights[threadIdx.x], 1 + 32 * kIsFp8<Element>);
    ptx::mbarrier_init(&shared.has_rows[threadIdx.x], 32);
    ptx::mbarrier_init(&shared.is_empty[threadIdx.x], int(kSmallConsumerWarps));
    ptx::fence_proxy_async(ptx::space_shared);
  }
  if (warp == kWeightsWarp && lane_id() <= both.up.projections) {
    auto* map = lane_id() == 0 ? both.down.weights : both.up.weights + lane_id() - 1;
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
  }
  wait_for_earlier_kernels();
  allow_next_launch();
  int ticket = warp == kWeightsWarp ? draw_ticket(both) : 0, runs = list_runs(both, shared);
  if (warp == kWeightsWarp) {
    load_weights<Element>({both, shared}, runs, ticket);
  } else if (warp == kRowsWarp) {
    load_rows<Element>({both, shared});
  } else {
    consume<Element>({both, shared}, warp);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

int run_rows(const GroupedMatmul& up) {
  return std::min(round_up(up.tokens, kPassRows), kChunkLines);
}

// Wide tiles read the memory in long runs, which is quicker. But an SM reads at most about twice
// its share of the memory's rate, so there must be tiles for most of them.
SmallMatmul describe(const GroupedMatmul& matmul, int sms) {
  bool is_fp8 = matmul.input_scales;
  int value_bytes = is_fp8 ? 1 : 2, groups = matmul.groups();
  SmallMatmul own{};
  for (int i = 0; i < matmul.projections; ++i) {
    Matrices weights{matmul.members[0].weights[i], groups, matmul.input_width, matmul.output_width};
    if (is_fp8) std::swap(weights.height, weights.width);
    own.weights[i] = describe_to_tma(weights, /*is_weights=*/true, kChunkLines, value_bytes);
    own.weight_scales[i] = matmul.weight_scales[i];
    own.biases[i] = matmul.biases[i];
  }
  own.inputs = matmul.inputs;
  own.input_scales = matmul.input_scales;
  own.results = matmul.activated ? matmul.activated : matmul.outputs[0];
  own.result_scales = matmul.activated_scales;
  own.input_row_bytes = matmul.input_width * value_bytes;
  own.output_width = matmul.output_width;
  own.projections = matmul.projections;
  own.steps = ceil_div(own.input_row_bytes, kSwizzleBytes);

  double used_groups = groups * -std::expm1(-double(matmul.expected_rows) / groups);
  int narrowest = matmul.activated_scales ? kFp8Block : kChunkColumns;
  own.tile_columns = kMostColumnChunks * kChunkColumns / matmul.projections;
  while (own.tile_columns > narrowest &&
         used_groups * ceil_div(own.output_width, own.tile_columns) < 0.6 * sms)
    own.tile_columns /= 2;
  own.chunks = matmul.projections * own.tile_columns / kChunkColumns;
  own.tiles_across = ceil_div(own.output_width, own.tile_columns);
  return own;
}

}  // namespace

// A group with more rows than a run reads its weights again for each.
bool suits_one_kernel(const ForwardPass& pass) {
  constexpr int kMostMeanRows = 40;
  const GroupedMatmul& up = pass.up;
  int most_runs = std::min(up.groups(), up.rows) + up.rows / run_rows(up);
  int64_t most_tiles =
      most_runs * ceil_div<int64_t>(up.input_width + up.output_width, kChunkColumns);
  return up.members.size() == 1 && !up.narrow && !pass.down.narrow &&
         up.rows <= kMostSmallChoices && most_runs <= kMostRuns && most_tiles < 1 << 19 &&
         up.expected_rows <= kMostMeanRows * up.groups();
}

void launch_in_one_kernel(const ForwardPass& pass, cudaStream_t stream) {
  const GroupedMatmul& up = pass.up;
  int sms = up.sms ? up.sms : prepare_current_device().sms;
  SmallMatmuls both{describe(up, sms), describe(pass.down, sms), up.type,
                    up.activation,     up.group_sizes,           up.groups(),
                    up.input_tokens,   up.row_weights,           run_rows(up)};
  both.stage_bytes =
      both.run_rows * kSwizzleBytes + std::max(both.up.chunks, both.down.chunks) * kChunkBytes;
  both.stages = std::min(kRingBytes / both.stage_bytes, kMostStages);
  both.tile_counter = pass.counters;
  both.stored_tiles = pass.counters + 1;
  for (SmallMatmul* own : {&both.up, &both.down})
    own->most_in_flight = std::min(kMostChunksInFlight / own->chunks, both.stages);
  auto kernel = up.input_scales ? preloaded<wgmma_small_matmuls<Fp8>, KernelKind::kHopperOnly>
                : up.type == FloatType::kFloat16
                    ? preloaded<wgmma_small_matmuls<__half>, KernelKind::kHopperOnly>
                    : preloaded<wgmma_small_matmuls<__nv_bfloat16>, KernelKind::kHopperOnly>;
  launch_kernel(kernel, sms, kSmallThreads, sizeof(Shared), stream, /*starts_early=*/true, both);
}

}  // namespace moe::mma
