// Loads chunks of rows into a warp's buffers in shared memory, several ahead of the one in use. So
// the loads stay in flight while the warp computes, and take none of its registers.
//
// PTX orders a cp.async after the thread's earlier instructions, and so after the acquire that
// covers the rows. Unlike a bulk copy, it needs no proxy fence. All copies have ended when
// for_each_chunk() returns, so none outlives its work item.
#pragma once

#include "rows/cache.cuh"
#include "rows/formats.h"

namespace moe {

// The whole warp makes every call.
class RowLoader {
 public:
  static constexpr int kBufferBytes = kCodecBufferBytes;

  // A warp has 4, 2 or 1 buffers. More than four gain nothing, and one loses up to a fifth.
  static int bytes_within(int room) {
    return (room >= 4 * kBufferBytes ? 4 : room >= 2 * kBufferBytes ? 2 : 1) * kBufferBytes;
  }

  __device__ RowLoader(char* buffers, int bytes) : buffers_(buffers), total_bytes_(bytes) {}

  // Goes through `bytes` of the rows that `lanes` hold in `row`, a chunk of each row at a time, and
  // calls `use(lane, offset, buffer)`. The chunk is in the buffer, packed if `codec` quantises, and
  // `use` may overwrite it. Plain rows that are not `is_wide` are left for `use` to load.
  template <int kChunkBytes, class Use>
  MOE_INLINE void for_each_chunk(unsigned lanes, const char* row, int bytes, Codec codec,
                                 bool is_wide, Use use) const {
    static_assert(kChunkBytes <= kBufferBytes);
    struct Cursor {
      unsigned lanes;
      int offset;
    };
    auto advance = [&](Cursor& cursor) {
      cursor.lanes &= cursor.lanes - 1;
      if (cursor.lanes == 0) cursor = {lanes, cursor.offset + kChunkBytes};
    };
    if (lanes == 0) return;
    Cursor loaded{lanes, 0}, used{lanes, 0};
    bool has_filled_all = false;
#pragma unroll 1
    for (int position = 0; used.offset < bytes;) {
      char* buffer = buffers_ + position;
      if (has_filled_all) {
        wait_for_oldest();
        use(first_lane(used.lanes), used.offset, buffer);
        advance(used);
        __syncwarp();
      }
      if (loaded.offset < bytes && (is_wide || codec.quantises())) {
        int offset = codec.quantises() ? codec.packed_offset(loaded.offset) : loaded.offset;
        int own = lane_id() * 16;
        start_loading(shared_address(buffer) + own,
                      shuffle_pointer(row, first_lane(loaded.lanes)) + unsigned(offset + own),
                      codec.packed_bytes(min(bytes - loaded.offset, kChunkBytes)) - own);
        advance(loaded);
      }
      // Every turn commits a group, even an empty one, so that wait_for_oldest() can count turns.
      asm volatile("cp.async.commit_group;" ::: "memory");
      position += kBufferBytes;
      if (position == total_bytes_) position = 0, has_filled_all = true;
    }
  }

  // Between two calls of for_each_chunk(), the buffers are free for passing values among lanes.
  template <class T>
  __device__ T* scratch() const {
    return reinterpret_cast<T*>(buffers_);
  }

 private:
  template <int kOffset = 0>
  MOE_INLINE static void start_loading(uint32_t to, const char* from, int bytes) {
    if (kOffset < bytes) {
      // The cache hint gains up to a tenth. But some versions of ptxas before 13.4 can turn it into
      // an illegal instruction here, so of those only the tested one gets it.
#if (CUDART_VERSION == 13000 && __CUDA_ARCH__ == 900) || CUDART_VERSION >= 13040
      asm volatile(
          "cp.async.cg.shared.global.L2::cache_hint [%0 + %2], [%1 + %2], 16, %3;" ::"r"(to),
          "l"(from), "n"(kOffset), "l"(EvictFirst::policy())
          : "memory");
#else
      asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;" ::"r"(to), "l"(from),
                   "n"(kOffset)
                   : "memory");
#endif
    }
    if constexpr (kOffset + 32 * 16 < kBufferBytes)
      start_loading<kOffset + 32 * 16>(to, from, bytes);
  }

  MOE_INLINE void wait_for_oldest() const {
    // Each wait is stricter than the one before it. Written so, they take no branches.
    asm volatile("cp.async.wait_group 3;" ::: "memory");
    if (total_bytes_ < 4 * kBufferBytes) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (total_bytes_ < 2 * kBufferBytes) asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncwarp();
  }

  char* buffers_;
  int total_bytes_;
};

}  // namespace moe
