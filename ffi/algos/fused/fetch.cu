// Brings a matmul its tokens and its borrowed weights. The experts' rank pulls the tokens, since
// only it knows in which order they are needed, and so no flag has to cross a link for them.
//
// The first work items lend weights, and give their SMs to the matmul when they are done, which on
// most ranks is at once. Spare slots have the last rows, so their weights have time to arrive.
#include "algos/direct/copies.cuh"
#include "algos/fused/kernels.h"
#include "algos/fused/visits.cuh"
#include "algos/poison.cuh"

namespace moe::fused {
namespace {

// The call has one phase. The flags of the next say that an item has lent what the matmul needs.
constexpr int kHasLent = 1;
constexpr int kXBuffer = direct::kFirstSpareBuffer + Lending::kMostMatrices;

// Copies the tokens whose first row is among the visit's.
MOE_INLINE void pull_tokens(const Comm& comm, const Fetch& fetch, const Visits& visits,
                            const Visit& visit) {
  using RowChunk = Chunk<uint4, RowLoader::kBufferBytes / 512>;
  int bytes = fetch.arrivals.row_bytes, source = visits.source(visit);
  unsigned earlier = __ballot_sync(kAllLanes, unsigned(visit.choice_row) < unsigned(visit.row));
  bool pulls = visit.arrival >= 0 && visits.choice() == 0 && !(earlier & visits.lanes_of_token());
  const char* from =
      comm.peer_buffer(kXBuffer, source) + int64_t{visits.source_token(visit)} * bytes;
  char* to = fetch.arrived + int64_t{visit.arrival} * bytes;
  pace(comm.self(), Direction::kIn, source, pulls * bytes);
  inject_delay(comm.self(), DelayPoint::kBeforeArrival);
  auto store = [&](int lane, int offset, char* buffer) {
    RowChunk chunk;
    chunk.load_shared(buffer);
    chunk.store(shuffle_pointer(to, lane) + offset, bytes - offset);
  };
  direct::loader_of(comm).for_each_chunk<RowChunk::kBytes>(__ballot_sync(kAllLanes, pulls), from,
                                                           bytes, Codec{}, /*is_wide=*/true, store);
}

MOE_INLINE void pull_all(const Comm& comm, const Fetch& fetch, const RowWindows& arrived) {
  Visits visits(comm, fetch.arrivals, arrived);
  // Counting takes a fence, so a warp waits with that until it leaves a window.
  int window = 0, uncounted = 0;
  auto count = [&] {
    if (arrived.counts && uncounted != 0) add_to_window(arrived, window, uncounted);
    uncounted = 0;
  };
  visits.run(nullptr, [&](const Visit& visit) {
    if (visit.window != window) count(), window = visit.window;
    pull_tokens(comm, fetch, visits, visit);
    uncounted += visit.places;
    return true;
  });
  count();
}

// The last item always pulls.
struct Roles {
  int end_of_lenders;
  int first_puller;
};

MOE_KERNEL fetch_tokens(MOE_PARAM Call call, MOE_PARAM Fetch fetch, MOE_PARAM RowWindows arrived,
                        MOE_PARAM Roles roles) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kReadsAndWritesPeers), SendHandshake::kAtStart);
  auto work = [&](int, int item) {
    if (!scheduler.handshake.wait()) return;
    if (item < roles.end_of_lenders) {
      direct::Copies copies(comm, fetch.lending, roles.end_of_lenders);
      inject_delay(comm.self(), DelayPoint::kBeforeLending);
      copies.lend</*kKnownWide=*/true>(item, {0, fetch.needed_matrices});
      barrier_arrive(comm, kHasLent, item, /*tells_peers=*/true, /*only_read=*/false);
      copies.lend</*kKnownWide=*/true>(item, {fetch.needed_matrices, fetch.lending.matrices});
    }
    bool ok = true;
    if (arrived.counts && item == work_items() - 1 && warp_id() == kControlWarp) {
      ok = barrier_wait_for_items(comm, kHasLent, roles.end_of_lenders);
      if (ok) add_to_window(arrived, RowWindows::kWeights, 1);
    } else if (item >= roles.first_puller) {
      pull_all(comm, fetch, arrived);
    }
    comm.sync_ok(ok);
  };
  scheduler.run(work, [&] {
    fill_bytes(fetch.arrived, fetch.arrivals.count * fetch.arrivals.row_bytes, kNans);
    poison(fetch.lending);
    // The matmul must not wait any longer. The calls that follow it poison what it computes.
    __syncthreads();
    for (int index = warp_id(); arrived.counts && index < kRowWindows; index += kWarps)
      add_to_window(arrived, index, arrived.window_rows());
  });
}

}  // namespace

void launch_fetch(const Caller& caller, const Fetch& fetch, const RowWindows& arrived, int blocks) {
  CallBuilder builder(caller, CallKind::kDispatch);
  direct::Copies::add_to(builder, fetch.lending);
  add_arrivals(builder, fetch.arrivals);
  builder.sign({fetch.needed_matrices});
  builder.share(kXBuffer, fetch.x);
  builder.blocks = std::min(2 * blocks, caller.self.max_blocks);
  builder.shares_flags_with_matmul = arrived.counts;
  // With no matmul to leave SMs to, all items pull. Only half of them lend first, or a rank that
  // lends much would leave its incoming link idle meanwhile.
  Roles roles{arrived.counts ? blocks : ceil_div(blocks, 2), builder.blocks - blocks};
  builder.sign({roles.end_of_lenders});
  builder.launch(preloaded<fetch_tokens>, fetch, arrived, roles);
}

}  // namespace moe::fused
