// How the blocks of one kernel tell each other that tiles of a result are stored.
#pragma once

#include "comm/atomics.cuh"

namespace moe {

// One thread calls it, after a barrier among all that have stored the tile.
MOE_INLINE void count_stored_tile(int32_t& count) {
  atomic<cuda::thread_scope_device>(count).fetch_add(1, cuda::memory_order_release);
}

// A thread that gets true sees all that was stored, with plain loads and with cp.async.
MOE_INLINE bool are_tiles_stored(int32_t& count, int tiles) {
  return atomic<cuda::thread_scope_device>(count).load(cuda::memory_order_acquire) >= tiles;
}

// Its loads by TMA then see it too.
MOE_INLINE bool are_tiles_stored_for_tma(int32_t& count, int tiles) {
  if (!are_tiles_stored(count, tiles)) return false;
  fence_proxy_async_global();
  return true;
}

}  // namespace moe
