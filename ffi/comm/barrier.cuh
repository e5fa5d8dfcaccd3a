// The barrier that ends a phase, and the way out of a call that has failed. Each work item arrives
// by setting a flag of its own, and a block waits for the flags of all items.
#pragma once

#include "comm/comm.cuh"

namespace moe {

constexpr int kNoPhase = -1;

MOE_INLINE uint64_t arrived_flag() { return Comm::epoch() * 2; }
constexpr uint64_t kSkippedBit = 1;  // Added to the flag by an item that failed or did not run.

// The whole block calls it. Whoever sees the flag sees all that the block has written, to any rank.
// Peers hear only if `tells_peers`, and never of an item that failed.
//
// `only_read` is for a last phase that wrote to no peer. Peers then only need to know that they may
// reuse their buffers. The block has already used all that it loaded, so a relaxed store is enough.
MOE_INLINE void barrier_arrive(const Comm& comm, int phase, int item, bool tells_peers,
                               bool only_read) {
  constexpr int kThreadForOwnRank = kMaxRanks;  // Not in a warp that signals a peer.
  __syncthreads();
  int peer = threadIdx.x;
  uint64_t value = arrived_flag() | (comm.failed() ? kSkippedBit : 0);
  if (peer == kThreadForOwnRank && work_items() > 1) {
    store_release_gpu(comm.inbox(comm.rank()).progress[phase][item], value);
  } else if (tells_peers && !comm.failed() && peer < comm.size() && peer != comm.rank()) {
    inject_delay(comm.self(), DelayPoint::kBeforeSignal);
    uint64_t& flag = comm.outbox(peer).progress[phase][item];
    only_read ? store_relaxed(flag, value) : store_release(flag, value);
  }
}

// One warp waits for this rank's items. It does so even after a failure, since they may still be
// writing. Returns false in a lane whose item was skipped.
MOE_INLINE bool barrier_wait_for_own_rank(const Comm& comm, int phase) {
  bool ok = true;
#pragma unroll 1
  for (int item = lane_id(); item < work_items() && work_items() > 1; item += 32) {
    uint64_t& flag = comm.inbox(comm.rank()).progress[phase][item];
    uint64_t target = arrived_flag(), value;
    Stopwatch watch;
    for (unsigned polls = 1; (value = load_acquire(flag)) < target; ++polls) {
      if (polls % 1024 == 0 && has_waited_too_long(watch, comm.self().report)) {
        comm.fail(Cause::kStalled, comm.rank());
        comm.trap();
      }
    }
    ok &= (value & kSkippedBit) == 0;
  }
  __syncwarp();
  return ok;
}

// All warps but the first wait for the peers' items, a peer to a warp.
MOE_INLINE bool barrier_wait_for_peers(const Comm& comm, int phase) {
  bool ok = !comm.failed();
#pragma unroll 1
  for (int distance = warp_id(); distance < comm.size(); distance += kWarps - 1) {
    int peer = comm.rank() + distance - (comm.rank() + distance < comm.size() ? 0 : comm.size());
#pragma unroll 1
    for (int item = lane_id(); ok && item < work_items(); item += 32)
      ok = comm.wait(comm.inbox(peer).progress[phase][item], arrived_flag(), peer, Cause::kStalled);
  }
  return ok;
}

// One warp waits for the first `items` of every peer, and all its lanes then see what those wrote.
MOE_INLINE bool barrier_wait_for_items(const Comm& comm, int phase, int items) {
  bool ok = true;
#pragma unroll 1
  for (int i = lane_id(); ok && i < items * comm.size(); i += 32) {
    int peer = small_quotient(i, items);
    uint64_t& flag = comm.inbox(peer).progress[phase][i - peer * items];
    ok = peer == comm.rank() || comm.wait(flag, arrived_flag(), peer, Cause::kStalled);
  }
  __syncwarp();
  return __all_sync(kAllLanes, ok);
}

// The whole block calls it, once all of the rank's items have ended. It tells the peers of the
// failure, and returns when none of them can write to this rank's buffers, which XLA will reuse.
//
// A writer stores `write_intent`, fences and loads `aborted`. This stores `aborted`, fences and
// loads `write_intent`. So either the writer stops before it writes, or this rank knows of it and
// waits until it has finished or aborted too. If it does neither, a trap is the only safe way out.
MOE_INLINE void abort_call(const Comm& comm, int last_writing_phase) {
  constexpr uint64_t kGraceNs = 500'000'000;  // Keeps a failure within a second of the timeout.
  int peer = threadIdx.x;
  if (peer < comm.size() && peer != comm.rank()) {
    Mailbox& inbox = comm.inbox(peer);
    comm.signal<Mailbox>(peer, comm.outbox(peer).aborted,
                         load_relaxed(comm.self().control->status));
    fence_sc();
    // A peer cannot know where to write unless this rank has sent its handshake.
    bool has_sent = load_relaxed(comm.handshake_from(comm.rank()).words[0]).has(Comm::epoch());
    if (last_writing_phase != kNoPhase && has_sent &&
        load_relaxed(inbox.write_intent) >= Comm::epoch()) {
      Stopwatch watch;
      uint64_t target = arrived_flag();
      for (int item = 0; item < work_items() && load_acquire(inbox.aborted) == 0;) {
        if (load_acquire(inbox.progress[last_writing_phase][item]) >= target) {
          ++item;
        } else if (watch.elapsed_ns() > kGraceNs) {
          comm.trap();
        }
      }
    }
  }
  __syncthreads();
}

}  // namespace moe
