// The two ways of storing data together with its flag, so that a reader needs no fence. Each asks
// as much of a link as the NCCL protocol that it is named after, and no more. Tests can tear these
// stores in every way that such a link may.
#pragma once

#include "base/threads.cuh"
#include "comm/fault_injection.cuh"

namespace moe {

// LL, for any link. The two halves of the word may arrive in either order.
MOE_INLINE void store_flagged_word(const RankView& self, FlaggedWord& to, uint64_t value,
                                   uint64_t flag) {
  FlaggedWord word = FlaggedWord::of(value, flag);
  if (injects_delay(self.delays, DelayPoint::kInFlaggedStore)) {
    auto halves = cuda::std::bit_cast<ulonglong2>(word);
    int first = flag % 2;
    store_relaxed(reinterpret_cast<uint64_t*>(&to)[first], first ? halves.y : halves.x);
    sleep_for(self.delays);
  }
  store_relaxed(to, word);
}

// LL128, for links that are not fenced. Eight lanes make a line of 128 bytes, whose last eight
// bytes are its flag. NVLink delivers the bytes of one instruction's line in ascending order, so a
// reader that sees the flag has the whole line. Each lane that `is_due` stores 16 bytes.
MOE_INLINE void store_lines(const RankView& self, uint4* to, uint4 word, bool is_due) {
  if (injects_delay(self.delays, DelayPoint::kInFlaggedStore)) {
    if (is_due && lane_id() % 8 < 4) store_relaxed(*to, word);
    fence_release();
    sleep_for(self.delays);
  }
  __syncwarp();  // Lanes that had diverged would store a line in several instructions.
  if (is_due) store_relaxed(*to, word);
}

}  // namespace moe
