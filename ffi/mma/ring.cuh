// The shared memory of a block of the matmuls for Hopper, and its ring of stages.
#pragma once

#include "comm/row_windows.cuh"
#include "mma/barriers.cuh"
#include "mma/scales.cuh"
#include "mma/tma.cuh"

namespace moe::mma {

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 4;
constexpr int kConsumerWarps = 4 * kMostRowChunks;
constexpr int kBlockThreads = 32 * (kConsumerWarps + kProducerWarps);
constexpr int kRingChunks = 24;
constexpr int kMostStages = kRingChunks / 2;
constexpr int kMostFp8Stages = 4;  // There is no room for the scales of more.
constexpr int kStagingBuffers = 2;

struct Shared {
  char ring[kRingChunks][kChunkBytes];
  char staging[kConsumerWarps][kStagingBuffers][kStagingBytes];
  StepScales scales[kMostFp8Stages];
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
  return kResult != MatmulResult::kWeights && problem.beside.stored.counts;
}

template <MatmulResult kResult>
MOE_INLINE int loading_warps(const Problem& problem) {
  return kProducerWarps - has_relay<kResult>(problem);
}

// Whether the producer's threads copy a part of each step, beside what TMA loads.
template <class Element>
MOE_INLINE bool has_copies(const Problem& problem) {
  return kIsFp8<Element> || problem.row_tokens;
}

// A thread's place in the ring. Every thread passes through every stage.
class Ring {
 public:
  __device__ Ring(const Problem& problem, Shared& shared) : problem_(problem), shared_(shared) {}

  __device__ char* chunk(int index) const {
    return shared_.ring[stage_ * problem_.stage_chunks + index];
  }
  __device__ StepScales& scales() const { return shared_.scales[stage_]; }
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

  // A consumer warp passes stages that it has no use for.
  __device__ void skip(int stages) {
    for (; stages > 0; --stages, advance()) {
      wait_until_full();
      __syncwarp();  // All lanes have read the tile.
      release(is_empty());
    }
  }

 private:
  __device__ void wait(uint64_t* barrier, uint32_t parity) const {
    spin_until(problem_.beside.report,
               [&] { return ptx::mbarrier_try_wait_parity(barrier, parity); });
  }

  const Problem& problem_;
  Shared& shared_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace moe::mma
