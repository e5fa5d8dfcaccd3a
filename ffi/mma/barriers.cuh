// How the warps of a matmul for Hopper wait for each other.
#pragma once

#include <cuda/ptx>

#include "base/threads.cuh"
#include "comm/atomics.cuh"

namespace moe::mma {

namespace ptx = cuda::ptx;

// Only loads and running warps are waited for, and the exchange of the rank that `exchange` belongs
// to, if that is not null. It ends its waits in time even if it fails.
template <class Done>
MOE_INLINE void spin_until(HostReport* const& exchange, Done is_done) {
  if (is_done()) return;
  Stopwatch watch;
  for (unsigned polls = 1; !is_done(); ++polls) {
    // A store to address 0 ends the kernel as a trap would. With a trap in it, ptxas 13.0 would
    // not let the consumers use the registers that setmaxnreg gives them.
    if (polls % 1024 == 0 && has_waited_too_long(watch, exchange))
      asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull) : "memory");
  }
}

// The barrier gets one of its arrivals once this thread's cp.async copies so far have landed.
MOE_INLINE void arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

}  // namespace moe::mma
