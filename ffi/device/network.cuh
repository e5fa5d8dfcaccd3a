// What the kernels need of a network. The stream transport is compiled a second time, with
// MOE_OVER_NETWORK, for the module in ffi/nvshmem, which defines these functions.
#pragma once

#include <cstdint>

namespace moe {

#ifdef MOE_OVER_NETWORK
constexpr bool kOverNetwork = true;
#else
constexpr bool kOverNetwork = false;
#endif

// Pointers are symmetric addresses. None of the first three waits for the other side.
namespace network {

// The whole warp calls it. The signal arrives after the bytes.
__device__ void put_with_signal(void* to, const void* from, int bytes, uint64_t* signal,
                                uint64_t value, int address);
__device__ void set_signal(uint64_t* signal, uint64_t value, int address);
__device__ void add_to_signal(uint64_t* signal, uint64_t value, int address);
// Lets this thread read what came before a signal that it has seen.
__device__ void acquire(uint64_t* signal);

}  // namespace network
}  // namespace moe
