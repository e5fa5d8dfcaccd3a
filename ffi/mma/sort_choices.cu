// A stable counting sort. Each block has a run of the choices. One kernel counts each run's choices
// of each group, and the next gives them their rows.
#include <cub/block/block_scan.cuh>

#include "base/kernels.h"
#include "base/threads.cuh"
#include "mma/calls.h"

namespace moe::mma {
namespace {

MOE_INLINE Range own_choices(const SortChoices& sort) {
  return Range{0, sort.tokens * sort.top_k}.part(blockIdx.x, gridDim.x);
}

MOE_INLINE int group_of(const SortChoices& sort, int choice) {
  int id = sort.ids[choice];
  return id < sort.groups ? id : -1;
}

// The whole block adds its run's choices to `counts`, in its shared memory.
MOE_INLINE void count_own_choices(const SortChoices& sort, int* counts) {
  Range own = own_choices(sort);
#pragma unroll 4
  for (int choice = own.begin + threadIdx.x; choice < own.end; choice += kThreads) {
    if (int group = group_of(sort, choice); group >= 0) atomicAdd(&counts[group], 1);
  }
}

__global__ void __launch_bounds__(kThreads)
    count_choices(const __grid_constant__ SortChoices sort) {
  extern __shared__ int counts[];
  for (int group = threadIdx.x; group < sort.groups; group += kThreads) counts[group] = 0;
  __syncthreads();
  count_own_choices(sort, counts);
  __syncthreads();
  for (int group = threadIdx.x; group < sort.groups; group += kThreads)
    sort.run_counts[group * kSortRuns + blockIdx.x] = counts[group];
}

__global__ void __launch_bounds__(kThreads)
    place_choices(const __grid_constant__ SortChoices sort) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  extern __shared__ int counts[];
  // At first, `next_rows` counts each group's choices in the runs before this one.
  int *next_rows = counts, *sizes = counts + sort.groups;
  if (gridDim.x == 1) {  // A single run is counted here, which spares a launch.
    for (int i = threadIdx.x; i < 2 * sort.groups; i += kThreads) counts[i] = 0;
    __syncthreads();
    count_own_choices(sort, sizes);
  } else {
#pragma unroll 4
    for (int group = warp_id(); group < sort.groups; group += kWarps) {
      int before = 0, size = 0;
#pragma unroll
      for (int first = 0; first < kSortRuns; first += 32) {
        unsigned run = first + lane_id();
        int count = run < gridDim.x ? __ldg(sort.run_counts + group * kSortRuns + run) : 0;
        size += count;
        before += run < blockIdx.x ? count : 0;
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
      if (blockIdx.x == 0) sort.group_sizes[group] = max(min(size, sort.rows - start), 0);
    }
    __syncthreads();
  }
  for (int row = used_rows + blockIdx.x * kThreads + threadIdx.x; row < sort.rows;
       row += gridDim.x * kThreads)
    sort.row_choices[row] = sort.row_tokens[row] = -1;

  // The warps take their rows one after another, which keeps the order of the choices.
  Range own = own_choices(sort);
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
    if (row >= 0) sort.row_choices[row] = choice, sort.row_tokens[row] = choice / sort.top_k;
  }
}

}  // namespace

void launch(const SortChoices& sort, cudaStream_t stream) {
  int choices = sort.tokens * sort.top_k;
  int runs = choices <= 2 * kThreads ? 1 : std::min(ceil_div(choices, kThreads), kSortRuns);
  size_t bytes = sort.groups * sizeof(int);
  if (runs > 1)
    preloaded<count_choices, KernelKind::kLocal><<<runs, kThreads, bytes, stream>>>(sort);
  preloaded<place_choices, KernelKind::kLocal><<<runs, kThreads, 2 * bytes, stream>>>(sort);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace moe::mma
