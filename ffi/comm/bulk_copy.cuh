// Copies between global memory and a warp's buffers in shared memory. From sm_90 on they are bulk
// asynchronous copies (TMA), each issued by one lane. Before that, the warp makes them itself.
#pragma once

#include "base/threads.cuh"
#include "comm/atomics.cuh"

namespace moe {

// The whole warp makes every call. Addresses and sizes are multiples of 16 bytes. Each of `lanes`
// gives the addresses of one copy.
class BulkCopier {
 public:
#if __CUDA_ARCH__ >= 900
  __device__ void start(uint64_t* barrier) {
    barrier_ = barrier;
    if (lane_id() == 0) cuda::ptx::mbarrier_init(barrier, 1);
    fence_shared();
  }

  // Lets the copies that follow see what the warp has done to its buffers.
  __device__ static void fence_shared() {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
  }

  // Orders the copies that follow after what the warp has acquired in global memory.
  __device__ static void fence_global() { fence_proxy_async_global(); }

  __device__ void load(unsigned lanes, char* buffer, const char* from, uint32_t bytes) {
    loading_ += __popc(lanes) * bytes;
    if (!among(lanes)) return;
    // Nothing that is copied in is read again, so it should be the first to leave the L2 cache.
    // The target must not be named as cluster memory: on sm_120 that compiles to a driver call.
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(buffer)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier_))
        : "memory");
  }

  __device__ void wait_for_loads() {
    constexpr uint64_t kLongestCopyNs = 60'000'000'000;
    __syncwarp();
    if (loading_ == 0) return;
    if (lane_id() == 0) {
      cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                           cuda::ptx::space_shared, barrier_, loading_);
    }
    Stopwatch watch;
    for (unsigned polls = 1; !cuda::ptx::mbarrier_try_wait_parity(barrier_, parity_); ++polls) {
      if (polls % 1024 == 0 && watch.elapsed_ns() > kLongestCopyNs) __trap();
    }
    parity_ ^= 1;
    loading_ = 0;
    __syncwarp();
  }

  __device__ static void store(unsigned lanes, char* to, const char* buffer, uint32_t bytes) {
    if (!among(lanes)) return;
    cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, buffer, bytes);
    cuda::ptx::cp_async_bulk_commit_group();
  }

  // Waits until the buffers of all stores may be written again.
  __device__ static void wait_for_buffers() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    fence_shared();
  }

  // Waits until all stores are done, so that a release covers them.
  __device__ static void wait_for_stores() {
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    fence_global();
    __syncwarp();
  }

  // The barrier's memory may be used for another after this.
  __device__ void stop() {
    wait_for_stores();
    if (lane_id() == 0)
      asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(barrier_)) : "memory");
  }

 private:
  uint64_t* barrier_;
  uint32_t parity_ = 0;
  uint32_t loading_ = 0;
#else
  __device__ void start(uint64_t*) {}
  __device__ static void fence_shared() { __syncwarp(); }
  __device__ static void fence_global() { __syncwarp(); }

  // Past the L1 cache, which may hold what a FIFO's entry had in an earlier step.
  __device__ void load(unsigned lanes, char* buffer, const char* from, uint32_t bytes) {
    copy(lanes, buffer, from, bytes, [](uint4* to, const uint4* from) { *to = __ldcv(from); });
  }
  __device__ static void store(unsigned lanes, char* to, const char* buffer, uint32_t bytes) {
    copy(lanes, to, buffer, bytes, [](uint4* to, const uint4* from) { __stwt(to, *from); });
  }
  __device__ void wait_for_loads() { __syncwarp(); }
  __device__ static void wait_for_buffers() { __syncwarp(); }
  __device__ static void wait_for_stores() { __syncwarp(); }
  __device__ void stop() {}

 private:
  template <class Move>
  __device__ static void copy(unsigned lanes, char* to, const char* from, uint32_t bytes,
                              Move move) {
    for_each_lane(lanes, [&](int lane) {
      auto* target = reinterpret_cast<uint4*>(shuffle_pointer(to, lane));
      auto* source = reinterpret_cast<const uint4*>(shuffle_pointer(from, lane));
#pragma unroll 1
      for (unsigned i = lane_id(); i - lane_id() < bytes / 16; i += 32) {
        if (i < bytes / 16) move(target + i, source + i);
        __syncwarp();
      }
    });
  }
#endif
};

}  // namespace moe
