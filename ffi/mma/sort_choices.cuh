// A stable counting sort of choices, in which each block has a run of them.
#pragma once

#include <cub/block/block_scan.cuh>

#include "base/threads.cuh"
#include "mma/calls.h"

namespace moe::mma {

// For each group: a byte for each warp, and two counts.
static_assert(kWarps == sizeof(uint4));
inline int sorting_shared_bytes(const SortChoices& sort) {
  return sort.groups * (sizeof(uint4) + 2 * sizeof(int));
}

MOE_INLINE Range choices_of_run(const SortChoices& sort, int run, int runs) {
  Range all{0, sort.tokens * sort.top_k};
  return runs == 1 ? all : all.part(run, runs);
}

MOE_INLINE int group_of(const SortChoices& sort, int choice) {
  int id = sort.ids[choice];
  return id < sort.groups ? id : -1;
}

// The whole block adds its run's choices to `counts`, in its shared memory.
MOE_INLINE void count_run(const SortChoices& sort, Range own, int* counts) {
#pragma unroll 4
  for (int choice = own.begin + threadIdx.x; choice < own.end; choice += kThreads) {
    if (int group = group_of(sort, choice); group >= 0) atomicAdd(&counts[group], 1);
  }
}

MOE_INLINE void give_row(const SortChoices& sort, int choice, int row) {
  sort.choice_rows[choice] = row < sort.rows ? row : -1;
  if (unsigned(row) >= unsigned(sort.rows)) return;
  sort.row_choices[row] = choice, sort.row_tokens[row] = quotient(choice, sort.top_k);
  if (sort.row_weights) sort.row_weights[row] = sort.weights[choice];
}

MOE_INLINE void clear_rows(const SortChoices& sort, int first, int stride) {
#pragma unroll 1
  for (int row = first; row < sort.rows; row += stride)
    sort.row_choices[row] = sort.row_tokens[row] = -1;
}

// With so few choices, each thread can compare a choice or a group with all of them, and needs no
// barrier. That saves a token's decoding a microsecond.
constexpr int kMostComparedChoices = 32;
MOE_INLINE void place_by_comparing(const SortChoices& sort) {
  int choices = sort.tokens * sort.top_k;
  unsigned own = lane_id() < choices ? group_of(sort, lane_id()) : -1;
  bool is_valid = int(own) >= 0;
  if (warp_id() == 0) {
    int row = lanes_before(__match_any_sync(kAllLanes, own));
#pragma unroll 4
    for (int lane = 0; lane < choices; ++lane) row += __shfl_sync(kAllLanes, own, lane) < own;
    if (lane_id() < choices) give_row(sort, lane_id(), is_valid ? row : -1);
  } else if (warp_id() == 1) {
    clear_rows(sort, __popc(__ballot_sync(kAllLanes, is_valid)) + lane_id(), 32);
  } else {
#pragma unroll 1
    for (int first = (warp_id() - 2) * 32; first < sort.groups; first += kThreads - 64) {
      int group = first + lane_id(), size = 0;
#pragma unroll 4
      for (int lane = 0; lane < choices; ++lane) size += __shfl_sync(kAllLanes, own, lane) == group;
      if (group < sort.groups) sort.group_sizes[group] = size;
    }
  }
}

// The whole block gives its run's choices their rows. With several runs, an earlier kernel must
// have counted them all. `memory` is shared memory of sorting_shared_bytes().
MOE_INLINE void place_run(const SortChoices& sort, int own_run, int runs, void* memory) {
  if (int choices = sort.tokens * sort.top_k; choices <= min(kMostComparedChoices, sort.rows))
    return place_by_comparing(sort);
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  Range own = choices_of_run(sort, own_run, runs);
  auto* by_warp = static_cast<uint4*>(memory);
  int* counts = reinterpret_cast<int*>(by_warp + sort.groups);
  // At first, `next_rows` counts each group's choices in the runs before this one.
  int *next_rows = counts, *sizes = counts + sort.groups;
  if (runs == 1) {  // A single run is counted here, which spares a launch.
    for (int i = threadIdx.x; i < 2 * sort.groups; i += kThreads) counts[i] = 0;
    __syncthreads();
    count_run(sort, own, sizes);
  } else {
#pragma unroll 4
    for (int group = warp_id(); group < sort.groups; group += kWarps) {
      int before = 0, size = 0;
#pragma unroll
      for (int first = 0; first < kSortRuns; first += 32) {
        unsigned run = first + lane_id();
        int count = run < runs ? __ldg(sort.run_counts + group * kSortRuns + run) : 0;
        size += count;
        before += run < own_run ? count : 0;
      }
      before = __reduce_add_sync(kAllLanes, before), size = __reduce_add_sync(kAllLanes, size);
      if (lane_id() == 0) next_rows[group] = before, sizes[group] = size;
    }
  }
  __syncthreads();

  int used_rows = 0;
  for (int first = 0; first < sort.groups; first += kThreads) {
    int group = first + threadIdx.x, size = group < sort.groups ? sizes[group] : 0, start, total;
    Scan(scan_storage).ExclusiveSum(size, start, total);
    start += used_rows;
    used_rows += total;
    if (group < sort.groups) {
      next_rows[group] += start;
      by_warp[group] = {};
      if (own_run == 0) sort.group_sizes[group] = max(min(size, sort.rows - start), 0);
    }
    __syncthreads();
  }
  clear_rows(sort, used_rows + own_run * kThreads + threadIdx.x, runs * kThreads);

  // In each round, a warp notes how many of its choices each group has. A choice's row follows
  // those of the earlier warps, and the first warp that has a group moves its next row on.
  for (int first = own.begin; first < own.end; first += kThreads) {
    int choice = first + threadIdx.x, group = choice < own.end ? group_of(sort, choice) : -1;
    unsigned alike = __match_any_sync(kAllLanes, group);
    bool leads = group >= 0 && lane_id() == first_lane(alike);
    if (leads) reinterpret_cast<uint8_t*>(by_warp + group)[warp_id()] = __popc(alike);
    __syncthreads();
    unsigned before = 0, all = 0;
    int row = -1;
    if (group >= 0) {
      uint4 noted = by_warp[group];
      unsigned quads[] = {noted.x, noted.y, noted.z, noted.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        before = __dp4a(quads[i], __funnelshift_lc(0x01010101, 0, max(8 * warp_id() - 32 * i, 0)),
                        before);
        all = __dp4a(quads[i], 0x01010101u, all);
      }
      row = next_rows[group] + before + lanes_before(alike);
    }
    if (choice < own.end) give_row(sort, choice, row);
    if (first + kThreads >= own.end) break;
    __syncthreads();
    if (leads && before == 0) next_rows[group] += all, by_warp[group] = {};
    __syncthreads();
  }
}

}  // namespace moe::mma
