// The experts' forward pass as one call: the preparation, both matmuls and the sums.
#include "comm/countdown.cuh"
#include "mma/choose_experts.cuh"
#include "mma/launch.cuh"
#include "mma/problem.h"
#include "mma/quantise.cuh"
#include "mma/sort_choices.cuh"

namespace moe::mma {
namespace {

MOE_INLINE void clear_pass_counters(int32_t* counters) {
  for (int i = threadIdx.x; i < kPassCounters; i += kThreads) counters[i] = 0;
}

#ifdef MOE_HAS_WGMMA
__global__ void __launch_bounds__(kThreads) only_clear_pass_counters(int32_t* counters) {
  allow_next_launch();
  clear_pass_counters(counters);
}
#endif

// Each run of tokens has `run_blocks` blocks, which share the router's tiles. The last of those to
// finish chooses for the run, and the last to choose sorts all choices. Without a router, the first
// block sorts. Any further blocks quantise.
__global__ void __launch_bounds__(kThreads, 2)
    prepare_small_batch(const __grid_constant__ Preparation preparation, int run_blocks,
                        int first_quantising_block, int32_t* counters) {
  extern __shared__ __align__(16) int preparation_memory[];
  __shared__ int32_t run_slots[kRouterTokens * kMaxTopK];
  allow_next_launch();
  if (blockIdx.x >= first_quantising_block) {
    return quantise_part(preparation.quantise, blockIdx.x - first_quantising_block,
                         gridDim.x - first_quantising_block);
  }
  if (blockIdx.x == 0) clear_pass_counters(counters);
  const ChooseExperts& choose = preparation.choose;
  SortChoices sort = preparation.sort;
  if (choose.x.data) {
    int runs = token_runs(choose), run = small_quotient(blockIdx.x, run_blocks);
    Countdown of_run(choose.countdowns[run], run_blocks), of_all(choose.countdowns[runs], runs);
#pragma unroll 1
    for (int tile = blockIdx.x - run * run_blocks; tile < router_tiles(choose); tile += run_blocks)
      multiply_router_tile(choose, run, tile, *reinterpret_cast<TileMemory*>(preparation_memory));
    if (!of_run.is_last()) return;
    choose_for_run(choose, run, reinterpret_cast<float*>(preparation_memory), run_slots);
    if (!of_all.is_last()) return;
    if (runs == 1) sort.ids = run_slots;  // That spares a trip to the L2 cache.
  }
  place_run(sort, 0, 1, preparation_memory);
}

__global__ void __launch_bounds__(kThreads)
    quantise_rows(const __grid_constant__ Quantise quantise) {
  quantise_part(quantise, blockIdx.x, gridDim.x);
}

int quantising_blocks(const Quantise& quantise, int most) {
  return std::min<int64_t>(ceil_div<int64_t>(segments_of(quantise), kWarps), most);
}

void launch_for_small_batch(const Preparation& preparation, int32_t* counters,
                            cudaStream_t stream) {
  const ChooseExperts& choose = preparation.choose;
  int sms = prepare_current_device().sms, run_blocks = 1, blocks = 1;
  int shared_bytes = sorting_shared_bytes(preparation.sort);
  if (choose.x.data) {
    run_blocks = std::min(
        {router_tiles(choose), ceil_div(2 * sms, token_runs(choose)), Countdown::kMostBlocks});
    blocks = token_runs(choose) * run_blocks;
    shared_bytes = std::max(shared_bytes, choosing_shared_bytes(choose));
  }
  launch_kernel(preloaded<prepare_small_batch, KernelKind::kLocal>,
                blocks + quantising_blocks(preparation.quantise, sms), kThreads, shared_bytes,
                stream, /*starts_early=*/false, preparation, run_blocks, blocks, counters);
}

void launch_matmuls(const ForwardPass& pass, cudaStream_t stream) {
#ifdef MOE_HAS_WGMMA
  if (pass.is_small && takes_wgmma(pass.up) && suits_one_kernel(pass)) {
    if (!pass.preparation) {
      launch_kernel(preloaded<only_clear_pass_counters, KernelKind::kLocal>, 1, kThreads, 0, stream,
                    /*starts_early=*/false, pass.counters);
    }
    return launch_in_one_kernel(pass, stream);
  }
#endif
  for (GroupedMatmul matmul : {pass.up, pass.down}) {
    // In a small batch, SMs that fall behind leave the memory's rate to the others.
    if (pass.is_small) matmul.tile_counter = nullptr;
    launch(matmul, stream);
  }
}

}  // namespace

void launch(const Quantise& quantise, cudaStream_t stream) {
  if (int blocks = quantising_blocks(quantise, 16 * prepare_current_device().sms)) {
    launch_kernel(preloaded<quantise_rows, KernelKind::kLocal>, blocks, kThreads, 0, stream,
                  /*starts_early=*/false, quantise);
  }
}

void launch(const ForwardPass& pass, cudaStream_t stream) {
  if (pass.preparation && pass.is_small) {
    launch_for_small_batch(*pass.preparation, pass.counters, stream);
  } else if (pass.preparation) {
    launch(pass.preparation->quantise, stream);
    launch(pass.preparation->sort, stream);
  }
  launch_matmuls(pass, stream);
  if (pass.sum) launch(*pass.sum, stream, /*starts_early=*/pass.is_small);
}

}  // namespace moe::mma
