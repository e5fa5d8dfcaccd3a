// Where a layout puts its groups of rows, and which rows it leaves unused.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "base/threads.cuh"
#include "route/placement.h"

namespace moe {

// Rows [start, used_end) hold tokens and rows [used_end, end) are padding. None is past the last.
struct RowGroup {
  int index;  // At least layout.groups in the lanes that are left over.
  int start;
  int used_end;
  int end;
};

// Lays out groups of `count(index)` tokens each. The whole warp calls `use(group)`, with a group
// per lane. Returns the end of the last group.
template <class Count, class Use>
MOE_INLINE int for_each_group(const Layout& layout, Count count, Use use) {
  using Scan = cub::WarpScan<int64_t>;
  __shared__ Scan::TempStorage scan_storage[kWarps];
  auto clip = [&](int64_t row) { return int(min(row, int64_t{layout.rows})); };
  int64_t rows_so_far = 0;
#pragma unroll 1
  for (int first = 0; first < layout.groups; first += 32) {
    int index = first + lane_id();
    int used = 0;
    int64_t size = 0;
    if (index < layout.groups) {
      used = max(count(index), 0);
      size = layout.kind == LayoutKind::kRagged
                 ? int64_t{layout.align} *
                       max(ceil_div<unsigned>(used, layout.align), unsigned{layout.pad_empty})
                 : quotient(layout.rows, layout.groups);
    }
    int64_t start, total;
    Scan(scan_storage[warp_id()]).ExclusiveSum(size, start, total);
    start += rows_so_far;
    rows_so_far += total;
    use(RowGroup{index, clip(start), clip(start + min(size, int64_t{used})), clip(start + size)});
  }
  return clip(rows_so_far);
}

// Every thread calls `use(rows)` for each run of unused rows that the layout wants zeroed.
template <class Count, class Use>
MOE_INLINE void for_each_gap(const Layout& layout, Count count, Use use) {
  bool pads_groups = layout.kind == LayoutKind::kRagged && (layout.align > 1 || layout.pad_empty);
  if (!layout.zero_padding && !pads_groups) return;
  int end = for_each_group(layout, count, [&](const RowGroup& group) {
    for_each_lane(__ballot_sync(kAllLanes, group.used_end < group.end), [&](int lane) {
      use(Range{__shfl_sync(kAllLanes, group.used_end, lane),
                __shfl_sync(kAllLanes, group.end, lane)});
    });
  });
  if (layout.zero_padding && end < layout.rows) use(Range{end, layout.rows});
}

}  // namespace moe
