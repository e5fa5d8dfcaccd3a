// The facts that Python shares with the kernels. `make format` translates them into
// jax_moe_comm/_base/constants.py, so keep to constants, enums and functions of one expression.
#pragma once

#include "base/common.h"

namespace moe {

constexpr int kMaxRanks = 256;
constexpr int kMaxTopK = 32;  // A warp holds a token's choices, one to a lane.
constexpr int kMaxExperts = 4096;
constexpr int kMaxFields = 16;  // The arrays that one call can move.

enum class Transport : int32_t { kDirect, kStream };
// Stored routes hold these values, so they must never change.
enum class LayoutKind : int32_t { kRagged, kPerExpert, kPerRank };
enum class FloatType : uint8_t { kBfloat16, kFloat16, kFloat32, kFloat64 };
enum class Wire : uint8_t { kPlain, kFp8, kNvfp4 };
// In place of a field's wire: it travels as fp8, and its two results are the codes and the scales.
constexpr int kKeptFp8 = 3;
// Where tests can delay a warp: see comm/fault_injection.cuh.
enum class DelayPoint {
  kBeforeWork,
  kInHandshake,
  kAfterHandshake,
  kBeforeBarrier,
  kInFifoStep,
  kBeforeSignal,    // Before each flag that goes to another rank, which imitates a link's latency.
  kBeforeTickets,   // As each block but the first starts, so that the first takes their work items.
  kInFlaggedStore,  // Between the parts of a flagged word or a line, which a link may tear.
  kBeforeArrival,   // Before a fused call copies tokens that its matmul is waiting for.
  kBeforeLending,   // Before it lends weights.
  kBeforeTiles,     // Before a matmul starts on rows that a fused call is waiting for.
};
// Which calls of `direct` take the low-latency algorithm. Only tests and benchmarks change it.
enum class LowLatency : uint8_t { kBySize, kNever, kWhereItFits };

// Which array a grouped matmul computes from the other two: see mma/calls.h.
enum class MatmulResult : int32_t { kInputs, kWeights, kOutputs };
enum class ActivationKind : int32_t {
  kNone,
  kSwiglu,
  kClampedSwiglu,
  kSquaredRelu,
  kLimitedSwiglu,
  kLimitedSilu,
  kGeglu,
  kTanhGeglu,
};
// What each buffer of a grouped matmul's custom call is, by the names in mma/calls.h.
enum class MatmulRole : int32_t {
  kGroupSizes,
  kInputs,
  kWeights,
  kOutputs,
  kInputTokens,
  kOutputTokens,
  kBiases,
  kActivated,
  kHidden,
  kRowWeights,
  kHiddenGradients,
  kDots,
  kTileCounter,
  kWeightScales,
  kInputScales,
  kActivatedScales,
  kNarrow,
  kAdapters,
  kNarrowing,
};
// Which matmul kernels run. Tests ask for those of other GPUs, and for the 99 KiB of shared memory
// that the smallest of them have.
enum class MatmulKernels : int32_t { kFastest, kMmaSync, kMmaSyncSmall };
constexpr int kMatmulWidthMultiple = 8;  // Rows are copied 16 bytes at a time.
constexpr int kFp8WidthMultiple = 16;
constexpr int kChunkColumns = 64;  // A matmul's tiles are made of chunks of this width.
constexpr int kSortRuns = 128;     // Choices are sorted in at most so many runs.

// What each buffer is that a forward pass has beside those of its matmuls: see xla/pass_frame.cc.
enum class PassRole : int32_t {
  kRouterInputs,
  kRouter,
  kRouterBias,
  kSelectionBias,
  kIsReal,
  kReplayedIds,
  kSlotExperts,
  kPartialLogits,
  kCountdowns,
  kLogits,
  kExpertIds,
  kSlotIds,
  kWeights,
  kTokens,
  kCodes,
  kScales,
  kArrivedIds,
  kArrivedWeights,
  kPayload,
  kArrivedPayload,
  kGroupSizes,
  kChoiceRows,
  kRowChoices,
  kRowTokens,
  kRowWeights,
  kRunCounts,
  kCounters,
  kTerms,
  kTermWeights,
  kSums,
};
enum class RouterScore : int32_t { kSoftmax, kSigmoid, kSqrtSoftplus };
// A small batch has at most so many tokens on a rank. One kernel routes them and sorts their
// choices, if its router has at most so many columns and groups.
constexpr int kMostSmallTokens = 128;
constexpr int kMostRouterColumns = 1024;
constexpr int kMostRouterGroups = 32;
// A block multiplies so many tokens by so many rows of the router's matrix at a time.
constexpr int kRouterTokens = 8;
constexpr int kRouterRows = 512;
constexpr int kPassCounters = 1024;  // For the kernel that has both of a small batch's matmuls.

// A rank's room for the messages of one low-latency call. A long message holds so many bytes of a
// row, and takes so many with its flags.
constexpr int kCellsBytes = 8 * 1024 * 1024;
constexpr int kLongMessageBytes = 1792;
constexpr int kLongCellBytes = 2048;
// The most choices of a whole group that a small batch may have. Each block keeps them all.
constexpr int kMostSmallChoices = 16 * 1024;
// The most words in the header of a low-latency call.
constexpr int kMaxBodyWords = kMaxExperts / 2;

// What a fused call hides behind its matmul: see algos/calls.h.
enum class FusedExchange : int32_t { kFetch, kSendSums, kLending };
constexpr int kRowWindows = 32;  // The two count their progress in so many integers.
// From this inner width on, the gradient of `down` takes as long as the tokens take on NVLink.
constexpr int kInnerWidthThatHidesSums = 1024;

// Marks faulty indices in a placement. As the first of `filled`, it makes every call along the
// placement fail. On `xla`, it is also the row of a choice that found no room although all of them
// had to fit.
constexpr int kFaulty = -2;
// Each area of a call's scratch buffer starts at a multiple of this.
constexpr int kScratchAlignment = 256;

// So many values share a scale on the wire.
constexpr int kFp8Block = 128;
constexpr int kNvfp4Block = 16;

// The room in scratch memory for so many quantised values of a row, on either wire. It leaves gaps,
// so that a row can be cut after any fp8 block and each part still has room for its scales.
MOE_HOST_DEVICE int64_t packed_room(uint64_t values) {
  return (values + kFp8Block - 1) / kFp8Block * (kFp8Block + 16);
}

// Whether to expect duplicates: several rows of a token on one rank. A rank with one expert has
// them only where a token repeats an id, which top-k never does, so those rows each cross the link.
MOE_HOST_DEVICE bool expects_duplicates(int top_k, LayoutKind layout, int groups,
                                        bool is_collective) {
  return top_k > 1 && layout != LayoutKind::kPerRank && (groups > 1 || is_collective);
}

// Whether a `direct` combine stages sums in scratch memory, and how many a token can have.
MOE_HOST_DEVICE bool stages_sums(bool has_duplicates, Wire wire) {
  return has_duplicates || wire != Wire::kPlain;
}
MOE_HOST_DEVICE int staging_rows(int top_k, int ranks) { return top_k < ranks ? top_k : ranks; }
// The scratch memory for one token's sums, in rows of so many bytes and values.
MOE_HOST_DEVICE int64_t staged_token_bytes(int64_t bytes, int64_t values, Wire wire, int rows) {
  return wire == Wire::kPlain ? rows * bytes : rows * packed_room(values);
}

// A combine whose sums need this much scratch memory takes its tokens in several kernels. This is
// how many each of those takes, if one token's sums need `token_bytes`.
constexpr int kLargestStagingBytes = 512 * 1024 * 1024;
MOE_HOST_DEVICE int staged_tokens(int tokens, int64_t token_bytes) {
  return (tokens - 1) / (tokens * token_bytes / kLargestStagingBytes + 1) + 1;
}

}  // namespace moe
