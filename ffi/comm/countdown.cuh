// Finds the last of some blocks of one kernel to finish a task. No block waits for another.
//
// The counter lies in scratch memory, which may hold anything, and clearing that would take a
// launch of its own. So a counter in use carries a mark in its upper 56 bits: the first block to
// find none sets it, and the last block removes it. No earlier counter therefore leaves a mark
// behind, and other data has those very bits in one of 2^56 cases.
#pragma once

#include "comm/atomics.cuh"

namespace moe {

// All threads of a block make both calls. The sooner the first, the less the second has to wait.
class Countdown {
 public:
  static constexpr int kMostBlocks = 255;

  __device__ Countdown(uint64_t& counter, int blocks) : counter_(counter), blocks_(blocks) {
    if (threadIdx.x == 0 && blocks > 1) seen_ = on_gpu().load(cuda::memory_order_relaxed);
  }

  // A block barrier. The one block that gets true sees what all of them wrote before their call.
  __device__ bool is_last() {
    __syncthreads();
    if (blocks_ == 1) return true;
    bool is_last = false;
    if (threadIdx.x == 0) {
      // If this fails, another block has set the mark, which stays until this one has counted.
      if ((seen_ & ~uint64_t{kMostBlocks}) != kMark)
        atomicCAS(reinterpret_cast<unsigned long long*>(&counter_), seen_, kMark);
      is_last = on_gpu().fetch_add(1, cuda::memory_order_acq_rel) == kMark + blocks_ - 1;
      if (is_last) on_gpu().store(0, cuda::memory_order_relaxed);
    }
    return __syncthreads_or(is_last);
  }

 private:
  // Each half is a float32 NaN that no arithmetic gives.
  static constexpr uint64_t kMark = 0xffa7d93b7fc5e200;

  __device__ cuda::atomic_ref<uint64_t, cuda::thread_scope_device> on_gpu() const {
    return atomic<cuda::thread_scope_device>(counter_);
  }

  uint64_t& counter_;
  int blocks_;
  uint64_t seen_ = 0;
};

}  // namespace moe
