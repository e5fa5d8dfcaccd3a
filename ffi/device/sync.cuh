// Flags that other GPUs read and write, and the clock behind every deadline.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "device/workspace.h"

namespace moe {

__device__ __forceinline__ auto flag_ref(uint64_t& flag) {
  return cuda::atomic_ref<uint64_t, cuda::thread_scope_system>(flag);
}

__device__ __forceinline__ uint64_t load_relaxed(uint64_t& flag) {
  return flag_ref(flag).load(cuda::memory_order_relaxed);
}

__device__ __forceinline__ uint64_t load_acquire(uint64_t& flag) {
  return flag_ref(flag).load(cuda::memory_order_acquire);
}

__device__ __forceinline__ void store_relaxed(uint64_t& flag, uint64_t value) {
  flag_ref(flag).store(value, cuda::memory_order_relaxed);
}

// After __syncthreads(), the release covers what the whole block has read and written.
__device__ __forceinline__ void store_release(uint64_t& flag, uint64_t value) {
  flag_ref(flag).store(value, cuda::memory_order_release);
}

// For a flag that only this GPU reads, which spares the wait for the links.
__device__ __forceinline__ void store_release_here(uint64_t& flag, uint64_t value) {
  cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(flag).store(value,
                                                                    cuda::memory_order_release);
}

// PTX makes these 16-byte accesses atomic.
__device__ __forceinline__ void store_note(Note& to, uint64_t value, uint64_t flag) {
  asm volatile(
      "{ .reg .b128 note; mov.b128 note, {%1, %2}; st.relaxed.sys.global.b128 [%0], note; }" ::"l"(
          &to),
      "l"(value), "l"(flag)
      : "memory");
}

__device__ __forceinline__ Note load_note(const Note& from) {
  Note note;
  asm volatile(
      "{ .reg .b128 note; ld.relaxed.sys.global.b128 note, [%2]; mov.b128 {%0, %1}, note; }"
      : "=l"(note.value), "=l"(note.flag)
      : "l"(&from));
  return note;
}

__device__ __forceinline__ Note acquire_note(const Note& from) {
  Note note;
  asm volatile(
      "{ .reg .b128 note; ld.acquire.sys.global.b128 note, [%2]; mov.b128 {%0, %1}, note; }"
      : "=l"(note.value), "=l"(note.flag)
      : "l"(&from)
      : "memory");
  return note;
}

// With it, this thread's later stores release what came before.
__device__ __forceinline__ void fence_release() {
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
}

// From sm_90 on, a kernel may be launched while the one before it ends.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ __forceinline__ void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Of two ranks that each store, fence and then load the other's word, at least one sees it.
__device__ __forceinline__ void fence_sequential() {
  cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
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

// One warp in eight also gets a random delay, so that those that do fall behind the rest.
inline __device__ __noinline__ void delay(const Delays& delays) {
  uint32_t draw = (uint32_t(clock()) + threadIdx.x / 32) * 0x9e3779b1;
  uint64_t duration_ns = delays.fixed_ns + (draw >> 29 ? 0 : __umulhi(draw << 3, delays.random_ns));
  for (Stopwatch watch; watch.elapsed_ns() < duration_ns;) __nanosleep(100);
}

}  // namespace moe
