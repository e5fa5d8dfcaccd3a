// The copies of this rank's experts in the spare slots of the ranks that borrow them.
#pragma once

#include "algos/call_builder.cuh"
#include "rows/copy.cuh"

namespace moe::direct {

constexpr int kFirstSpareBuffer = 0;

// Where the copies of this rank's experts are. The whole block makes it, in its shared memory.
class Copies {
 public:
  // Gives a call the buffers and the shared memory that its kernel needs for this.
  static void add_to(CallBuilder& builder, const Lending& lending) {
    builder.sign({lending.adds_gradients, lending.local_experts, lending.spare_slots,
                  lending.expert_bytes, int(lending.type), lending.matrices});
    for (int matrix = 0; matrix < lending.matrices; ++matrix)
      builder.share(kFirstSpareBuffer + matrix, lending.spare[matrix]);
    builder.block_memory_bytes =
        lending.local_experts * (builder.comm.self.size + 1) * sizeof(int16_t);
  }

  __device__ Copies(const Comm& comm, const Lending& lending, int items)
      : comm_(comm),
        items_(items),
        lending_(lending),
        is_lent_(static_cast<int16_t*>(comm.block_memory())),
        slots_(is_lent_ + lending.local_experts) {
    int experts = lending.local_experts, ranks = comm.size();
    for (int i = threadIdx.x; i < experts * (ranks + 1); i += kThreads)
      is_lent_[i] = i < experts ? 0 : -1;
    __syncthreads();
    for (int i = threadIdx.x; i < ranks * lending.spare_slots; i += kThreads) {
      unsigned expert = unsigned(lending.spare_experts[i]) - comm.rank() * experts;
      if (expert >= experts) continue;
      int borrower = quotient(i, lending.spare_slots);
      slots_[expert * ranks + borrower] = i - borrower * lending.spare_slots;
      is_lent_[expert] = 1;
    }
    __syncthreads();
  }

  // A warp calls `use(expert, offset)` for its chunks of the experts that are lent. It moves each
  // chunk in that `direction`, once for each copy.
  template <class Use>
  MOE_INLINE void for_each_chunk(int item, int chunk_bytes, Direction direction, Use use) const {
    int64_t first = int64_t{item * kWarps + warp_id()} * chunk_bytes;
    int64_t stride = int64_t{items_ * kWarps} * chunk_bytes;
#pragma unroll 1
    for (int expert = 0; expert < lending_.local_experts; ++expert) {
      if (!is_lent_[expert]) continue;
      unsigned turn = 0;
#pragma unroll 1
      for (int64_t offset = first; offset < lending_.expert_bytes; offset += stride) {
        if (turn++ % kPacedChunks == 0) pace_chunks(expert, offset, stride, chunk_bytes, direction);
        use(expert, offset);
      }
    }
  }

  // The whole warp calls `use(copy)` for each copy of an expert's matrix, in order of rank.
  template <class Use>
  MOE_INLINE void for_each_copy(int matrix, int expert, Use use) const {
#pragma unroll 1
    for (int first = 0; first < comm_.size(); first += 32) {
      int rank = first + lane_id(), slot = slot_of(expert, rank);
      char* copy = slot < 0 ? nullptr
                            : comm_.peer_buffer(kFirstSpareBuffer + matrix, rank) +
                                  slot * lending_.expert_bytes;
      for_each_lane(__ballot_sync(kAllLanes, slot >= 0),
                    [&](int lane) { use(shuffle_pointer(copy, lane)); });
    }
  }

  // Stores the work item's part of these matrices of the lent experts in the borrowers' slots.
  template <bool kKnownWide = false>
  MOE_INLINE void lend(int item, Range matrices) const {
    int64_t expert_bytes = lending_.expert_bytes;
    with_widest_chunk<kKnownWide>(expert_bytes, [&](auto chunk) {
#pragma unroll 1
      for (int matrix = matrices.begin; matrix < matrices.end; ++matrix) {
        for_each_chunk(item, chunk.kBytes, Direction::kOut, [&](int expert, int64_t offset) {
          int64_t bytes_left = expert_bytes - offset;
          chunk.load(lending_.own[matrix] + expert * expert_bytes + offset, bytes_left);
          for_each_copy(matrix, expert,
                        [&](char* copy) { chunk.store(copy + offset, bytes_left); });
        });
      }
    });
  }

 private:
  // A paced link serves its bookings in order, where a real one interleaves their packets. So this
  // books about as much at once as a warp of tokens does, or those would starve it.
  static constexpr int kPacedChunks = 8;

  MOE_INLINE void pace_chunks(int expert, int64_t offset, int64_t stride, int chunk_bytes,
                              Direction direction) const {
    unsigned bytes = 0;
#pragma unroll 1
    for (int i = 0; i < kPacedChunks && offset < lending_.expert_bytes; ++i, offset += stride)
      bytes += min(lending_.expert_bytes - offset, int64_t{chunk_bytes});
#pragma unroll 1
    for (int rank = lane_id(); rank - lane_id() < comm_.size(); rank += 32)
      pace(comm_.self(), direction, rank, (slot_of(expert, rank) >= 0) * bytes);
  }

  __device__ int slot_of(int expert, int rank) const {
    return rank < comm_.size() ? slots_[expert * comm_.size() + rank] : -1;
  }

  const Comm& comm_;
  int items_;  // So many work items share the work.
  const Lending& lending_;
  int16_t* is_lent_;  // [local experts]
  int16_t* slots_;    // [local experts, ranks]: the spare slot that holds the copy, or -1
};

}  // namespace moe::direct
