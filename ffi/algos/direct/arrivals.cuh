// What the calls of `direct` have in common. A rank finds its arrivals, the tokens that come to it,
// by reading its peers' placements in place. So it keeps no copy that could disagree with the
// sender's.
#pragma once

#include "algos/call_builder.cuh"
#include "route/choices.cuh"
#include "sched/tasks.cuh"

namespace moe::direct {

enum PlacementBuffer { kRanksBuffer, kRowsBuffer, kFirstFreeBuffer };

// Another block pays for its flags and tickets only if it gets about 32 KiB to move.
inline int blocks_for(const Caller& caller, int64_t bytes) {
  return std::clamp<int64_t>(ceil_div<int64_t>(bytes, 32 * 1024), 1, caller.self.max_blocks);
}

// Shares the placement and chooses the number of blocks. `row_bytes` is all that a token carries.
inline CallBuilder start_call(const Caller& caller, CallKind kind, const Placement& placement,
                              int64_t row_bytes) {
  constexpr int64_t kBytesPerChoice = 64;  // What routing a choice costs, as bytes moved.
  CallBuilder builder(caller, kind, placement);
  int64_t choices = int64_t{placement.tokens} * placement.top_k;
  bool zeroes_rows = kind != CallKind::kCombine && placement.layout.zero_padding;
  int64_t rows = zeroes_rows ? std::max<int64_t>(choices, placement.layout.rows) : choices;
  builder.blocks = blocks_for(caller, rows * row_bytes + choices * kBytesPerChoice);
  builder.share(kRanksBuffer, placement.ranks);
  builder.share(kRowsBuffer, placement.rows);
  return builder;
}

constexpr int kNoWeights = -1;

// What is read of a peer's choice: its rank, its row, and its weight if it has one.
template <class Weight>
MOE_INLINE int entry_bytes(int weights_buffer) {
  return sizeof(Choice) + (weights_buffer != kNoWeights) * sizeof(Weight);
}

MOE_INLINE int arrival_batches(const Comm& comm, const Placement& placement) {
  return comm.size() * ceil_quotient(placement.tokens, small_quotient(32, placement.top_k));
}

// Calls `use(arrival, span)`, a warp at a time, for one work item's part of the tokens that have at
// least `min_rows` rows on this rank. A task is one span of one batch of one source's tokens.
template <class Weight, class Use>
MOE_INLINE void for_each_arrival(const Comm& comm, const Placement& placement, int item, int spans,
                                 int weights_buffer, int min_rows, Use use) {
  struct Fetched {
    Choice choice;
    Weight weight = 1;
    int source, first_token;
  };
  TokenBatch batch(placement.top_k);
  Range own = Range{0, arrival_batches(comm, placement) * spans}.part(item, work_items());
  auto fetch = [&](int task) {
    // Sources take turns, starting from a different one on each rank, to keep all links busy.
    int turn = quotient(task, spans), round = quotient(turn, comm.size());
    Fetched fetched;
    fetched.source = turn - round * comm.size() + comm.rank();
    if (fetched.source >= comm.size()) fetched.source -= comm.size();
    fetched.first_token = round * batch.tokens;
    if (batch.holds_choice(fetched.first_token, placement.tokens)) {
      int index = fetched.first_token * placement.top_k + lane_id();
      pace_entries(comm.self(), Direction::kIn, fetched.source,
                   entry_bytes<Weight>(weights_buffer));
      fetched.choice = {comm.peer_buffer<int>(kRanksBuffer, fetched.source)[index],
                        comm.peer_buffer<int>(kRowsBuffer, fetched.source)[index]};
      if (weights_buffer != kNoWeights)
        fetched.weight = comm.peer_buffer<Weight>(weights_buffer, fetched.source)[index];
    }
    return fetched;
  };
  auto work = [&](int task, const Fetched& fetched) {
    const Choice& choice = fetched.choice;
    bool here = choice.rank == comm.rank() && choice.moves(placement, comm.size());
    unsigned duplicates = find_duplicates(here, 0, batch.token_of_lane);
    unsigned leaders =
        __ballot_sync(kAllLanes, is_leader(duplicates) && __popc(duplicates) >= min_rows);
    for_each_lane(leaders, [&](int leader) {
      int token = fetched.first_token + __shfl_sync(kAllLanes, batch.token_of_lane, leader);
      use(Arrival<Weight>{fetched.source, token, __shfl_sync(kAllLanes, duplicates, leader),
                          fetched.first_token * placement.top_k + lane_id(), choice.row,
                          fetched.weight},
          task - quotient(task, spans) * spans);
    });
  };
  for_each_task(Tasks::drawn_in_block(own), fetch, work, [] { return true; });
}

}  // namespace moe::direct
