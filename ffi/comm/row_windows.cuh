// The ordering behind comm/row_windows.h. Both kernels run on one GPU, in one synchronization
// domain, so the device's scope is enough. Lane i of a warp looks after window i.
#pragma once

#include "base/threads.cuh"
#include "comm/atomics.cuh"
#include "comm/row_windows.h"

namespace moe {

static_assert(kRowWindows == 32);

// The whole warp calls it. Whoever counts these rows sees all that the warp has written or seen.
MOE_INLINE void add_to_window(const RowWindows& windows, int window, uint32_t amount) {
  __syncwarp();
  if (lane_id() == 0) {
    atomic<cuda::thread_scope_device>(windows.counts[window])
        .fetch_add(amount, cuda::memory_order_release);
  }
}

MOE_INLINE uint32_t acquire_count(const RowWindows& windows, int index) {
  return atomic<cuda::thread_scope_device>(windows.counts[index]).load(cuda::memory_order_acquire);
}

// The whole warp calls it, with the count at which each lane's window is complete. Returns how many
// windows are complete without a gap, and all lanes then see what was written for those.
MOE_INLINE int complete_windows(const RowWindows& windows, uint32_t full_count) {
  uint32_t count = acquire_count(windows, lane_id());
  __syncwarp();
  return first_lane(__ballot_sync(kAllLanes, lane_id() >= windows.windows || count < full_count));
}

// Once it is true, this thread's loads by TMA see the borrowed weights.
MOE_INLINE bool have_weights_arrived(const RowWindows& windows) {
  if (acquire_count(windows, RowWindows::kWeights) == 0) return false;
  fence_proxy_async_global();
  return true;
}

// A fence of the device's scope takes microseconds while stores are crossing a link, and a warp
// that multiplies cannot wait that long. So it only notes its rows in this, in shared memory, and a
// warp that has nothing else to do passes the counts on.
class WindowRelay {
 public:
  // One warp calls it, before a block barrier.
  __device__ void clear() { counts_[lane_id()] = 0; }

  // One thread calls these two for its warp, whose stores of the rows must be complete.
  __device__ void note(const RowWindows& windows, Range rows, uint32_t per_row) {
    int window = rows.begin >> windows.shift, cut = min((window + 1) << windows.shift, rows.end);
    add(window, (cut - rows.begin) * per_row);
    if (cut < rows.end) add(window + 1, (rows.end - cut) * per_row);
  }
  __device__ void note_end() { add(kEnds, 1); }

  // A whole warp calls it, and returns once so many warps have ended. Their waits have deadlines.
  __device__ void run(const RowWindows& windows, int warps) {
    for (int ended = 0, is_last = false; !is_last; __nanosleep(400)) {
      is_last = ended == warps;
      __syncwarp();
      uint32_t count = atomic<cuda::thread_scope_block>(counts_[lane_id()])
                           .exchange(0, cuda::memory_order_acquire);
      ended += __shfl_sync(kAllLanes, count, kEnds);
      if (count != 0 && lane_id() != kEnds) {
        atomic<cuda::thread_scope_device>(windows.counts[lane_id()])
            .fetch_add(count, cuda::memory_order_release);
      }
    }
  }

 private:
  static constexpr int kEnds = kRowWindows - 1;

  __device__ void add(int index, uint32_t amount) {
    atomic<cuda::thread_scope_block>(counts_[index]).fetch_add(amount, cuda::memory_order_release);
  }

  uint32_t counts_[kRowWindows];
};

}  // namespace moe
