// Copies experts' weights to the spare slots of the ranks that borrow them, and adds the gradients
// of those copies to the owner's. Experts that nobody borrows and empty slots are never touched.
#include "algos/direct/arrivals.cuh"
#include "algos/poison.cuh"
#include "rows/sums.cuh"

namespace moe::direct {
namespace {

constexpr int kSpareBuffer = 0;

// Where the copies of this rank's experts are. The whole block makes it, in its shared memory.
class Copies {
 public:
  static int shared_bytes(const Lending& lending, int ranks) {
    return lending.local_experts * (ranks + 1) * sizeof(int16_t);
  }

  __device__ Copies(const Comm& comm, const Lending& lending)
      : comm_(comm),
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

  // A warp calls `use(expert, offset)` for its chunks of the experts that are lent.
  template <class Use>
  MOE_INLINE void for_each_chunk(int item, int chunk_bytes, Use use) const {
    int64_t first = int64_t{item * kWarps + warp_id()} * chunk_bytes;
    int64_t stride = int64_t{work_items() * kWarps} * chunk_bytes;
#pragma unroll 1
    for (int expert = 0; expert < lending_.local_experts; ++expert) {
      if (!is_lent_[expert]) continue;
#pragma unroll 1
      for (int64_t offset = first; offset < lending_.expert_bytes; offset += stride)
        use(expert, offset);
    }
  }

  // The whole warp calls `use(copy)` for each copy of an expert, in order of rank.
  template <class Use>
  MOE_INLINE void for_each_copy(int expert, Use use) const {
#pragma unroll 1
    for (int first = 0; first < comm_.size(); first += 32) {
      int rank = first + lane_id();
      int slot = rank < comm_.size() ? slots_[expert * comm_.size() + rank] : -1;
      char* copy =
          slot < 0 ? nullptr : comm_.peer_buffer(kSpareBuffer, rank) + slot * lending_.expert_bytes;
      for_each_lane(__ballot_sync(kAllLanes, slot >= 0),
                    [&](int lane) { use(shuffle_pointer(copy, lane)); });
    }
  }

 private:
  const Comm& comm_;
  const Lending& lending_;
  int16_t* is_lent_;  // [local experts]
  int16_t* slots_;    // [local experts, ranks]: the spare slot that holds the copy, or -1
};

MOE_KERNEL lend_weights(MOE_PARAM Call call, MOE_PARAM Lending lending) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kWritesPeers), SendHandshake::kAtStart);
  auto work = [&](int, int item) {
    Copies copies(comm, lending);
    if (!scheduler.handshake.wait()) return;
    with_widest_chunk(lending.expert_bytes, [&](auto chunk) {
      copies.for_each_chunk(item, chunk.kBytes, [&](int expert, int64_t offset) {
        int64_t bytes_left = lending.expert_bytes - offset;
        chunk.load(lending.own + expert * lending.expert_bytes + offset, bytes_left);
        copies.for_each_copy(expert, [&](char* copy) { chunk.store(copy + offset, bytes_left); });
      });
    });
  };
  scheduler.run(
      work, [&] { fill_bytes(lending.spare, lending.spare_slots * lending.expert_bytes, kNans); });
}

template <class F>
MOE_KERNEL add_gradients(MOE_PARAM Call call, MOE_PARAM Lending lending) {
  using RowChunk = typename F::RowChunk;
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kReadsPeers), SendHandshake::kAtStart);
  auto work = [&](int, int item) {
    Copies copies(comm, lending);
    if (!scheduler.handshake.wait()) return;
    copies.for_each_chunk(item, RowChunk::kBytes, [&](int expert, int64_t offset) {
      int64_t bytes_left = lending.expert_bytes - offset;
      char* own = lending.own + expert * lending.expert_bytes + offset;
      RowChunk own_chunk, chunk;
      own_chunk.load(own, bytes_left);  // It is added last, so that its load overlaps the rest.
      Total<F> total;
      copies.for_each_copy(expert, [&](const char* copy) {
        chunk.load(copy + offset, bytes_left);
        total.template add<false>(chunk, 1, {});
      });
      total.template add<false>(own_chunk, 1, {});
      total.rounded({}).store(own, bytes_left);
    });
  };
  scheduler.run(
      work, [&] { fill_bytes(lending.own, lending.local_experts * lending.expert_bytes, kNans); });
}

}  // namespace

void launch(const Caller& caller, const Lending& lending) {
  CallBuilder builder(caller, CallKind::kLending);
  builder.sign({lending.adds_gradients, lending.local_experts, lending.spare_slots,
                lending.expert_bytes, int(lending.type)});
  builder.share(kSpareBuffer, lending.spare);
  builder.blocks = blocks_for(caller, lending.expert_bytes);
  builder.block_memory_bytes = Copies::shared_bytes(lending, caller.self.size);
  if (!lending.adds_gradients) return builder.launch(preloaded<lend_weights>, lending);
  with_floats(lending.type, is_wide(lending.expert_bytes), [&](auto floats) {
    builder.launch(preloaded<add_gradients<decltype(floats)>>, lending);
  });
}

}  // namespace moe::direct
