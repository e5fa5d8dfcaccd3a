// Every ordered access and fence, named as in PTX, and the clock behind every deadline. The scope
// is the system unless a name says otherwise.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>
#include <cuda/std/bit>

#include "comm/workspace.h"

namespace moe {

template <cuda::thread_scope kScope = cuda::thread_scope_system, class Word>
MOE_INLINE auto atomic(Word& word) {
  return cuda::atomic_ref<Word, kScope>(word);
}

MOE_INLINE uint64_t load_relaxed(uint64_t& flag) {
  return atomic(flag).load(cuda::memory_order_relaxed);
}

MOE_INLINE uint64_t load_acquire(uint64_t& flag) {
  return atomic(flag).load(cuda::memory_order_acquire);
}

MOE_INLINE void store_relaxed(uint64_t& flag, uint64_t value) {
  atomic(flag).store(value, cuda::memory_order_relaxed);
}

// After __syncthreads(), the release covers what the whole block has read and written.
MOE_INLINE void store_release(uint64_t& flag, uint64_t value) {
  atomic(flag).store(value, cuda::memory_order_release);
}

// For a flag that only this GPU reads. It need not wait for stores that are crossing a link.
MOE_INLINE void store_release_gpu(uint64_t& flag, uint64_t value) {
  atomic<cuda::thread_scope_device>(flag).store(value, cuda::memory_order_release);
}

// Accesses of 16 bytes. What a link may do to them is in comm/flagged.cuh.
#define MOE_LOAD_B128(order, halves, from, ...)                                                \
  asm volatile("{ .reg .b128 w; ld." order ".sys.global.b128 w, [%2]; mov.b128 {%0, %1}, w; }" \
               : "=l"(halves.x), "=l"(halves.y)                                                \
               : "l"(&from)                                                                    \
               : __VA_ARGS__)

template <class Word, class = std::enable_if_t<sizeof(Word) == 16>>
MOE_INLINE Word load_relaxed(const Word& from) {
  ulonglong2 halves;
  MOE_LOAD_B128("relaxed", halves, from);
  return cuda::std::bit_cast<Word>(halves);
}

MOE_INLINE FlaggedWord load_acquire(const FlaggedWord& from) {
  ulonglong2 halves;
  MOE_LOAD_B128("acquire", halves, from, "memory");
  return cuda::std::bit_cast<FlaggedWord>(halves);
}

template <class Word, class = std::enable_if_t<sizeof(Word) == 16>>
MOE_INLINE void store_relaxed(Word& to, Word word) {
  auto halves = cuda::std::bit_cast<ulonglong2>(word);
  asm volatile(
      "{ .reg .b128 w; mov.b128 w, {%1, %2}; st.relaxed.sys.global.b128 [%0], w; }" ::"l"(&to),
      "l"(halves.x), "l"(halves.y)
      : "memory");
}

// With it, this thread's later relaxed stores release what came before.
MOE_INLINE void fence_release() {
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
}

// With it, this thread's earlier relaxed loads acquire. From sm_90 on it waits for no stores.
MOE_INLINE void fence_acquire() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_system);
#endif
}

// Of two ranks that each store, fence and then load the other's word, at least one sees it.
MOE_INLINE void fence_sc() {
  cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
}

// With it, this thread's later loads by TMA see what it has acquired in global memory. They go
// through the async proxy, while other threads' stores go through the generic one.
MOE_INLINE void fence_proxy_async_global() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
#endif
}

// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it ends.
MOE_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

MOE_INLINE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The clock starts at the first look, so a wait that ends quickly never reads it.
class Stopwatch {
 public:
  __device__ uint64_t elapsed_ns() {
    uint64_t now = cuda::ptx::get_sreg_globaltimer();
    if (start_ns_ == 0 || now < start_ns_) start_ns_ = now;  // The driver may set the clock back.
    return now - start_ns_;
  }

 private:
  uint64_t start_ns_ = 0;
};

// Whether a wait for other work on the same GPU has lasted so long that it must be a defect. That
// work may itself wait for peers, at most three times in a row. If it cannot, `host` is null.
MOE_INLINE bool has_waited_too_long(Stopwatch& watch, HostReport* host) {
  constexpr uint64_t kLongestWorkNs = 60'000'000'000;
  uint64_t waited_ns = watch.elapsed_ns();
  return waited_ns > kLongestWorkNs &&
         (!host || waited_ns > kLongestWorkNs + 4 * load_relaxed(host->longest_timeout_ns));
}

}  // namespace moe
