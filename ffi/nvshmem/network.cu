// device/network.cuh on NVSHMEM, whose addresses are PE numbers.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/network.cuh"
#include "kernels/call_builder.cuh"
#include "nvshmem/session.h"

namespace moe {
namespace network {

__device__ void put_with_signal(void* to, const void* from, int bytes, uint64_t* signal,
                                uint64_t value, int address) {
  nvshmemx_putmem_signal_nbi_warp(to, from, bytes, signal, value, NVSHMEM_SIGNAL_SET, address);
}

// By itself a signal releases nothing.
__device__ void set_signal(uint64_t* signal, uint64_t value, int address) {
  __threadfence_system();
  nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, address);
}

__device__ void add_to_signal(uint64_t* signal, uint64_t value, int address) {
  __threadfence_system();
  nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_ADD, address);
}

// NVSHMEM's own waits have no deadline. A test that succeeds orders the network's writes as they
// do.
__device__ void acquire(uint64_t* signal) { nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, 0); }

}  // namespace network

namespace {

__global__ void complete_puts() { nvshmem_quiet(); }

[[maybe_unused]] const bool kRegistered = register_kernels(complete_puts);

}  // namespace

void Session::flush() const {
  DeviceScope scope(device_);
  complete_puts<<<1, 1, 0, cudaStreamPerThread>>>();
  check(cudaStreamSynchronize(cudaStreamPerThread), "completing NVSHMEM's puts");
}

}  // namespace moe
