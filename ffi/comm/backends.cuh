// The two ways in which what a rank writes to its outbox reaches a peer's inbox. comm.cuh says what
// each function promises. A module is compiled for one back end, so the choice costs nothing.
#pragma once

#include "base/threads.cuh"
#include "comm/atomics.cuh"
#include "comm/nvshmem.h"

namespace moe {

// The way to one peer, for a back end that cannot store there itself.
struct Link {
  bool is_self;
  int pe;
  int64_t shift;  // From an address in the outbox to the symmetric address in the peer's inbox.

  __device__ uint64_t* remote(const void* local) const {
    return reinterpret_cast<uint64_t*>(reinterpret_cast<uint64_t>(local) + shift);
  }
};

// The peer's workspace is mapped here, so the outbox is the peer's inbox itself.
struct PeerMemoryBackend {
  static constexpr bool kIsNetwork = false;

  __device__ static void put_signal(Link, const void*, int, uint64_t& flag, uint64_t value) {
    if (lane_id() == 0) store_release(flag, value);
  }
  __device__ static void signal(Link, uint64_t& flag, uint64_t value) {
    store_release(flag, value);
  }
  __device__ static void raise(Link, uint64_t& flag, uint64_t value) { store_release(flag, value); }
  __device__ static void acquire(uint64_t&) {}
};

// The outbox is in a local mirror of the workspace, from which NVSHMEM copies it to the peer.
// Without NVLink, NVSHMEM's manual and the device headers of version 3.4 promise only this:
//
// - A put's signal follows that put's bytes, and orders no other put. So every put has a signal.
// - Signals of different operations may overtake each other. So credits are added, and a flag is
//   set again only after its credit.
// - A plain load may see a flag before the bytes. NVSHMEM's tests close that gap: see acquire().
// - A lone signal releases nothing, so a fence goes before it.
// - The source of a non-blocking put is free after nvshmem_quiet. We go beyond that promise: no
//   call waits for its puts, and a source is reused once the peer is known to have read it. That is
//   known of an entry by its credit, of a batch header by the peer's next one, and of anything once
//   the peer has begun the next call.
struct NvshmemBackend {
  static constexpr bool kIsNetwork = true;

  __device__ static void put_signal(Link to, const void* data, int bytes, uint64_t& flag,
                                    uint64_t value) {
    if (lane_id() == 0) store_release_gpu(flag, value);
    if (to.is_self) return;
    nvshmem::put_signal(to.remote(data), data, bytes, to.remote(&flag), value, to.pe);
  }
  __device__ static void signal(Link to, uint64_t& flag, uint64_t value) {
    to.is_self ? store_release(flag, value) : nvshmem::set_signal(to.remote(&flag), value, to.pe);
  }
  // Signals may overtake each other, so it adds the difference from the mirror's last value.
  __device__ static void raise(Link to, uint64_t& flag, uint64_t value) {
    if (!to.is_self) nvshmem::add_to_signal(to.remote(&flag), value - flag, to.pe);
    store_release(flag, value);
  }
  __device__ static void acquire(uint64_t& flag) { nvshmem::acquire(&flag); }
};

#ifdef MOE_NVSHMEM
using Backend = NvshmemBackend;
#else
using Backend = PeerMemoryBackend;
#endif

}  // namespace moe
