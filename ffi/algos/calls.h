// The calls between ranks, free of XLA and Python. Each queues one kernel, but for a combine whose
// scratch memory holds only a part of its tokens.
//
// Buffers start at multiples of 16 bytes. On `direct`, peers read or write those marked "shared",
// which must lie in XLA's memory pool. `stream` shares none, and needs no scratch memory.
#pragma once

#include <variant>

#include "comm/workspace.h"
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
  const int32_t* spare_experts;  // [ranks, spare_slots], alike on all ranks; -1 where empty
  int local_experts;
  int spare_slots;
  int64_t expert_bytes;
  FloatType type;
  bool adds_gradients;
  char* own;    // [local_experts]
  char* spare;  // [spare_slots], shared
};

using AnyCall = std::variant<Dispatch, Redispatch, WeightedRedispatch, Combine, Lending>;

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
void launch(const Caller& caller, const Lending& lending);
}  // namespace direct

// For small calls of the `direct` transport. launch() needs a call that fits().
namespace low_latency {
bool fits(const Caller& caller, const Dispatch& dispatch);
bool fits(const Caller& caller, const Combine& combine);
void launch(const Caller& caller, const Dispatch& dispatch);
void launch(const Caller& caller, const Combine& combine);
}  // namespace low_latency

namespace stream {
void launch(const Caller& caller, const Dispatch& dispatch);
void launch(const Caller& caller, const Redispatch& redispatch);
void launch(const Caller& caller, const WeightedRedispatch& redispatch);
void launch(const Caller& caller, const Combine& combine);
inline void launch(const Caller&, const Lending&) {
  throw std::runtime_error("only the direct transport has a kernel that lends experts");
}
}  // namespace stream

}  // namespace moe
