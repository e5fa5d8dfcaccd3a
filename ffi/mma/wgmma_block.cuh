// A block of the matmuls for Hopper. It stays on its SM, and has three warpgroups. The producer
// loads steps into a ring of stages, and runs ahead into the next tile. Each of two consumers
// multiplies 64 rows of the tile, and stores them. Beside an exchange, the producer may wait for a
// tile's rows, or its last warp may tell the exchange which rows are stored.
#pragma once

#include "comm/fault_injection.cuh"
#include "comm/tile_counts.cuh"
#include "mma/epilogue.cuh"
#include "mma/launch.cuh"
#include "mma/ring.cuh"

namespace moe::mma {

// A tile's stages are its steps, its adapter's, and then the epilogue's hidden values for each
// chunk of columns. A tile of narrow rows has only its steps, and a tile with no steps has one
// stage with nothing in it. If the consumers widen fp8 weights, a step has one chunk of codes for
// each half of the columns.
template <class Element, MatmulResult kResult, bool kWidensWeights>
class Producer {
 public:
  __device__ Producer(const Problem& problem, const TensorMaps& maps, Shared& shared)
      : problem_(problem),
        maps_(maps),
        shared_(shared),
        ring_(problem, shared),
        schedule_(problem) {}

  __device__ void run() {
    if (warp_ == loading_warps<kResult>(problem_))
      return shared_.relay.run(problem_.beside.stored, kConsumerWarps);
    take_ticket();
    find_next_tile();
    for (;;) {
      Tile tile = next_tile_;
      ring_.wait_until_empty();
      if (warp_ == 0 && is_elected()) ring_.tile() = tile;
      if (tile.rows == 0) break;
      if (problem_.gathers_left) {
        if (kResult != MatmulResult::kWeights && problem_.beside.arrived.counts)
          wait_for_rows(tile);
        if (kMayNarrow && tile.is_narrowing()) {
          load_steps<Loads::kNarrowing>(tile);
          continue;
        }
        load_steps<Loads::kGatheredLeft>(tile);
      } else if (has_relay<kResult>(problem_)) {
        load_steps<Loads::kBesideRelay>(tile);
      } else if (kResult == MatmulResult::kWeights && problem_.gathers_right) {
        load_steps<Loads::kGatheredRight>(tile);
      } else {
        load_steps<Loads::kPlain>(tile);
      }
      load_adapter_steps(tile);
      if (reads_hidden<kResult>(problem_)) load_hidden(tile);
    }
    hand_over(0, has_copies<Element>(problem_));
    asm volatile("cp.async.wait_all;" ::: "memory");
    // Later kernels wait only for this one, and must find the exchange complete too.
    if (problem_.beside.is_second && blockIdx.x == 0) wait_for_earlier_kernels();
  }

 private:
  using OwnCopier = Copier<Element, kResult, kWarpgroupThreads>;
  enum class Loads { kPlain, kGatheredLeft, kGatheredRight, kNarrowing, kBesideRelay };
  static constexpr bool kMayNarrow =
      kResult != MatmulResult::kWeights && !kIsFp8<Element> && !kWidensWeights;

  __device__ void take_ticket() {
    if (warp_ == 0 && lane_id() == 0) ticket_ = tickets_.next(problem_);
  }

  __device__ void find_next_tile() {
    Tile& shared_tile = shared_.next_tiles[tiles_found_++ % 2];
    if (warp_ == 0) {
      Tile tile = schedule_.tile(__shfl_sync(kAllLanes, ticket_, 0));
      if (is_elected()) shared_tile = tile;
    }
    asm volatile("bar.sync 1, %0;" ::"r"(32 * loading_warps<kResult>(problem_)) : "memory");
    next_tile_ = shared_tile;
    next_tokens_ = OwnCopier::load_tokens(problem_, next_tile_);
  }

  __device__ void wait_for_rows(const Tile& tile) {
    const RowWindows& windows = problem_.beside.arrived;
    int last = (tile.row + tile.rows - 1) >> windows.shift;
    spin_until(problem_.beside.report, [&] {
      if (last >= arrived_windows_)
        arrived_windows_ = complete_windows(windows, windows.window_rows());
      bool has_weights = tile.group < problem_.second_member_group ||
                         __all_sync(kAllLanes, have_weights_arrived(windows));
      return (last < arrived_windows_ && has_weights) || (__nanosleep(200), false);
    });
  }

  // TMA cannot gather, so threads copy such an operand. Each warp starts the loads of the other
  // chunks that have its number. The loop decides the kernel's speed once it takes longer than a
  // step's wgmma, so nothing in it depends on the call's options.
  template <Loads kLoads>
  __device__ void load_steps(const Tile& tile) {
    constexpr bool kGathersLeft = kLoads == Loads::kGatheredLeft || kLoads == Loads::kNarrowing;
    constexpr bool kGathersRight = kLoads == Loads::kGatheredRight;
    constexpr bool kGathers = kGathersLeft || kGathersRight;
    bool loads_left = !kGathersLeft && warp_ < tile.row_chunks();
    bool loads_right = !kGathersRight && warp_ * (kWidensWeights ? kHalfChunks : 1) < tile.chunks;
    bool loads_last = kLoads == Loads::kBesideRelay && stands_in_for_relay(tile);
    OwnCopier copier(problem_, tile, next_tokens_);
    constexpr bool kHasCopies = kGathers || kIsFp8<Element>;
    ScaleCopier scale_copier;
    if (kIsFp8<Element>) scale_copier = {problem_, tile, int(threadIdx.x % kWarpgroupThreads)};
    int number = 0;
    if (tile.steps == 0) hand_over(0, kHasCopies);
    // Between the runs, the next tile is prepared. Each part of that ends in a load, which arrives
    // during the following steps.
#pragma unroll 1
    for (int run = 0; run < 3; ++run) {
#pragma unroll 1
      for (int end = tile.steps - 4 + 2 * run; number < end; ++number) {
        Step<Element, kResult> step(problem_, tile, number);
        char *left = ring_.chunk(0), *right = ring_.chunk(problem_.row_chunks);
        if (kGathers) copier.begin(number);
        ring_.wait_until_empty();
        if (loads_right) {
          Corner corner = kLoads == Loads::kNarrowing ? step.narrowing(warp_)
                          : kWidensWeights            ? step.codes(warp_ * kFp8Block)
                                                      : step.right(warp_);
          maps_.load<kResult != MatmulResult::kWeights>(right + warp_ * kChunkBytes, corner,
                                                        ring_.is_full());
        }
        if (loads_last) maps_.load<true>(right + 3 * kChunkBytes, step.right(3), ring_.is_full());
        if (loads_left)
          maps_.load<false>(left + warp_ * kChunkBytes, step.left(warp_), ring_.is_full());
        if (kGathersLeft) copier.copy_left(step, shared_address(left), true);
        if (kGathersRight) copier.copy_right(step, shared_address(right), true);
        if (kIsFp8<Element>) scale_copier.copy(number, ring_.scales());
        hand_over(loads_left + loads_right + loads_last, kHasCopies);
      }
      if (run == 0) take_ticket();
      if (run == 1) find_next_tile();
    }
  }

  // The relay's warp loads nothing, so another also has the last chunk of columns.
  __device__ bool stands_in_for_relay(const Tile& tile) const {
    return warp_ == 2 && tile.chunks == 4;
  }

  __device__ void load_adapter_steps(const Tile& tile) {
    bool loads_left = warp_ < tile.row_chunks(), loads_right = warp_ < tile.chunks;
    bool loads_last = has_relay<kResult>(problem_) && stands_in_for_relay(tile);
    if (kMayNarrow && problem_.narrowing_tiles && loads_left) wait_for_narrow_rows(tile);
#pragma unroll 1
    for (int number = 0; number < adapter_steps<kResult>(problem_, tile); ++number) {
      AdapterStep<Element, kResult> step{problem_, tile, number};
      char* right = ring_.chunk(problem_.row_chunks);
      ring_.wait_until_empty();
      if (loads_right)
        maps_.load<true>(right + warp_ * kChunkBytes, step.right(warp_), ring_.is_full());
      if (loads_last) maps_.load<true>(right + 3 * kChunkBytes, step.right(3), ring_.is_full());
      if (loads_left) maps_.load<false>(ring_.chunk(warp_), step.left(warp_), ring_.is_full());
      hand_over(loads_left + loads_right + loads_last, has_copies<Element>(problem_));
    }
  }

  // Their tiles have lower tickets, so running blocks have them. The lowest of all such tiles that
  // are not stored yet waits for no other, and so every wait ends.
  __device__ void wait_for_narrow_rows(const Tile& tile) const {
    spin_until(problem_.beside.report, [&] {
      return are_tiles_stored_for_tma(stored_narrow_rows(problem_, tile, warp_),
                                      problem_.narrowing_tiles * (kChunkLines / kStripRows));
    });
    __syncwarp();
  }

  __device__ void load_hidden(const Tile& tile) {
    bool loads = loads_hidden(tile);
    for (int chunk = 0; chunk < tile.chunks; ++chunk) {
      ring_.wait_until_empty();
      if (loads) maps_.load<false>(ring_.chunk(warp_), hidden_corner(tile, chunk), ring_.is_full());
      hand_over(loads, problem_.row_tokens);
    }
  }

  // Each warp has one projection of one chunk of rows.
  __device__ Corner hidden_corner(const Tile& tile, int chunk) const {
    return {kHidden + warp_ % kMostProjections, 0,
            tile.row + warp_ / kMostProjections * kChunkLines, tile.column + chunk * kChunkColumns,
            tile.group_end};
  }

  __device__ bool loads_hidden(const Tile& tile) const {
    return warp_ / kMostProjections < tile.row_chunks() &&
           problem_.arrays[hidden_corner(tile, 0).slot].data;
  }

  // The stage is full once each warp's loads have arrived, and any copies of each thread.
  __device__ void hand_over(int loaded_chunks, bool has_copies) {
    if (has_copies) arrive_after_copies(ring_.is_full());
    if (is_elected()) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     ring_.is_full(), loaded_chunks * kChunkBytes);
    }
    ring_.advance();
  }

  const Problem& problem_;
  const TensorMaps& maps_;
  Shared& shared_;
  Ring ring_;
  Schedule<Element, kResult> schedule_;
  Tickets tickets_;
  int ticket_ = 0;
  unsigned tiles_found_ = 0;
  int arrived_windows_ = 0;
  Tile next_tile_;
  int next_tokens_;
  int warp_ = __shfl_sync(kAllLanes, warp_id() - kConsumerWarps, 0);
};

template <class Element, MatmulResult kResult, class Consumer, bool kWidensWeights = false>
MOE_INLINE void run_block(const Problem& problem, const TensorMaps& maps) {
  extern __shared__ __align__(1024) char wgmma_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(wgmma_memory);
  if (threadIdx.x < kMostStages) {
    ptx::mbarrier_init(
        &shared.is_full[threadIdx.x],
        loading_warps<kResult>(problem) + (has_copies<Element>(problem) ? kWarpgroupThreads : 0));
    ptx::mbarrier_init(&shared.is_empty[threadIdx.x], int(kConsumerWarps));
    ptx::fence_proxy_async(ptx::space_shared);
  }
  if (has_relay<kResult>(problem)) {
    if (warp_id() == 0) shared.relay.clear();
    allow_next_launch();  // The exchange starts once all blocks have, so it waits for none in vain.
    if (injects_delay(problem.beside.delays, DelayPoint::kBeforeTiles))
      sleep_in_line(problem.beside.delays);
  }
  __syncthreads();
  if (__shfl_sync(kAllLanes, warp_id(), 0) >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    Producer<Element, kResult, kWidensWeights>(problem, maps, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Consumer(problem, maps, shared).run();
  }
}

template <class Kernel>
void launch_blocks(Kernel kernel, Problem problem, const Launch& launch) {
  problem.stages = problem.input_scales ? kMostFp8Stages : kRingChunks / problem.stage_chunks;
  launch_kernel(kernel, launch.blocks, kBlockThreads, sizeof(Shared), launch.stream,
                problem.beside.is_second, problem, TensorMaps(problem, launch.result));
}

}  // namespace moe::mma
