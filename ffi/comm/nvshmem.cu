#include <nvshmem.h>
#include <nvshmemx.h>

#include "base/common.h"
#include "base/kernels.h"
#include "comm/nvshmem.h"

namespace moe::nvshmem {

__device__ void put_signal(void* to, const void* from, int bytes, uint64_t* flag, uint64_t value,
                           int pe) {
  nvshmemx_putmem_signal_nbi_warp(to, from, bytes, flag, value, NVSHMEM_SIGNAL_SET, pe);
}

// By itself an NVSHMEM signal releases nothing, hence the fences.
__device__ void set_signal(uint64_t* flag, uint64_t value, int pe) {
  __threadfence_system();
  nvshmemx_signal_op(flag, value, NVSHMEM_SIGNAL_SET, pe);
}

__device__ void add_to_signal(uint64_t* flag, uint64_t value, int pe) {
  __threadfence_system();
  nvshmemx_signal_op(flag, value, NVSHMEM_SIGNAL_ADD, pe);
}

// NVSHMEM's own waits have no deadline. A test that succeeds orders the network's writes as well.
__device__ void acquire(uint64_t* flag) { nvshmem_uint64_test(flag, NVSHMEM_CMP_GE, 0); }

static __global__ void quiet() { nvshmem_quiet(); }

void launch_quiet(cudaStream_t stream) { preloaded<quiet><<<1, 1, 0, stream>>>(); }

}  // namespace moe::nvshmem
