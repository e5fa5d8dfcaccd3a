// How an exchange and the matmul that runs beside it tell each other which rows are done. The rows
// are cut into windows, and each has a count that starts at zero and only grows.
#pragma once

#include <algorithm>

#include "base/constants.h"

namespace moe {

struct RowWindows {
  // The last count is no window's. A fetch raises it once the borrowed weights have arrived.
  static constexpr int kWeights = kRowWindows - 1;

  uint32_t* counts;  // [kRowWindows], or null if nobody waits.
  int shift;         // A window has 2 to this power of rows.
  int windows;       // Fewer than kRowWindows.

  // The matmul starts once the first window has arrived, and the last is sent after it has ended.
  // Smaller windows would shorten both waits. But a window's rows should come from all ranks, or
  // some links are idle, and an expert's rows are in order of rank.
  static RowWindows of(int rows, int experts, uint32_t* counts) {
    int most_windows = std::clamp(experts, 8, 24), shift = 7;
    while ((rows - 1) >> shift >= most_windows) ++shift;
    return {counts, shift, ((rows - 1) >> shift) + 1};
  }

  MOE_HOST_DEVICE int window_rows() const { return 1 << shift; }
};

}  // namespace moe
