// The calls between ranks, free of XLA and Python. Each queues one kernel, but for a fused call,
// and a combine whose scratch memory holds only a part of its tokens.
//
// Buffers start at multiples of 16 bytes. On `direct`, peers read or write those marked "shared",
// which must lie in XLA's memory pool. `stream` shares none, and needs no scratch memory.
#pragma once

#include <variant>

#include "comm/workspace.h"
#include "mma/calls.h"
#include "rows/operands.h"

namespace moe {

// Routes `ids`, which writes the placement, and sends the payload along it.
struct Dispatch : Routing {
  Payload payload;
};

// Sends a payload along the placement of an earlier dispatch.
struct Redispatch {
  Placement placement;
  Payload payload;
};

// Copies each of this rank's experts to the spare slots that name it, on any rank. Or else, adds
// the gradients in those slots to the expert's own, in place. A rank's slots must not repeat an
// expert.
struct Lending {
  static constexpr int kMostMatrices = 3;

  const int32_t* spare_experts;  // [ranks, spare_slots], alike on all ranks; -1 where empty
  int local_experts;
  int spare_slots;
  int matrices;          // How many of an expert's matrices move.
  int64_t expert_bytes;  // In each of them.
  FloatType type;
  bool adds_gradients;
  char* own[kMostMatrices];    // [local_experts]
  char* spare[kMostMatrices];  // [spare_slots], shared
};

// The tokens of all ranks that have rows on this one, and those rows, as mma::SortChoices has them.
struct SortedArrivals {
  int source_tokens;  // On each rank.
  int top_k;
  int count;
  int rows;
  int64_t row_bytes;           // A multiple of 16.
  const int32_t* origins;      // [count]: the token's rank times `source_tokens`, plus its index
  const int32_t* choice_rows;  // [count, top_k]
  const int32_t* row_tokens;   // [rows]
};

// Pulls each arrival from its rank, and lends experts. No rank may borrow an expert of its own.
struct Fetch {
  SortedArrivals arrivals;
  const char* x;  // [source_tokens], shared
  char* arrived;  // [count]
  Lending lending;
  int needed_matrices;  // The matmul reads so many of those, and the rest are for a later one.
};

// Adds up each arrival's rows and sends that sum to the token's rank, which adds those of all
// ranks. The bits are those of mma::SumByToken and then Combine. Every choice that was sent to a
// rank must have a row there, as it has when the ranks are balanced.
struct SendSums {
  SortedArrivals arrivals;
  FloatType type;
  const char* terms;     // [rows]
  const float* weights;  // [count, top_k], or null for ones
  // [source_tokens, top_k]: the rank of each choice that is its token's first there, or else -1.
  const int32_t* ranks;
  char* staging;  // [source_tokens, staging_rows()], shared scratch
  char* out;      // [source_tokens]
};

// An exchange that is hidden behind a matmul. The matmul may read what a Fetch brings, and the
// rows that it computes may be the terms of a SendSums. Otherwise neither may touch what the other
// writes.
struct Fused {
  std::variant<Fetch, SendSums, Lending> exchange;
  mma::GroupedMatmul matmul;  // With at most two members.
  uint32_t* window_counts;    // Scratch memory for kRowWindows integers.
};

// The calls before and after the matmuls of a small batch. Both are in PerRank, and always take the
// low-latency algorithm. The dispatch may send what the preparation chooses and quantises, and the
// preparation sorts the ids that arrive.
struct SmallDispatch {
  mma::Preparation preparation;
  Dispatch dispatch;
};

// The combine's rows are these sums, which are never stored.
struct SmallCombine {
  mma::SumByToken sums;
  Combine combine;
};

using AnyCall = std::variant<Dispatch, Redispatch, WeightedRedispatch, Combine, Lending, Fused,
                             SmallDispatch, SmallCombine>;

struct Caller {
  RankView self;
  const uint32_t* position;  // On the device: this rank's flat index in the running program's mesh.
  uint64_t tag;              // Whatever else the ranks must agree on, such as dtypes.
  cudaStream_t stream;
  Transport transport;
  // The row collective that the call is part of, or balance, or kNone. A failure is reported as
  // that, and such a call never takes the low-latency algorithm.
  CallKind collective;
  const int32_t* refusal = nullptr;  // On the device. The call fails if it is kFaulty.
  int absent_rank = -1;              // A rank that the host has waited for in vain.
};

// Selects the algorithm for a call, and launches its kernel.
void launch(const Caller& caller, const AnyCall& call);
// Fails the group as closed and tells the peers, so that none waits for this rank.
void launch_close(const RankView& self, cudaStream_t stream);

namespace direct {
void launch(const Caller& caller, const Dispatch& dispatch);
void launch(const Caller& caller, const Redispatch& redispatch);
void launch(const Caller& caller, const WeightedRedispatch& redispatch);
void launch(const Caller& caller, const Combine& combine);
void launch(const Caller& caller, const Lending& lending, int most_blocks = kMaxBlocks);
}  // namespace direct

// For the `direct` transport.
namespace fused {
void launch(const Caller& caller, const Fused& call);
}  // namespace fused

// For small calls over peer memory. A dispatch or a combine must be one that fits().
namespace low_latency {
bool fits(const Caller& caller, const Dispatch& dispatch);
bool fits(const Caller& caller, const Combine& combine);
void launch(const Caller& caller, const Dispatch& dispatch);
void launch(const Caller& caller, const Combine& combine);
void launch(const Caller& caller, const SmallDispatch& small);
void launch(const Caller& caller, const SmallCombine& small);
}  // namespace low_latency

namespace stream {
void launch(const Caller& caller, const Dispatch& dispatch);
void launch(const Caller& caller, const Redispatch& redispatch);
void launch(const Caller& caller, const WeightedRedispatch& redispatch);
void launch(const Caller& caller, const Combine& combine);
}  // namespace stream

}  // namespace moe
