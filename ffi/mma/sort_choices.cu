// One kernel counts each run's choices of each group, and the next gives them their rows.
#include "base/kernels.h"
#include "mma/sort_choices.cuh"

namespace moe::mma {
namespace {

__global__ void __launch_bounds__(kThreads)
    count_choices(const __grid_constant__ SortChoices sort) {
  extern __shared__ int counts[];
  for (int group = threadIdx.x; group < sort.groups; group += kThreads) counts[group] = 0;
  __syncthreads();
  count_run(sort, choices_of_run(sort, blockIdx.x, gridDim.x), counts);
  __syncthreads();
  for (int group = threadIdx.x; group < sort.groups; group += kThreads)
    sort.run_counts[group * kSortRuns + blockIdx.x] = counts[group];
}

__global__ void __launch_bounds__(kThreads)
    place_choices(const __grid_constant__ SortChoices sort) {
  extern __shared__ uint4 sorting_memory[];
  place_run(sort, blockIdx.x, gridDim.x, sorting_memory);
}

}  // namespace

void launch(const SortChoices& sort, cudaStream_t stream) {
  int choices = sort.tokens * sort.top_k;
  int runs = choices <= 2 * kThreads ? 1 : std::min(ceil_div(choices, kThreads), kSortRuns);
  if (runs > 1)
    preloaded<count_choices, KernelKind::kLocal>
        <<<runs, kThreads, sort.groups * sizeof(int), stream>>>(sort);
  preloaded<place_choices, KernelKind::kLocal>
      <<<runs, kThreads, sorting_shared_bytes(sort), stream>>>(sort);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace moe::mma
