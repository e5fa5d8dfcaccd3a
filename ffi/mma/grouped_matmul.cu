// The host's half of a grouped matmul: the size of its tiles, its grid and its kernel.
#include <cmath>

#include "mma/problem.h"

namespace moe::mma {
namespace {

constexpr int kSmallestSharedBytes = 99 * 1024;
// An SM of an H100 loads a chunk in about this time, and a step takes as long as its loads.
constexpr double kChunkNs = 140;
// From this time on, clearing a counter for the tiles costs less than an uneven end would.
constexpr double kCountedNs = 50'000;

struct Tiling {
  int row_chunks;
  int column_chunks;
  double tiles;
  double nanoseconds;
};

// In a graph, a memset between two kernels takes 3 us longer than this.
__global__ void clear(int32_t* counters, int count, uint32_t* window_counts) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  if (window_counts && threadIdx.x < kRowWindows) window_counts[threadIdx.x] = 0;
}

// With two projections in the result, a tile has the same columns of both.
int projections_in_result(const GroupedMatmul& matmul) {
  return matmul.result == MatmulResult::kInputs ? 1 : matmul.projections;
}

// The columns of a tile come in multiples of so many chunks.
int chunks_at_a_time(const GroupedMatmul& matmul) {
  return projections_in_result(matmul) * (matmul.weight_scales[0] ? kHalfChunks : 1);
}

int result_chunks(const GroupedMatmul& matmul) {
  int width = matmul.result == MatmulResult::kInputs ? matmul.input_width : matmul.output_width;
  return round_up(projections_in_result(matmul) * ceil_div(width, kChunkColumns),
                  chunks_at_a_time(matmul));
}

int depth_of(FloatType type) {
  return type == FloatType::kFloat32 ? kDepth<float> : kDepth<__half>;
}

// The sizes of the groups are on the device, so this takes `rows` to be spread over them at random.
Tiling estimate(const GroupedMatmul& matmul, double rows, int row_chunks, int column_chunks,
                int sms) {
  double groups = matmul.groups(), tile_rows = row_chunks * kChunkLines;
  double used_groups = groups * -std::expm1(-rows / groups), tiles_down, depth;
  if (matmul.result == MatmulResult::kWeights) {
    tiles_down = used_groups * std::ceil(matmul.input_width / tile_rows);
    depth = rows / used_groups;
  } else {
    tiles_down = std::max(used_groups, rows / tile_rows + (groups > 1 ? used_groups / 2 : 0));
    depth = matmul.depth();
  }
  int across = ceil_div(result_chunks(matmul), column_chunks);
  double tiles = tiles_down * across;
  double steps = std::ceil(depth / (matmul.input_scales ? kDepth<Fp8> : depth_of(matmul.type)));
  // The last tile across may be narrower, which counts only where others fill the time it leaves.
  double mean_chunks = row_chunks + double(result_chunks(matmul)) / across;
  double chunks = row_chunks + column_chunks + (std::ceil(tiles / sms) - 1) * mean_chunks;
  return {row_chunks, column_chunks, tiles, chunks * steps * kChunkNs};
}

// Large tiles load the least for their arithmetic, but small ones may keep more SMs busy.
Tiling choose_tiling(const GroupedMatmul& matmul, int sms) {
  int rows = std::clamp(matmul.expected_rows, 1, matmul.rows), unit = chunks_at_a_time(matmul);
  bool is_low = matmul.result == MatmulResult::kWeights
                    ? matmul.input_width <= kChunkLines
                    : rows <= kChunkLines || rows <= int64_t(matmul.groups()) * kChunkLines / 4;
  int row_chunks = is_low ? 1 : kMostRowChunks;
  Tiling best{0, 0, 0, INFINITY};
  for (int chunks = std::min(kMostColumnChunks, result_chunks(matmul)); chunks > 0;
       chunks -= unit) {
    Tiling tiling = estimate(matmul, rows, row_chunks, chunks, sms);
    if (tiling.nanoseconds < best.nanoseconds) best = tiling;
  }
  return best;
}

// All but the weights and the schedule.
Problem describe(const GroupedMatmul& matmul) {
  Problem problem{};
  problem.group_sizes = matmul.group_sizes;
  problem.rows = matmul.rows;
  problem.input_width = matmul.input_width;
  problem.output_width = matmul.output_width;
  problem.projections = matmul.projections;
  problem.row_tokens = matmul.input_tokens ? matmul.input_tokens : matmul.output_tokens;
  problem.tokens = matmul.tokens;
  problem.gathers_right = matmul.result == MatmulResult::kWeights && matmul.output_tokens;
  problem.gathers_left = problem.row_tokens && !problem.gathers_right;
  problem.activation = matmul.activation;
  problem.row_weights = matmul.row_weights;
  problem.dots = matmul.dots;
  problem.allows_tf32 = matmul.allows_tf32;
  problem.result_chunks = result_chunks(matmul);
  problem.beside = matmul.beside;
  problem.type = matmul.type;
  problem.input_scales = matmul.input_scales;
  problem.activated_scales = matmul.activated_scales;

  auto rows_of = [&](char* data, int width, bool is_gathered = false) {
    return Matrices{data, 1, is_gathered ? matmul.tokens : matmul.rows, width};
  };
  problem.arrays[kInputs] = rows_of(matmul.inputs, matmul.input_width, matmul.input_tokens);
  // Codes are stored in pairs, as if they were 16-bit floats.
  problem.arrays[kActivated] =
      rows_of(matmul.activated, matmul.output_width / (matmul.activated_scales ? 2 : 1));
  problem.arrays[kNarrow] = rows_of(matmul.narrow, matmul.adapter_width);
  problem.adapter_steps = ceil_div(matmul.adapter_width, depth_of(matmul.type));
  problem.adds_to_outputs = matmul.adds_to_outputs;
  auto of_adapter = [&](char* data, bool faces_outputs) {
    return faces_outputs
               ? Matrices{data, matmul.groups(), matmul.adapter_width, matmul.output_width}
               : Matrices{data, matmul.groups(), matmul.input_width, matmul.adapter_width};
  };
  bool gives_outputs = matmul.result == MatmulResult::kOutputs;
  problem.arrays[kNarrowing] = of_adapter(matmul.narrowing, !gives_outputs);
  for (int i = 0; i < kMostProjections; ++i) {
    problem.arrays[kAdapters + i] = of_adapter(matmul.adapters[i], gives_outputs);
    problem.biases[i] = matmul.biases[i];
    problem.weight_scales[i] = matmul.weight_scales[i];
    problem.arrays[kOutputs + i] =
        rows_of(matmul.outputs[i], matmul.output_width, matmul.output_tokens);
    problem.arrays[kHidden + i] = rows_of(matmul.hidden[i], matmul.input_width);
    problem.arrays[kHiddenGradients + i] = rows_of(matmul.hidden_gradients[i], matmul.input_width);
  }
  return problem;
}

// Gives the problem the members from `first` on that one launch can take.
void take_members(Problem& problem, const GroupedMatmul& matmul, size_t first) {
  problem.first_group = problem.end_group;
  problem.second_member_group = problem.first_group + matmul.members[first].groups;
  int height = matmul.input_width, width = matmul.output_width;
  if (matmul.weight_scales[0]) std::swap(height, width);
  for (size_t i = 0; i < kMembersPerLaunch; ++i) {
    auto member =
        first + i < matmul.members.size() ? matmul.members[first + i] : GroupedMatmul::Member{};
    problem.end_group += member.groups;
    for (int projection = 0; projection < kMostProjections; ++projection) {
      problem.arrays[kWeights + i * kMostProjections + projection] = {member.weights[projection],
                                                                      member.groups, height, width};
    }
  }
  bool is_last = first + kMembersPerLaunch >= matmul.members.size();
  problem.zeroes_unused_rows =
      is_last && matmul.zeroes_unused_rows && matmul.result != MatmulResult::kWeights;
  bool skips_spares = is_last && !matmul.zeroes_empty_spares;
  problem.first_spare_group = problem.end_group - (skips_spares ? matmul.members.back().groups : 0);
}

}  // namespace

void clear_counters(const GroupedMatmul& matmul, uint32_t* window_counts, cudaStream_t stream) {
  constexpr int kClearingThreads = 128;
  preloaded<clear, KernelKind::kLocal>
      <<<1, kClearingThreads, 0, stream>>>(matmul.tile_counter, matmul.counters(), window_counts);
  check(cudaGetLastError(), "launching a kernel");
}

bool takes_wgmma(const GroupedMatmul& matmul) {
  bool has_instruction = matmul.input_scales || matmul.type != FloatType::kFloat32;
  return prepare_current_device().has_hopper_kernels && matmul.kernels == MatmulKernels::kFastest &&
         has_instruction;
}

void launch_whole(const GroupedMatmul& matmul, cudaStream_t stream) {
  const PreparedDevice& device = prepare_current_device();
  int sms = matmul.sms ? matmul.sms : device.sms;
  Tiling tiling = choose_tiling(matmul, sms);
  Problem problem = describe(matmul);
  problem.row_chunks = tiling.row_chunks;
  problem.column_chunks = tiling.column_chunks;
  if (matmul.narrowing)
    problem.narrowing_tiles = ceil_div(matmul.adapter_width, tiling.column_chunks * kChunkColumns);
  problem.tiles_across =
      problem.narrowing_tiles + ceil_div(problem.result_chunks, tiling.column_chunks);
  // The tiles that run at one time load the least if they form a square, and are twice as wide as
  // they are high.
  problem.band_shift = std::log2(2 * sms) / 2;
  problem.stage_chunks = tiling.row_chunks + tiling.column_chunks;

  // Brief blocks follow one another on each shared SM. The GPU starts them as SMs become free, and
  // a call that is waiting goes first. The last ones stay, in case the estimate was too low.
  int shared_sms = matmul.tile_counter ? std::min(matmul.shared_sms, sms / 2) : 0;
  int brief_blocks = shared_sms * int(std::min(tiling.nanoseconds / kBriefNs, 1e4));
  problem.first_brief_block = sms - shared_sms;
  problem.end_brief_block = problem.first_brief_block + brief_blocks;
  // Some blocks of a matmul that comes second start late, and must find their tiles taken. And a
  // tile may wait for narrow rows only if the block that has those is running.
  if (tiling.nanoseconds > kCountedNs || matmul.beside.is_second || matmul.narrowing)
    problem.tile_counter = matmul.tile_counter;
  bool acts_as_smallest_gpu = matmul.kernels == MatmulKernels::kMmaSyncSmall;
  Launch launch{matmul.result, sms + brief_blocks,
                acts_as_smallest_gpu ? kSmallestSharedBytes : device.shared_bytes,
                /*widens_codes=*/acts_as_smallest_gpu, stream};

  auto launch_kernel = matmul.input_scales ? launch_fp8_with_mma_sync : launch_with_mma_sync;
#ifdef MOE_HAS_WGMMA
  if (takes_wgmma(matmul)) {
    launch_kernel = matmul.input_scales       ? launch_fp8_with_wgmma
                    : matmul.weight_scales[0] ? launch_widening_with_wgmma
                                              : launch_with_wgmma;
  }
#endif
  for (size_t first = 0; first < matmul.members.size(); first += kMembersPerLaunch) {
    take_members(problem, matmul, first);
    if (problem.tile_counter && !matmul.beside.has_exchange)
      clear_counters(matmul, nullptr, stream);
    launch_kernel(problem, launch);
    check(cudaGetLastError(), "launching a matmul");
  }
}

}  // namespace moe::mma
