// The experts' work on one rank, free of XLA and Python. None of it involves a peer.
//
// Matrices start at multiples of 16 bytes, and their widths are multiples of kMatmulWidthMultiple.
// No size is 0. Sums are in float32 and in a fixed order, so every run gives the same bits.
#pragma once

#include <optional>

#include "comm/row_windows.h"
#include "comm/workspace.h"

namespace moe::mma {

constexpr int kMostProjections = 2;

// A function of one projection, or of two, which are then the gate and up.
struct Activation {
  ActivationKind kind;
  float limit;  // For the kinds that clamp.
  float alpha;  // For the sigmoid of kClampedSwiglu and kLimitedSwiglu.

  int projections() const {
    return kind == ActivationKind::kNone ? 0 : kind == ActivationKind::kSquaredRelu ? 1 : 2;
  }
};

// How a matmul shares its GPU with an exchange, whose kernel is next to it in the stream. The one
// that comes first never waits for the other, so both finish even if they run one after the other.
struct Beside {
  bool has_exchange;  // Without one, the rest is unused.
  // Whether the exchange comes first. The matmul then gets its SMs as it ends, and ends after it.
  bool is_second;
  // If it has counts, a tile waits until all windows up to its rows have counted their rows. A
  // tile of the second member also waits for its weights.
  RowWindows arrived;
  // If it has counts, each computed row counts once for each chunk, when it is stored.
  RowWindows stored;
  HostReport* report;  // The exchange's, whose timeout bounds the matmul's waits for it.
  InjectedDelays delays;
};

// One of three kinds of array, computed from the other two for each group of consecutive rows:
//
//     outputs[p] = inputs @ weights[p]
//     inputs     = the sum over p of outputs[p] @ weights[p].T
//     weights[p] = inputs.T @ outputs[p]
//
// `p` counts projections of the same inputs. Pointers that a call has no use for are null.
struct GroupedMatmul {
  // The weights of some consecutive groups.
  struct Member {
    int groups;
    char* weights[kMostProjections];  // [groups, input_width, output_width]
  };

  MatmulResult result;
  FloatType type;
  int rows;
  int input_width;
  int output_width;
  int projections;
  // On the device, for the groups of all members. Negative ones count as 0, and groups are cut off
  // at the last row.
  const int32_t* group_sizes;
  char* inputs;  // [rows, input_width]
  std::vector<Member> members;
  char* outputs[kMostProjections];  // [rows, output_width]

  // A call may have one of these [rows]. That operand then has `tokens` rows, and row r is read at
  // its index r, or is zero if that is no token's, which inputs in fp8 must not have. Gathered
  // outputs must be of one projection.
  const int32_t* input_tokens;
  const int32_t* output_tokens;
  int tokens;

  // When outputs are computed, each is multiplied by its `row_weights`, if there are any, and gains
  // its group's bias. With an activation, that of the rounded outputs is stored too, and they
  // themselves may be left out.
  const char* biases[kMostProjections];  // [groups, output_width]
  Activation activation;
  char* activated;  // [rows, output_width]

  // A low-rank adapter may add to outputs or inputs, before all that is said above and below:
  //
  //     outputs[p] += narrow @ adapters[p]     inputs += narrow @ adapters[0].T
  //
  // With `input_scales`, such a call must store its outputs, and has no `row_weights`.
  char* narrow;  // [rows, adapter_width]
  // [groups, adapter_width, output_width], or else [groups, input_width, adapter_width]
  char* adapters[kMostProjections];
  int adapter_width;
  // With this other matrix of the adapter, the call also computes the narrow rows:
  //
  //     narrow = inputs @ narrowing                narrow = outputs[0] @ narrowing.T
  //
  // So it can start before all of its operand has been fetched. That operand must be gathered, and
  // the call must have no `input_scales`, and no unused rows to zero. The shape is [groups,
  // input_width, adapter_width], or else [groups, adapter_width, output_width].
  char* narrowing;

  // With scales, the weights are e4m3 codes that lie as [groups, output_width, input_width]. Each
  // block of kFp8Block squared has a scale, and those lie as the weights do. Widths of codes are
  // multiples of kFp8WidthMultiple.
  //
  // Outputs are computed from inputs that are codes too, and their activation is stored quantised.
  // Inputs are computed from weights whose values are rounded to `type`. The `a` below is then the
  // quantised activation, whose derivative is that of the exact one, and no rows are zeroed.
  const float* weight_scales[kMostProjections];
  const float* input_scales;  // [rows, blocks of input_width]
  float* activated_scales;    // [rows, blocks of output_width]
  bool adds_to_outputs;       // Whether the product of codes is added to what the outputs hold.

  // When inputs are computed with an activation, the product g is the gradient of a =
  // activation(hidden) for a row of weight 1. It is not stored. With s for the row's weight:
  //
  //     inputs = s * a     hidden_gradients = the gradient of hidden, from s * g     dots = g . a
  char* hidden[kMostProjections];            // [rows, input_width]
  const float* row_weights;                  // [rows]
  char* hidden_gradients[kMostProjections];  // [rows, input_width]
  float* dots;  // [ceil(input_width / kChunkColumns), rows]: a part of the sum for each chunk

  bool zeroes_unused_rows;  // Otherwise, the result's rows past the last group are not written.
  // Otherwise, computed weights are not written for the last member's groups that have no rows. A
  // rank's spare slots are such a member: one that has borrowed an expert always gets rows.
  bool zeroes_empty_spares;
  bool allows_tf32;
  int expected_rows;  // About how many rows are in use, which decides the size of the tiles.
  int sms;            // How many it may use, or 0 for all.
  int shared_sms;     // So many SMs are given up whenever another kernel waits for them.
  MatmulKernels kernels;
  // Scratch memory for counters() integers, which must be zero beside an exchange. Without it, each
  // block has a fixed list of tiles, and no launch clears them.
  int32_t* tile_counter;
  Beside beside;  // Only if it takes_wgmma().

  int groups() const {
    int sum = 0;
    for (const Member& member : members) sum += member.groups;
    return sum;
  }

  // The first hands out the tiles. The others say which narrow rows are stored.
  int counters() const { return narrowing ? most_counters(groups(), rows) : 1; }
  static int most_counters(int groups, int rows) { return 1 + groups + rows / kChunkColumns; }

  // For a call that computes outputs or inputs: how many values are contracted for each of those.
  int depth() const {
    return result == MatmulResult::kOutputs ? input_width : projections * output_width;
  }

  // For a call that computes inputs, or outputs of one projection.
  char* computed_rows() const { return result == MatmulResult::kOutputs ? outputs[0] : inputs; }
};

// Gives each choice a row, in the order of (group, token, choice). An id that is no group's, or a
// choice that finds no room, gets none.
struct SortChoices {
  int tokens;
  int top_k;
  int groups;  // At most kMaxExperts.
  int rows;
  const int32_t* ids;    // [tokens, top_k]
  int32_t* group_sizes;  // [groups]
  int32_t* choice_rows;  // [tokens, top_k]; -1 for none
  int32_t* row_choices;  // [rows], as flat indices of `ids`; -1 for unused rows
  int32_t* row_tokens;   // [rows]; -1 for unused rows
  int32_t* run_counts;   // Scratch memory: [groups, kSortRuns]
  const float* weights;  // [tokens, top_k], or null. Those of the used rows go to the next array.
  float* row_weights;    // [rows]
};

// Adds up each token's rows in the order of its choices, as a rank does in `combine`.
struct SumByToken {
  FloatType type;
  int tokens;
  int top_k;
  int rows;
  int width;
  const char* terms;           // [rows, width]
  const int32_t* choice_rows;  // [tokens, top_k]; anything but a row stands for none
  const float* weights;        // [tokens, top_k], or null for ones
  char* sums;                  // [tokens, width]
};

// Rows as the fp8 wire has them: e4m3 codes, and a scale for each kFp8Block of those.
struct Quantise {
  FloatType type;
  int rows;
  int width;           // A multiple of kFp8WidthMultiple.
  const char* values;  // Null for nothing to do.
  char* codes;
  float* scales;
};

struct FloatArray {
  const char* data;
  FloatType type;
};

// What jax_moe_comm.Router chooses for a small batch. The options have that class's meanings.
struct ChooseExperts {
  int tokens;
  int top_k;
  int hidden;
  int columns;
  FloatArray x;                 // [tokens, hidden]; null if the choices are given
  FloatArray matrix;            // [hidden, columns]
  FloatArray logit_bias;        // [columns], or null
  FloatArray selection_bias;    // [columns], or null
  const bool* is_real;          // [tokens], or null. The other tokens choose nothing.
  const int32_t* replayed_ids;  // [tokens, top_k], or null

  RouterScore score;
  bool selects_by_scores;
  bool normalizes;
  int num_groups;
  int top_groups;
  int scores_per_group;
  float logit_cap;  // 0 for none
  float epsilon;
  float scale;

  // The columns from `experts` on are identity experts, which get no slot. An id that is no
  // column's, or whose expert is in no slot, gets the slot `slots`.
  int experts;
  int slots;
  const int32_t* slot_experts;  // [slots], a plan; null if expert e is in slot e
  int rank;                     // It varies the choice among an expert's slots.

  float* partial_logits;  // Scratch memory: [ceil(hidden / kRouterRows), tokens, columns]
  uint64_t* countdowns;   // Scratch memory: [ceil(tokens / kRouterTokens) + 1]
  float* logits;          // [tokens, columns]
  int32_t* expert_ids;    // [tokens, top_k], like the next two
  int32_t* slot_ids;
  float* weights;
};

// What comes before the matmuls. The first two parts may have nothing to do.
struct Preparation {
  ChooseExperts choose;
  Quantise quantise;
  SortChoices sort;
};

// The experts' forward pass, which keeps nothing for a backward pass. For a small batch, the
// preparation is one kernel, and so are both matmuls wherever that is quicker.
struct ForwardPass {
  bool is_small;
  std::optional<Preparation> preparation;
  GroupedMatmul up;
  GroupedMatmul down;
  std::optional<SumByToken> sum;
  int32_t* counters;  // Scratch memory for a small batch: [kPassCounters]
};

bool takes_wgmma(const GroupedMatmul& matmul);  // On the current GPU.
// One kernel clears the matmul's counters, and any counts of windows that are beside it.
void clear_counters(const GroupedMatmul& matmul, uint32_t* window_counts, cudaStream_t stream);
void launch(const GroupedMatmul& matmul, cudaStream_t stream);
void launch(const SortChoices& sort, cudaStream_t stream);
// If it `starts_early`, the kernel before it may still be writing the terms, but not the tables.
void launch(const SumByToken& sum, cudaStream_t stream, bool starts_early = false);
void launch(const Quantise& quantise, cudaStream_t stream);
void launch(const ForwardPass& pass, cudaStream_t stream);

}  // namespace moe::mma
