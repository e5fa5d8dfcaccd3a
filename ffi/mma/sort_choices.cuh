// A stable counting sort of choices, in which each block has a run of them.
#pragma once

#include <cub/block/block_scan.cuh>

#include "base/threads.cuh"
#include "mma/calls.h"

namespace moe::mma {

inline int sorting_shared_bytes(const SortChoices& sort) { return 2 * sort.groups * sizeof(int); }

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

// The whole block gives its run's choices their rows. With several runs, an earlier kernel must
// have counted them all. `counts` is shared memory of sorting_shared_bytes().
MOE_INLINE void place_run(const SortChoices& sort, int own_run, int runs, int* counts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  Range own = choices_of_run(sort, own_run, runs);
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
      if (own_run == 0) sort.group_sizes[group] = max(min(size, sort.rows - start), 0);
    }
    __syncthreads();
  }
  for (int row = used_rows + own_run * kThreads + threadIdx.x; row < sort.rows;
       row += runs * kThreads)
    sort.row_choices[row] = sort.row_tokens[row] = -1;

  // The warps take their rows one after another, which keeps the order of the choices.
  for (int first = own.begin; first < own.end; first += kThreads) {
    int choice = first + threadIdx.x, group = choice < own.end ? group_of(sort, choice) : -1;
    unsigned alike = __match_any_sync(kAllLanes, group);
    int first_row = 0;
    for (int warp = 0; warp < min(ceil_div(own.end - first, 32), kWarps); ++warp) {
      if (warp == warp_id() && group >= 0 && lane_id() == first_lane(alike))
        first_row = atomicAdd(&next_rows[group], __popc(alike));
      __syncthreads();
    }
    int row = __shfl_sync(kAllLanes, first_row, first_lane(alike)) + lanes_before(alike);
    if (group < 0 || row >= sort.rows) row = -1;
    if (choice < own.end) sort.choice_rows[choice] = row;
    if (row < 0) continue;
    sort.row_choices[row] = choice, sort.row_tokens[row] = choice / sort.top_k;
    if (sort.row_weights) sort.row_weights[row] = sort.weights[choice];
  }
}

}  // namespace moe::mma
