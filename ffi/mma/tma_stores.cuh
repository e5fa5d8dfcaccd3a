// How a consumer warp of the matmuls for Hopper stores strips: through shared memory, from which
// TMA takes them while the warp goes on.
#pragma once

#include "mma/ring.cuh"

namespace moe::mma {

// What this lane passes to ldmatrix or stmatrix for four pairs of a strip.
MOE_INLINE uint32_t matrix_address(const char* strip, int first_pair) {
  return shared_address(strip) + swizzled(lane_id() % 16, first_pair / 2 + lane_id() / 16);
}

template <MatmulResult kResult>
class TmaStores {
 public:
  __device__ TmaStores(const Problem& problem, const TensorMaps& maps, Shared& shared, int warp)
      : problem_(problem), maps_(maps), shared_(shared), warp_(warp) {}

  template <class Element>
  __device__ void store(const Corner& corner, const Strip<Element>& strip) {
    if constexpr (Strip<Element>::kIsFloat32) {
      StripMemory<Element>{problem_, nullptr}.store(corner, strip);
    } else {
      char* staging = take_staging();
#pragma unroll
      for (int i = 0; i < kStripPairs; i += 4) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         matrix_address(staging, i)),
                     "r"(strip.pairs[i]), "r"(strip.pairs[i + 1]), "r"(strip.pairs[i + 2]),
                     "r"(strip.pairs[i + 3])
                     : "memory");
      }
      store_staged(corner, staging);
    }
  }

  // Room for a strip of 16-bit values, which the warp fills and then passes to store_staged().
  __device__ char* take_staging() {
    char* staging = shared_.staging[warp_][buffer_];
    buffer_ = (buffer_ + 1) % kStagingBuffers;
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kStagingBuffers - 1>{});
    __syncwarp();
    return staging;
  }

  __device__ void store_staged(const Corner& corner, const char* staging) const {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    maps_.store<kResult == MatmulResult::kWeights>(corner, staging);
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish() const { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{}); }

 private:
  const Problem& problem_;
  const TensorMaps& maps_;
  Shared& shared_;
  int warp_;
  unsigned buffer_ = 0;
};

}  // namespace moe::mma
