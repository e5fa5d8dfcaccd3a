// What routing takes and makes. A choice is one of a token's top_k experts, and a placement says
// which row of which rank each choice goes to. A token's choices that go to one rank are
// duplicates. Buffers marked "shared" are those that peers read or write on the `direct` transport.
#pragma once

#include "base/constants.h"

namespace moe {

// How a rank's received rows are arranged in groups. Ragged has one per local expert, end to end.
// PerExpert gives each of those a fixed capacity, and PerRank has a group per source rank instead.
struct Layout {
  LayoutKind kind;
  int rows;
  int groups;
  int align;
  bool pad_empty;
  bool zero_padding;
  // The user has stated no capacity, so a dispatch fails rather than drop a choice.
  bool must_fit = false;
};

// PerRank lists only a token's first choice on each rank, so it has no duplicates.
struct Placement {
  Layout layout;
  int tokens;
  int top_k;
  int32_t* ranks;   // [tokens, top_k], shared; -1 where nothing moves
  int32_t* rows;    // [tokens, top_k], shared
  int32_t* filled;  // [groups]: how many rows of each of this rank's groups hold a token
  bool expects_duplicates;
};

// The results of routing beside the placement, named as in jax_moe_comm.Route.
struct RouteStatistics {
  int32_t* group_sizes;
  int32_t* expert_counts;
  int32_t* expert_load;
  int32_t* send_counts;
  int32_t* recv_counts;
  bool* kept;
  int32_t* dropped;
  int32_t* invalid;
  int32_t* expert_ids;  // shared; PerRank only
};

struct Routing {
  Placement placement;  // `filled` is one of the statistics.
  int experts;
  int32_t* ids;  // [tokens, top_k]
  RouteStatistics route;
  // If not null, consecutive runs of these lengths go to the experts in turn, and `ids` is scratch
  // memory. Then top_k is 1, the ranks divide the experts, and route.recv_counts is unspecified.
  const int32_t* splits;     // [experts]
  int32_t* received_splits;  // [local experts, ranks]
};

// Decides which ranks borrow which experts in this step. It involves no peer: every rank has the
// same loads, and so decides alike, as does jax_moe_comm/_transports/xla/balance.py.
struct Balance {
  int ranks;
  int experts;
  int spare_slots;
  int choices;
  // Each run of so many ranks is evened out by itself. If that is fewer than all, a rank has as
  // many spare slots as experts, and rows go to other domains only where a domain's ranks have no
  // `room`.
  int domain_size;
  int room;
  const int32_t* ids;          // [choices]
  const int32_t* rows;         // [choices]: where a Ragged layout without drops would put each
  const int32_t* expert_load;  // [experts], over all ranks
  int32_t* slot_ids;           // [choices]
  int32_t* spare_experts;      // [ranks, spare_slots]
};

void launch(const Balance& balance, cudaStream_t stream);

}  // namespace moe
