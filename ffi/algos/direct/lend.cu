// Copies experts' weights to the spare slots of the ranks that borrow them, and adds the gradients
// of those copies to the owner's. Experts that nobody borrows and empty slots are never touched.
#include "algos/direct/arrivals.cuh"
#include "algos/direct/copies.cuh"
#include "algos/poison.cuh"
#include "rows/sums.cuh"

namespace moe::direct {
namespace {

MOE_KERNEL lend_weights(MOE_PARAM Call call, MOE_PARAM Lending lending) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kWritesPeers), SendHandshake::kAtStart);
  auto work = [&](int, int item) {
    Copies copies(comm, lending, work_items());
    if (scheduler.handshake.wait()) copies.lend(item, {0, lending.matrices});
  };
  scheduler.run(work, [&] { poison(lending); });
}

template <class F>
MOE_KERNEL add_gradients(MOE_PARAM Call call, MOE_PARAM Lending lending) {
  using RowChunk = typename F::RowChunk;
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kReadsPeers), SendHandshake::kAtStart);
  auto work = [&](int, int item) {
    Copies copies(comm, lending, work_items());
    if (!scheduler.handshake.wait()) return;
#pragma unroll 1
    for (int matrix = 0; matrix < lending.matrices; ++matrix) {
      copies.for_each_chunk(
          item, RowChunk::kBytes, Direction::kIn, [&](int expert, int64_t offset) {
            int64_t bytes_left = lending.expert_bytes - offset;
            char* own = lending.own[matrix] + expert * lending.expert_bytes + offset;
            RowChunk own_chunk, chunk;
            own_chunk.load(own,
                           bytes_left);  // It is added last, so that its load overlaps the rest.
            Total<F> total;
            auto add = [&](const char* copy) {
              chunk.load(copy + offset, bytes_left);
              total.template add<false>(chunk, 1, {});
            };
            copies.for_each_copy(matrix, expert, add);
            total.template add<false>(own_chunk, 1, {});
            total.rounded({}).store(own, bytes_left);
          });
    }
  };
  scheduler.run(work, [&] { poison(lending); });
}

}  // namespace

void launch(const Caller& caller, const Lending& lending, int most_blocks) {
  CallBuilder builder(caller, CallKind::kLending);
  Copies::add_to(builder, lending);
  builder.blocks = std::min(blocks_for(caller, lending.expert_bytes), most_blocks);
  if (!lending.adds_gradients) return builder.launch(preloaded<lend_weights>, lending);
  with_floats(lending.type, is_wide(lending.expert_bytes), [&](auto floats) {
    builder.launch(preloaded<add_gradients<decltype(floats)>>, lending);
  });
}

}  // namespace moe::direct
