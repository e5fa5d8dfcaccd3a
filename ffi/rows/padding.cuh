// Zeroes the rows that no token is sent to. The whole block does one work item's part of that.
#pragma once

#include "route/groups.cuh"
#include "rows/copy.cuh"
#include "rows/operands.h"

namespace moe {

MOE_INLINE void zero_rows(char* rows, int64_t row_bytes, Range gap, int item) {
  fill_bytes(rows + gap.begin * row_bytes, gap.size() * row_bytes, 0, item, work_items());
}

// `count(group)` is the number of rows that were sent to a group.
template <class Count>
MOE_INLINE void zero_padding(const Layout& layout, const Payload& payload, int item, Count count) {
  for_each_gap(layout, count, [&](Range gap) {
#pragma unroll 1
    for (int index = 0; index < payload.count; ++index)
      zero_rows(payload.fields[index].rows, payload.fields[index].row_bytes, gap, item);
  });
}

MOE_INLINE void zero_padding(const Placement& placement, const Payload& payload, int item) {
  zero_padding(placement.layout, payload, item, [&](int group) { return placement.filled[group]; });
}

}  // namespace moe
