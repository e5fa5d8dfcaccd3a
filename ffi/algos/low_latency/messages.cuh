// What the calls of the low-latency algorithm have in common: how rows are cut into messages.
#pragma once

#include "algos/call_builder.cuh"
#include "rows/message_chunk.cuh"

namespace moe::low_latency {

// The most that a block takes. Every GPU from sm_80 on has room for it.
constexpr int kMostSharedBytes = 80 * 1024;

// The smallest calls use short messages, which spread their work over more warps.
constexpr int kShortWords = 1, kLongWords = 4;
static_assert(Message<kLongWords>::kBytes == kLongMessageBytes &&
              Message<kLongWords>::kCellBytes == kLongCellBytes);

template <int kWords>
int64_t row_messages(int64_t row_bytes) {
  return ceil_div<int64_t>(row_bytes, Message<kWords>::kBytes);
}

// `messages` counts those of all of a rank's tokens, here and below. Each may go to every rank.
inline bool fits_cells(const Caller& caller, int64_t long_messages) {
  return caller.self.cells_bytes != 0 &&
         long_messages * caller.self.size * Message<kLongWords>::kCellBytes <=
             caller.self.cells_bytes;
}

inline bool takes_short_messages(const Caller& caller, int64_t short_messages) {
  constexpr int kMostPerWarp = 4;
  return short_messages * caller.self.size <= kMostPerWarp * kWarps * caller.self.max_blocks;
}

// A block for every few messages that may arrive, since warps that share an SM slow each other.
inline int blocks_for(const Caller& caller, int64_t messages) {
  constexpr int kPerBlock = 4;
  return std::clamp<int64_t>(ceil_div<int64_t>(messages * caller.self.size, kPerBlock), 1,
                             caller.self.max_blocks);
}

// A block has a message for each peer and each of its `numbers`. They are dealt to the block's
// warps in turn, and these are the present warp's.
class WarpMessages {
 public:
  struct Name {
    int peer;
    int number;
  };

  __device__ WarpMessages(const Comm& comm, Range numbers)
      : numbers_(numbers), ranks_(comm.size()) {}

  __device__ int count() const {
    return ceil_div<unsigned>(max(numbers_.size() * ranks_ - warp_id(), 0), kWarps);
  }

  __device__ Name operator[](int index) const {
    int in_block = warp_id() + index * kWarps, position = small_quotient(in_block, ranks_);
    return {in_block - position * ranks_, numbers_.begin + position};
  }

  template <class Use>
  MOE_INLINE void for_each(Use use) const {
#pragma unroll 1
    for (int index = 0; index < count(); ++index) {
      Name name = (*this)[index];
      use(name.peer, name.number);
    }
  }

 private:
  Range numbers_;
  int ranks_;
};

}  // namespace moe::low_latency
