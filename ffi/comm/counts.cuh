// The counts that ranks swap in a dispatch. They lie in the handshake's message, each with a flag
// of its own, so they can be sent before the handshake or after it.
#pragma once

#include "comm/comm.cuh"

namespace moe {

// The whole warp sends `peer` this rank's number of choices of each expert.
MOE_INLINE void send_expert_counts(const Comm& comm, int peer, const int* counts, int experts) {
  FlaggedWord* pairs = comm.handshake_to(peer).body;
#pragma unroll 2
  for (int i = lane_id(); i * 2 < experts; i += 32)
    comm.send_word(pairs[i], reinterpret_cast<const uint64_t*>(counts)[i]);
}

MOE_INLINE void send_token_count(const Comm& comm, int peer, int count) {
  comm.send_word(comm.handshake_to(peer).token_count, count);
}

MOE_INLINE void send_item_tokens(const Comm& comm, int peer, int item, int count) {
  comm.send_word(comm.outbox(peer).item_tokens[item], count);
}

// A count that this block has waited for, either by its flag or by a handshake that followed it.
MOE_INLINE int expert_count_from(const Comm& comm, int source, int expert) {
  auto& pair = comm.handshake_from(source).body[expert >> 1];
  return *(expert & 1 ? &pair.high : &pair.low);
}

// The rest wait for counts by their flags. If they fail they clear `ok` and give 0.

inline __device__ __noinline__ bool wait_for_flag(const CommParams& params, const FlaggedWord& word,
                                                  int source) {
  auto has_come = [&] { return load_relaxed(word).has(Comm::epoch()); };
  return Comm(params).poll(has_come, [&] { return source; }, Cause::kStalled);
}

MOE_INLINE int wait_for_count(const Comm& comm, const FlaggedWord& word, int source, bool& ok) {
  FlaggedWord seen = load_relaxed(word);
  if (seen.has(Comm::epoch())) return seen.low;
  ok = ok && wait_for_flag(comm.params(), word, source);
  return ok ? load_relaxed(word).low : 0;
}

MOE_INLINE int wait_for_token_count(const Comm& comm, int source, bool& ok) {
  return wait_for_count(comm, comm.handshake_from(source).token_count, source, ok);
}

MOE_INLINE int wait_for_item_tokens(const Comm& comm, int source, int item, bool& ok) {
  return wait_for_count(comm, comm.inbox(source).item_tokens[item], source, ok);
}

// Sums of two experts' counts, in the halves of a word. The lower half never overflows.
struct ExpertLoads {
  uint64_t of_all_ranks;
  uint64_t of_lower_ranks;
};

MOE_INLINE ExpertLoads wait_for_expert_loads(const Comm& comm, int pair, Cause if_late, bool& ok) {
  constexpr int kInFlight = 8;
  ExpertLoads loads{};
#pragma unroll 1
  for (int first = 0; ok && first < comm.size(); first += kInFlight) {
    FlaggedWord seen[kInFlight];
    int late;
    auto have_come = [&] {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        seen[i] = first + i < comm.size() ? load_relaxed(comm.handshake_from(first + i).body[pair])
                                          : FlaggedWord::of(0, Comm::epoch());
      late = -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) late = seen[i].has(Comm::epoch()) ? late : first + i;
      return late < 0;
    };
    ok = comm.poll(have_come, [&] { return late; }, if_late);
    if (!ok) return {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loads.of_all_ranks += seen[i].value();
      if (first + i < comm.rank()) loads.of_lower_ranks += seen[i].value();
    }
  }
  return loads;
}

}  // namespace moe
