// All that comes before the experts' matmuls in a small batch, in one kernel with one trip over the
// links. Its phases are local:
//
//   1. Multiply the tiles of the router's matrix, and quantise the tokens for experts in fp8.
//   2. Choose each token's experts.
//   3. Send the tokens and their weights, as the low-latency dispatch in PerRank does.
//   4. Sort the choices that have arrived.
//
// The first two are left out where they have nothing to do.
#include "algos/low_latency/dispatch.cuh"
#include "algos/poison.cuh"
#include "mma/choose_experts.cuh"
#include "mma/quantise.cuh"
#include "mma/sort_choices.cuh"

namespace moe::low_latency {
namespace {

enum Phase { kMultiply, kChoose, kDispatch, kSort };

// With no rows, the matmuls do nothing, and the combine that follows poisons the result.
__device__ __noinline__ void poison(const mma::Preparation& preparation) {
  const auto& [choose, _, sort] = preparation;
  fill_bytes(sort.group_sizes, sort.groups * sizeof(int32_t), 0);
  fill_bytes(sort.choice_rows, sort.tokens * sort.top_k * sizeof(int32_t), kMinusOnes);
  if (!choose.x.data) return;
  int64_t choice_bytes = choose.tokens * choose.top_k * sizeof(int32_t);
  fill_bytes(choose.logits, choose.tokens * choose.columns * sizeof(float), kNans);
  fill_bytes(choose.weights, choice_bytes, kNans);
  fill_bytes(choose.expert_ids, choice_bytes, kMinusOnes);
  fill_bytes(choose.slot_ids, choice_bytes, kMinusOnes);
}

template <int kWords>
MOE_KERNEL dispatch_small_batch(MOE_PARAM Call call, MOE_PARAM SmallDispatch small,
                                MOE_PARAM RouterShape shape) {
  const Dispatch& dispatch = small.dispatch;
  const mma::ChooseExperts& choose = small.preparation.choose;
  __builtin_assume(dispatch.placement.layout.kind == LayoutKind::kPerRank);
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases);
  GroupRouter<true> router(comm, dispatch, shape);
  bool has_routed = false;
  // A block never returns to an earlier phase, so all of them use the same shared memory.
  auto work = [&](int phase, int item) {
    void* memory = comm.block_memory();
    int runs = choose.x.data ? token_runs(choose) : 0;
    if (phase == kMultiply) {
      quantise_part(small.preparation.quantise, work_items() - 1 - item, work_items());
#pragma unroll 1
      for (int task = item; task < runs * router_tiles(choose); task += work_items()) {
        int tile = small_quotient(task, runs);
        multiply_router_tile(choose, task - tile * runs, tile,
                             *static_cast<mma::TileMemory*>(memory));
      }
    } else if (phase == kChoose) {
#pragma unroll 1
      for (int run = item; run < runs; run += work_items()) {
        choose_for_run(choose, run, static_cast<float*>(memory));
        __syncthreads();
      }
    } else if (phase == kDispatch) {
      if (!has_routed) {
        router.clear_counters();
        if (threadIdx.x < kFreeThreads) router.load_own_ids();
        __syncthreads();
      }
      dispatch_item<kWords>(comm, router, dispatch, item, has_routed);
    } else if (item == 0) {
      place_run(small.preparation.sort, 0, 1, memory);
    }
  };
  scheduler.run(work, [&] {
    moe::poison(dispatch, comm.size());
    poison(small.preparation);
  });
}

template <int kWords>
void launch_kernel(const Caller& caller, const SmallDispatch& small) {
  const auto& [choose, quantise, sort] = small.preparation;
  CallBuilder builder = dispatch_builder<kWords>(caller, small.dispatch);
  builder.block_memory_bytes = std::max(builder.block_memory_bytes, sorting_shared_bytes(sort));
  if (choose.x.data || quantise.values) builder.phases.add_local(kMultiply);
  if (choose.x.data) {
    builder.phases.add_local(kChoose);
    builder.block_memory_bytes =
        std::max(builder.block_memory_bytes, choosing_shared_bytes(choose));
    builder.blocks = std::clamp(token_runs(choose) * router_tiles(choose), builder.blocks,
                                caller.self.max_blocks);
  }
  builder.phases.add_local(kDispatch);
  builder.phases.add_local(kSort);
  SmallDispatch own = small;
  own.preparation.choose.rank = caller.self.rank;
  builder.launch(preloaded<dispatch_small_batch<kWords>>, own,
                 shape_for(small.dispatch, caller.self.size));
}

}  // namespace

void launch(const Caller& caller, const SmallDispatch& small) {
  if (!is_per_rank(small.dispatch) || !fits(caller, small.dispatch))
    throw std::runtime_error("the batch is too large for the low-latency dispatch");
  takes_short_messages(caller, count_messages<kShortWords>(small.dispatch))
      ? launch_kernel<kShortWords>(caller, small)
      : launch_kernel<kLongWords>(caller, small);
}

}  // namespace moe::low_latency
