// The experts' work on one rank, free of XLA and Python. None of it involves a peer.
//
// Matrices start at multiples of 16 bytes, and their widths are multiples of kMatmulWidthMultiple.
// No size is 0. Sums are in float32 and in a fixed order, so every run gives the same bits.
#pragma once

#include "comm/row_windows.h"
#include "comm/workspace.h"

namespace moe::mma {

constexpr int kMostProjections = 2;

// A function of one projection, or of two, which are then the gate and up.
struct Activation {
  ActivationKind kind;
  float limit;  // Only the clamped kind has these two.
  float alpha;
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
  // If it has counts, each row of the outputs counts once for each chunk, when it is stored.
  RowWindows stored;
  uint64_t longest_wait_ns;  // For the exchange, which has a shorter deadline of its own.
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
  // its index r, or is zero if that is no token's. Gathered outputs must be of one projection.
  const int32_t* input_tokens;
  const int32_t* output_tokens;
  int tokens;

  // When outputs are computed, each gains its group's bias. With an activation, that of the rounded
  // outputs is stored too, and they themselves may be left out.
  const char* biases[kMostProjections];  // [groups, output_width]
  Activation activation;
  char* activated;  // [rows, output_width]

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
  int32_t* tile_counter;  // Scratch memory for one integer. Beside an exchange it must be zero.
  Beside beside;          // Only if it takes_wgmma().

  int groups() const {
    int sum = 0;
    for (const Member& member : members) sum += member.groups;
    return sum;
  }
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

bool takes_wgmma(const GroupedMatmul& matmul);  // On the current GPU.
void launch(const GroupedMatmul& matmul, cudaStream_t stream);
void launch(const SortChoices& sort, cudaStream_t stream);
void launch(const SumByToken& sum, cudaStream_t stream);

}  // namespace moe::mma
