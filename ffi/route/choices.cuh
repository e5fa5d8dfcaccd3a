// The entries of a placement, as the lanes of a warp hold them.
#pragma once

#include "base/threads.cuh"
#include "route/placement.h"

namespace moe {

// One lane's entry of a placement.
struct Choice {
  int rank = -1;
  int row = -1;

  // A Route is the user's data, so it may hold anything.
  __device__ bool moves(const Placement& placement, int ranks) const {
    return unsigned(rank) < unsigned(ranks) && unsigned(row) < unsigned(placement.layout.rows);
  }
};

// Lane j gets choice j of one of this rank's tokens.
MOE_INLINE Choice load_choice(const Placement& placement, int token) {
  if (lane_id() >= placement.top_k) return {};
  int index = token * placement.top_k + lane_id();
  return {placement.ranks[index], placement.rows[index]};
}

// Returns the lanes with a choice of the same token and rank as this lane's, itself included, or 0
// if it does not move. The first of those duplicates is their leader: only its row crosses a link.
MOE_INLINE unsigned find_duplicates(bool moves, int rank, int token = 0) {
  unsigned same = __match_any_sync(kAllLanes, moves ? token * kMaxRanks + rank : -1);
  return moves ? same : 0;
}

MOE_INLINE bool is_leader(unsigned duplicates) { return first_lane(duplicates) == lane_id(); }

// How many of `leaders`, whose ranks all differ, have a rank below this lane's.
MOE_INLINE int count_lower_ranks(unsigned leaders, int rank, int ranks) {
  int lower = 0;
#pragma unroll 1
  for (int first = 0; first < ranks; first += 32) {
    unsigned bit = rank - first;
    unsigned present = __reduce_or_sync(kAllLanes, among(leaders) && bit < 32 ? 1u << bit : 0);
    lower += rank < first ? 0 : __popc(bit < 32 ? present & ((1u << bit) - 1) : present);
  }
  return lower;
}

// A batch is as many whole tokens as a warp has lanes for, with a choice in each lane.
struct TokenBatch {
  int tokens;
  int token_of_lane;  // `tokens` in the lanes that are left over.

  __device__ explicit TokenBatch(int top_k)
      : tokens(small_quotient(32, top_k)), token_of_lane(small_quotient(lane_id(), top_k)) {}

  __device__ static unsigned lanes_of(int token, int top_k) {
    return kAllLanes >> (32 - top_k) << (token * top_k);
  }

  __device__ bool holds_choice(int first_token, int end_token) const {
    return token_of_lane < min(tokens, end_token - first_token);
  }
};

// A token of some rank that has rows on this one.
template <class Weight>
struct Arrival {
  int source;
  int token;
  unsigned duplicates;  // The lanes that hold its choices, in their order.
  // These differ from lane to lane.
  int choice_index;
  int row;
  Weight weight;
};

}  // namespace moe
