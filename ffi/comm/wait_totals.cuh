// Adds up how long a rank waits for each peer, so that a user can find the slow one.
//
// Thousands of threads may wait for the same peer at once, and that time must count once. So the
// total keeps the moment up to which it is complete, and any thread that is still waiting may move
// that moment on. All of this happens between polls, so the end of a wait costs nothing.
#pragma once

#include "comm/atomics.cuh"

namespace moe {

// Shorter waits are the usual ones of a healthy group. They are not counted, and touch no memory.
constexpr uint64_t kShortestCountedWaitNs = 8'000;

// For a thread that has waited for `peer` during the last `waited_ns`. Returns true, in one thread,
// each time that the total has grown by a quarter of a millisecond and the host has been told.
MOE_INLINE bool count_wait(const RankView& self, int peer, uint64_t waited_ns) {
  constexpr int kReportedBits = 18;
  WaitTotal& total = self.control->waits[peer];
  auto counted_until = atomic<cuda::thread_scope_device>(total.counted_until);
  uint64_t until = counted_until.load(cuda::memory_order_relaxed);
  uint64_t now = cuda::ptx::get_sreg_globaltimer();  // The driver may have set it back.
  if (max(now, until) - min(now, until) < kShortestCountedWaitNs ||
      !counted_until.compare_exchange_strong(until, now, cuda::memory_order_relaxed) || now < until)
    return false;
  uint64_t more = min(now - until, waited_ns);
  uint64_t before =
      atomic<cuda::thread_scope_device>(total.ns).fetch_add(more, cuda::memory_order_relaxed);
  if (before >> kReportedBits == (before + more) >> kReportedBits) return false;
  store_relaxed(self.report->waited_ns[peer], before + more);
  return true;
}

}  // namespace moe
