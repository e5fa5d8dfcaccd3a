// One launch of a grouped matmul, as its kernel sees it.
//
// A block computes one tile of the result after another, in steps along the contracted dimension.
// A step's operands come in chunks of 64 lines of 128 bytes. The left operand has a chunk for each
// 64 rows of the tile, and the right one for each 64 columns. With two projections in the result,
// the chunks of the columns alternate between them, so that a thread has both the gate and up.
// In fp8, a step is one block of scales deep, and the columns come in halves of two chunks, each
// one block wide. With two projections, the first half is the gate and the second is up.
//
// An adapter's narrow rows may have tiles too, which come before the other tiles of the same rows.
// Those wait for them only before their last steps, which add the adapter's product.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "base/kernels.h"
#include "mma/activation.h"

namespace moe::mma {

constexpr int kChunkLines = kChunkColumns;
constexpr int kSwizzleBytes = 128;
constexpr int kChunkBytes = kChunkLines * kSwizzleBytes;
constexpr int kMostRowChunks = 2;
constexpr int kMostColumnChunks = 4;
constexpr int kMembersPerLaunch = 2;
// A brief block takes no further tile after this time, and so frees its SM.
constexpr int kBriefNs = 100'000;

// Indices of Problem::arrays. A projection's number is added to all but kInputs, kNarrowing,
// kNarrow and kActivated.
enum Slot : int {
  kInputs,
  kOutputs,
  kWeights = kOutputs + kMostProjections,  // The projections of one member, and then of the next.
  kAdapters = kWeights + kMembersPerLaunch * kMostProjections,
  kNarrowing = kAdapters + kMostProjections,
  kNarrow,
  kActivated,
  kHidden,
  kHiddenGradients = kHidden + kMostProjections,
  kSlots = kHiddenGradients + kMostProjections,
};

struct Matrices {
  char* data;
  int count;
  int height;
  int width;
};

// Members that have the name of one in GroupedMatmul mean the same.
struct Problem {
  Matrices arrays[kSlots];
  const int32_t* group_sizes;
  int rows;
  int input_width;
  int output_width;
  int projections;

  // This launch has the groups from `first_group` to `end_group`, of one or two members.
  int first_group;
  int second_member_group;
  int end_group;
  int first_spare_group;  // From this group on, weights are written only if the group has rows.
  bool zeroes_unused_rows;

  const int32_t* row_tokens;
  int tokens;
  bool gathers_left;
  bool gathers_right;

  const char* biases[kMostProjections];
  KernelActivation activation;
  const float* row_weights;
  float* dots;
  bool allows_tf32;
  FloatType type;
  const float* weight_scales[kMostProjections];
  const float* input_scales;
  float* activated_scales;
  bool adds_to_outputs;

  int adapter_steps;  // They follow those of a tile that has any.
  int row_chunks;     // The height of a whole tile.
  int column_chunks;  // Its width, over all projections.
  int result_chunks;  // The width of the result, over all projections.
  int tiles_across;
  int narrowing_tiles;  // So many of those compute narrow rows.
  int band_shift;       // A band of tiles is 2 to this power high.
  int stage_chunks;     // The room for one step in shared memory.
  int stages;
  int32_t* tile_counter;  // If null, each block takes every gridDim.x-th tile.
  // With a counter, the blocks in this range are brief.
  int first_brief_block;
  int end_brief_block;
  Beside beside;
};

using Fp8 = __nv_fp8_e4m3;
template <class Element>
constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;
constexpr int kHalfChunks = kFp8Block / kChunkColumns;

// The contracted dimension is the one that an operand's lines run along, or it is not.
template <MatmulResult kResult>
constexpr bool kIsLeftKMajor = kResult != MatmulResult::kWeights;
template <MatmulResult kResult>
constexpr bool kIsRightKMajor = kResult == MatmulResult::kInputs;

// So many values are contracted in a step.
template <class Element>
constexpr int kDepth = kSwizzleBytes / sizeof(Element);

static_assert(kDepth<Fp8> == kFp8Block);

// Calls `use(Element{})`.
template <class Use>
void with_element(FloatType type, Use use) {
  if (type == FloatType::kBfloat16) return use(__nv_bfloat16{});
  if (type == FloatType::kFloat16) return use(__half{});
  if (type == FloatType::kFloat32) return use(float{});
  throw std::runtime_error("the experts' kernels have no float64");
}

// Calls `use` with `result` as a compile-time constant.
template <class Use>
void with_result(MatmulResult result, Use use) {
  using R = MatmulResult;
  if (result == R::kInputs) return use(std::integral_constant<R, R::kInputs>{});
  if (result == R::kWeights) return use(std::integral_constant<R, R::kWeights>{});
  use(std::integral_constant<R, R::kOutputs>{});
}

struct Launch {
  MatmulResult result;
  int blocks;
  int shared_bytes;   // The most that a block may take.
  bool widens_codes;  // Whether to multiply fp8 as the GPUs do that have no instruction for it.
  cudaStream_t stream;
};

// For what is left of a matmul once in_parts.cu has split off what its kernel cannot do.
void launch_whole(const GroupedMatmul& matmul, cudaStream_t stream);
void launch_quantised_gradient(const GroupedMatmul& matmul, cudaStream_t stream);

// Each chooses the problem's stages by itself.
void launch_with_wgmma(Problem problem, const Launch& launch);
void launch_with_mma_sync(Problem problem, const Launch& launch);
void launch_widening_with_wgmma(Problem problem, const Launch& launch);
void launch_fp8_with_wgmma(Problem problem, const Launch& launch);
void launch_fp8_with_mma_sync(Problem problem, const Launch& launch);

// Both matmuls of a small batch in one kernel, which needs wgmma and a pass that suits it. It may
// start while the kernel before it ends, which must have cleared the pass's counters.
bool suits_one_kernel(const ForwardPass& pass);
void launch_in_one_kernel(const ForwardPass& pass, cudaStream_t stream);

}  // namespace moe::mma
