// A stable counting sort. Each block counts all choices for itself, which is quicker than a second
// kernel, and then gives rows to its own run of them.
#include <cub/block/block_scan.cuh>

#include "base/kernels.h"
#include "base/threads.cuh"
#include "mma/calls.h"

namespace moe::mma {
namespace {

constexpr int kSortThreads = 1024;

__global__ void __launch_bounds__(kSortThreads)
    sort_choices(const __grid_constant__ SortChoices sort) {
  using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  // Each group's choices before this block's run, and the others. The first become the next rows.
  extern __shared__ int counts[];
  int *next_rows = counts, *others = counts + sort.groups, choices = sort.tokens * sort.top_k;
  Range own = Range{0, choices}.part(blockIdx.x, gridDim.x);
  auto group_of = [&](int choice, int end) {
    int id = choice < end ? __ldg(sort.ids + choice) : -1;
    return id < sort.groups ? id : -1;
  };

  for (int i = threadIdx.x; i < 2 * sort.groups; i += kSortThreads) counts[i] = 0;
  __syncthreads();
  constexpr int kLoads = 16;
  for (int first = threadIdx.x; first < choices; first += kLoads * kSortThreads) {
    int groups[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) groups[i] = group_of(first + i * kSortThreads, choices);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      bool is_before = first + i * kSortThreads < own.begin;
      if (groups[i] >= 0) atomicAdd(&counts[is_before ? groups[i] : sort.groups + groups[i]], 1);
    }
  }
  __syncthreads();

  int used_rows = 0;
  for (int group = threadIdx.x; group - int(threadIdx.x) < sort.groups; group += kSortThreads) {
    int size = group < sort.groups ? next_rows[group] + others[group] : 0, start, total;
    Scan(scan_storage).ExclusiveSum(size, start, total);
    start += used_rows;
    used_rows += total;
    if (group < sort.groups) {
      next_rows[group] += start;
      if (blockIdx.x == 0) sort.group_sizes[group] = max(min(size, sort.rows - start), 0);
    }
    __syncthreads();
  }
  for (int64_t row = int64_t(used_rows) + blockIdx.x * kSortThreads + threadIdx.x; row < sort.rows;
       row += gridDim.x * kSortThreads)
    sort.row_choices[row] = sort.row_tokens[row] = -1;

  if (warp_id() != 0) return;
  for (int choice = own.begin + lane_id(); choice - lane_id() < own.end; choice += 32) {
    int group = group_of(choice, own.end);
    unsigned alike = __match_any_sync(kAllLanes, group);
    int row = group >= 0 ? next_rows[group] + lanes_before(alike) : sort.rows;
    __syncwarp();
    if (group >= 0 && lane_id() == first_lane(alike)) next_rows[group] += __popc(alike);
    __syncwarp();
    if (choice < own.end) sort.choice_rows[choice] = row < sort.rows ? row : -1;
    if (row < sort.rows) sort.row_choices[row] = choice, sort.row_tokens[row] = choice / sort.top_k;
  }
}

}  // namespace

void launch(const SortChoices& sort, cudaStream_t stream) {
  constexpr int kChoicesPerBlock = 128;
  int blocks =
      std::min(ceil_div(sort.tokens * sort.top_k, kChoicesPerBlock), prepare_current_device().sms);
  preloaded<sort_choices, KernelKind::kLocal>
      <<<blocks, kSortThreads, 2 * sort.groups * sizeof(int), stream>>>(sort);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace moe::mma
