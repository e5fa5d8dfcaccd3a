// Holds the bytes that leave each rank, and those that enter it, to a rate. With that the benchmark
// makes a model of a node from ranks that share a GPU, whose links are as fast as its memory. Only
// builds with fault injection have these hooks.
//
// A link serves transfers in the order in which they are booked, and saves up nothing while idle.
// Every row and every entry of a table is booked. Flags and counts are not, as they are few.
#pragma once

#include "base/threads.cuh"
#include "comm/atomics.cuh"

namespace moe {

enum class Direction { kOut, kIn };

// Returns the tick at which the link will have carried these bytes too.
MOE_INLINE uint64_t book(PacedLink& link, const Pacing& pacing, uint64_t now, unsigned bytes) {
  uint64_t ticks = ceilf(bytes * pacing.ticks_per_byte);
  auto* free_from = reinterpret_cast<unsigned long long*>(&link.free_from);
  atomicAdd(reinterpret_cast<unsigned long long*>(&link.bytes), bytes);
  atomicMax(free_from, now);
  return atomicAdd(free_from, ticks) + ticks;
}

// Lanes that call it together are served together, with one booking on each link.
inline __device__ __noinline__ void book_transfers(const RankView& self, Direction direction,
                                                   int peer, unsigned bytes, bool waits) {
  constexpr uint64_t kLongestPauseNs = 5'000'000'000;
  auto now = [] { return cuda::ptx::get_sreg_globaltimer() * kTicksPerNs; };
  if (peer == self.rank || unsigned(peer) >= unsigned(self.size)) bytes = 0;
  unsigned lanes = __activemask(), alike = __match_any_sync(lanes, bytes ? peer : -1);
  unsigned of_peer = __reduce_add_sync(alike, bytes), of_all = __reduce_add_sync(lanes, bytes);
  PacedLink* links = self.pacing.links;
  uint64_t start = now(), end = 0, own_end = 0;
  if (of_peer != 0 && lane_id() == first_lane(alike))
    end = book(links[2 * peer + 1 - int(direction)], self.pacing, start, of_peer);
  if (of_all != 0 && lane_id() == first_lane(lanes))
    own_end = book(links[2 * self.rank + int(direction)], self.pacing, start, of_all);
  if (!waits) return;
  for (end = min(max(end, own_end), start + kLongestPauseNs * kTicksPerNs); now() < end;)
    __nanosleep(200);
  __syncwarp(lanes);
}

// Comes before a thread's transfer of `bytes` to or from `peer`, and waits for both links. There is
// no transfer if `peer` is this rank, or no rank.
MOE_INLINE void pace(const RankView& self, Direction direction, int peer, unsigned bytes) {
#ifndef MOE_NO_FAULT_INJECTION
  if (self.pacing.links) book_transfers(self, direction, peer, bytes, /*waits=*/true);
#endif
}

// For the entries of tables. They delay the rows that follow them, but do not wait themselves.
MOE_INLINE void pace_entries(const RankView& self, Direction direction, int peer, unsigned bytes) {
#ifndef MOE_NO_FAULT_INJECTION
  if (self.pacing.links) book_transfers(self, direction, peer, bytes, /*waits=*/false);
#endif
}

}  // namespace moe
