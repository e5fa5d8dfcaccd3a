// The grouped matmul for Hopper. A block stays on its SM, and has three warpgroups. The producer
// loads steps into a ring of stages, and runs ahead into the next tile. Each of two consumers
// multiplies 64 rows of the tile, and stores them. Beside an exchange, the producer may wait for a
// tile's rows, or its last warp may tell the exchange which rows are stored.
#include <cuda/ptx>

#include "comm/fault_injection.cuh"
#include "comm/row_windows.cuh"
#include "mma/epilogue.cuh"
#include "mma/tma.cuh"
#include "mma/wgmma.cuh"

namespace moe::mma {
namespace {

namespace ptx = cuda::ptx;

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 4;
constexpr int kConsumerWarps = 4 * kMostRowChunks;
constexpr int kBlockThreads = 32 * (kConsumerWarps + kProducerWarps);
constexpr int kRingChunks = 24;
constexpr int kMostStages = kRingChunks / 2;
constexpr int kStagingBuffers = 2;

struct Shared {
  char ring[kRingChunks][kChunkBytes];
  char staging[kConsumerWarps][kStagingBuffers][kStagingBytes];
  uint64_t is_full[kMostStages];
  uint64_t is_empty[kMostStages];
  Tile tiles[kMostStages];  // A tile comes with its first stage.
  Tile next_tiles[2];       // From the producer's first warp to its others.
  WindowRelay relay;
};
static_assert(sizeof(Shared) <= 227 * 1024);
static_assert(offsetof(Shared, staging) % 1024 == 0, "the swizzle repeats every 1024 bytes");

template <MatmulResult kResult>
MOE_INLINE bool has_relay(const Problem& problem) {
  return kResult == MatmulResult::kOutputs && problem.beside.stored.counts;
}

template <MatmulResult kResult>
MOE_INLINE int loading_warps(const Problem& problem) {
  return kProducerWarps - has_relay<kResult>(problem);
}

// Only the block's own loads and warps are waited for, and an exchange that ends its wait even if
// it fails. So a wait that reaches its deadline is a defect.
template <class Done>
MOE_INLINE void spin_until(const Problem& problem, Done is_done) {
  constexpr uint64_t kLongestWaitNs = 60'000'000'000;
  if (is_done()) return;
  Stopwatch watch;
  for (unsigned polls = 1; !is_done(); ++polls) {
    // A store to address 0 ends the kernel as a trap would. With a trap in it, ptxas 13.0 would
    // not let the consumers use the registers that setmaxnreg gives them.
    if (polls % 1024 == 0 && watch.elapsed_ns() > kLongestWaitNs + problem.beside.longest_wait_ns)
      asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull) : "memory");
  }
}

// A thread's place in the ring. Every thread passes through every stage.
class Ring {
 public:
  __device__ Ring(const Problem& problem, Shared& shared) : problem_(problem), shared_(shared) {}

  __device__ char* chunk(int index) const {
    return shared_.ring[stage_ * problem_.stage_chunks + index];
  }
  __device__ Tile& tile() const { return shared_.tiles[stage_]; }
  __device__ uint64_t* is_full() const { return &shared_.is_full[stage_]; }
  __device__ uint64_t* is_empty() const { return &shared_.is_empty[stage_]; }

  __device__ void wait_until_full() const { wait(is_full(), parity_); }
  __device__ void wait_until_empty() const { wait(is_empty(), parity_ ^ 1); }

  __device__ void advance() {
    if (++stage_ == problem_.stages) stage_ = 0, parity_ ^= 1;
  }

  // Each consumer warp calls this once it has read the stage.
  __device__ static void release(uint64_t* is_empty) {
    if (is_elected()) ptx::mbarrier_arrive(is_empty);
  }

 private:
  __device__ void wait(uint64_t* barrier, uint32_t parity) const {
    spin_until(problem_, [&] { return ptx::mbarrier_try_wait_parity(barrier, parity); });
  }

  const Problem& problem_;
  Shared& shared_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// A tile's stages are its steps, and then the epilogue's hidden values for each chunk of columns.
// A tile with no steps has one stage with nothing in it.
template <class Element, MatmulResult kResult>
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
        load_steps<true, false>(tile);
      } else if (has_relay<kResult>(problem_)) {
        load_steps<false, false, true>(tile);
      } else if (kResult == MatmulResult::kWeights && problem_.gathers_right) {
        load_steps<false, true>(tile);
      } else {
        load_steps<false, false>(tile);
      }
      if (reads_hidden<kResult>(problem_)) load_hidden(tile);
    }
    hand_over(0, problem_.row_tokens);
    asm volatile("cp.async.wait_all;" ::: "memory");
    // Later kernels wait only for this one, and must find the exchange complete too.
    if (problem_.beside.is_second && blockIdx.x == 0) wait_for_earlier_kernels();
  }

 private:
  using OwnCopier = Copier<Element, kResult, kWarpgroupThreads>;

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
    spin_until(problem_, [&] {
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
  template <bool kGathersLeft, bool kGathersRight, bool kHasRelay = false>
  __device__ void load_steps(const Tile& tile) {
    constexpr bool kGathers = kGathersLeft || kGathersRight;
    bool loads_left = !kGathersLeft && warp_ < tile.row_chunks();
    bool loads_right = !kGathersRight && warp_ < tile.chunks;
    bool loads_last = kHasRelay && warp_ == 2 && tile.chunks == 4;  // In place of the relay's warp.
    OwnCopier copier(problem_, tile, next_tokens_);
    int number = 0;
    if (tile.steps == 0) hand_over(0, kGathers);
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
          maps_.load<kResult != MatmulResult::kWeights>(right + warp_ * kChunkBytes,
                                                        step.right(warp_), ring_.is_full());
        }
        if (loads_last) maps_.load<true>(right + 3 * kChunkBytes, step.right(3), ring_.is_full());
        if (loads_left)
          maps_.load<false>(left + warp_ * kChunkBytes, step.left(warp_), ring_.is_full());
        if (kGathersLeft) copier.copy_left(step, shared_address(left), true);
        if (kGathersRight) copier.copy_right(step, shared_address(right), true);
        hand_over(loads_left + loads_right + loads_last, kGathers);
      }
      if (run == 0) take_ticket();
      if (run == 1) find_next_tile();
    }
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

  // The stage is full once each warp's loads have arrived, and each thread's copies if it
  // `gathers`.
  __device__ void hand_over(int loaded_chunks, bool gathers) {
    if (gathers) {
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(ring_.is_full()))
          : "memory");
    }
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

// It is also the epilogue's Memory.
template <class Element, MatmulResult kResult>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, const TensorMaps& maps, Shared& shared)
      : problem_(problem), maps_(maps), shared_(shared), ring_(problem, shared) {}

  __device__ void run() {
    OwnEpilogue epilogue(problem_, *this);
    for (;;) {
      ring_.wait_until_full();
      Tile tile = ring_.tile();
      bool has_rows = tile.rows > row_chunk() * kChunkLines;
      typename OwnEpilogue::Sums sums = {};
      pin<kMostColumnChunks>(sums);
      if (has_rows && tile.steps > 0) {
        if (tile.chunks == 4) {
          multiply<4>(tile, sums, epilogue);
        } else if (tile.chunks == 3) {
          multiply<3>(tile, sums, epilogue);
        } else if (tile.chunks == 2) {
          multiply<2>(tile, sums, epilogue);
        } else {
          multiply<1>(tile, sums, epilogue);
        }
      } else {
        skip(max(tile.steps, 1) + (reads_hidden<kResult>(problem_) && !has_rows ? tile.chunks : 0));
      }
      epilogue.do_all_pieces();
      if (has_relay<kResult>(problem_)) note_stored(epilogue, /*is_last=*/tile.rows == 0);
      if (tile.rows == 0) break;
      if (!has_rows) tile.chunks = 0;
      epilogue.take(sums, tile, warp_ * kStripRows, 0);
    }
    // Shared memory must outlive the stores that read it.
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

  __device__ void store(const Corner& corner, const Strip<Element>& strip) {
    char* staging = shared_.staging[warp_][buffer_];
    buffer_ = (buffer_ + 1) % kStagingBuffers;
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kStagingBuffers - 1>{});
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStripPairs; i += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       matrix_address(staging, i)),
                   "r"(strip.pairs[i]), "r"(strip.pairs[i + 1]), "r"(strip.pairs[i + 2]),
                   "r"(strip.pairs[i + 3])
                   : "memory");
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    maps_.store<kResult == MatmulResult::kWeights>(corner, staging);
  }

  __device__ void load_hidden(const Corner&, int projections, Strip<Element> (&strips)[2]) {
    ring_.wait_until_full();
#pragma unroll
    for (int projection = 0; projection < projections; ++projection) {
      char* strip =
          ring_.chunk(row_chunk() * kMostProjections + projection) + warp_ % 4 * kStagingBytes;
      uint32_t* pairs = strips[projection].pairs;
#pragma unroll
      for (int i = 0; i < kStripPairs; i += 4) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                     : "r"(matrix_address(strip, i))
                     : "memory");
      }
    }
    // TMA's next write to the stage must not overtake these reads.
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    Ring::release(ring_.is_empty());
    ring_.advance();
  }

 private:
  using OwnEpilogue = Epilogue<Element, kResult, kMostColumnChunks, Consumer>;

  __device__ int row_chunk() const { return warp_ / 4; }

  __device__ void note_stored(const OwnEpilogue& epilogue, bool is_last) {
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});  // Their end includes a proxy fence.
    if (is_elected()) {
      if (Range rows = epilogue.rows(); rows.size() > 0)
        shared_.relay.note(problem_.beside.stored, rows, epilogue.end_chunk());
      if (is_last) shared_.relay.note_end();
    }
    __syncwarp();
  }

  // What this lane passes to ldmatrix or stmatrix for four pairs of a strip.
  __device__ static uint32_t matrix_address(const char* strip, int first_pair) {
    return shared_address(strip) + swizzled(lane_id() % 16, first_pair / 2 + lane_id() / 16);
  }

  __device__ void skip(int stages) {
    for (; stages > 0; --stages, ring_.advance()) {
      ring_.wait_until_full();
      __syncwarp();  // All lanes have read the tile.
      Ring::release(ring_.is_empty());
    }
  }

  // While a step is multiplied, the warp does a piece of the last tile's epilogue. Narrow tiles do
  // without, since their time goes to their loads.
  template <int kChunks>
  __device__ void multiply(const Tile& tile, float* sums, OwnEpilogue& epilogue) {
    uint64_t* last_stage = nullptr;
    // The consumers take turns with their pieces where the tile has steps enough, so that one of
    // them keeps the tensor cores busy.
    int pieces = problem_.activation.kind == ActivationKind::kNone ? 4 : 6;
    int period = tile.steps >= 4 * pieces ? 4 : tile.steps >= 2 * pieces ? 2 : 1;
    int turn = row_chunk() * period / 2;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      // wgmma reads through the async proxy, and cp.async has written through the generic one.
      if (problem_.row_tokens) ptx::fence_proxy_async(ptx::space_shared);
      uint32_t left = shared_address(ring_.chunk(row_chunk()));
      uint32_t right = shared_address(ring_.chunk(problem_.row_chunks));
      pin<kChunks>(sums);
      begin_wgmma_group();
#pragma unroll
      for (int i = 0; i < kDepth<Element> / kWgmmaDepth; ++i) {
        wgmma<Element, kResult, kChunks>(sums, wgmma_operand<kIsLeftKMajor<kResult>>(left, i),
                                         wgmma_operand<kIsRightKMajor<kResult>>(right, i));
      }
      end_wgmma_group();
      // This step stays in flight, so only the stage before it is free.
      wait_for_wgmma_groups<1>();
      pin<kChunks>(sums);
      if (step > 0) Ring::release(last_stage);
      last_stage = ring_.is_empty();
      if (kChunks >= 3 && (step & period - 1) == turn && epilogue.has_pieces()) epilogue.do_piece();
    }
    wait_for_wgmma_groups<0>();
    pin<kChunks>(sums);
    Ring::release(last_stage);
  }

  const Problem& problem_;
  const TensorMaps& maps_;
  Shared& shared_;
  Ring ring_;
  int warp_ = __shfl_sync(kAllLanes, warp_id(), 0);
  unsigned buffer_ = 0;
};

template <class Element, MatmulResult kResult>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char wgmma_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(wgmma_memory);
  if (threadIdx.x < kMostStages) {
    ptx::mbarrier_init(
        &shared.is_full[threadIdx.x],
        loading_warps<kResult>(problem) + (problem.row_tokens ? kWarpgroupThreads : 0));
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
    Producer<Element, kResult>(problem, maps, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Consumer<Element, kResult>(problem, maps, shared).run();
  }
}

}  // namespace

void launch_with_wgmma(Problem problem, const Launch& launch) {
  if (problem.arrays[kHidden].data)
    problem.stage_chunks = std::max(problem.stage_chunks, problem.row_chunks * kMostProjections);
  problem.stages = kRingChunks / problem.stage_chunks;
  TensorMaps maps(problem, launch.result);
  with_result(launch.result, [&](auto result) {
    constexpr MatmulResult kResult = decltype(result)::value;
    auto kernel = launch.type == FloatType::kFloat16
                      ? preloaded<wgmma_matmul<__half, kResult>, KernelKind::kHopperOnly>
                      : preloaded<wgmma_matmul<__nv_bfloat16, kResult>, KernelKind::kHopperOnly>;
    cudaLaunchAttribute overlaps{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlaps.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{dim3(launch.blocks), dim3(kBlockThreads), sizeof(Shared),
                              launch.stream,       &overlaps,           problem.beside.is_second};
    check(cudaLaunchKernelEx(&config, kernel, problem, maps), "launching a matmul");
  });
}

}  // namespace moe::mma
