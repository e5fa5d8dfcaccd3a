// Sends each arrival's weighted sum to its token's rank, and adds up those of all ranks there.
//
//   kSend  Each sum leaves as soon as its last row is stored. The token's rank has staging memory
//          with a row for each rank or for each choice, whichever are fewer.
//   kAdd   After a barrier of all ranks, each token's staged rows are added in order of rank.
#include "algos/fused/kernels.h"
#include "algos/fused/visits.cuh"
#include "algos/poison.cuh"
#include "mma/problem.h"
#include "mma/used_rows.cuh"
#include "rows/sums.cuh"

namespace moe::fused {
namespace {

enum Phase { kSend, kAdd };
constexpr int kStagingBuffer = 0;
constexpr int kAddCounter = kVisitsCounter + 1;

// Where `owner` stages its sum for a token, of which `leader` is the first choice on that rank.
MOE_INLINE int staged_row(const Comm& comm, int top_k, int token, int owner, int leader) {
  int rows = staging_rows(top_k, comm.size());
  return token * rows + (rows == top_k ? leader : owner);
}

// Each of `lanes` has a row and its weight. The lanes of one token, `own_lanes`, are added up in
// their order, and their sum is stored at the `target` that they have.
template <class F>
MOE_INLINE void store_sums(const Comm& comm, unsigned lanes, unsigned own_lanes, const char* row,
                           float weight, char* target, int bytes) {
  using RowChunk = typename F::RowChunk;
  unsigned lasts = __ballot_sync(kAllLanes, (lanes & own_lanes) >> lane_id() == 1);
  Total<F> total;
  auto add = [&](int lane, int offset, char* buffer) {
    RowChunk chunk;
    chunk.load_shared(buffer);
    total.template add<false>(chunk, __shfl_sync(kAllLanes, weight, lane), {});
    if (!(lasts >> lane & 1)) return;
    total.rounded({}).store(shuffle_pointer(target, lane) + offset, bytes - offset);
    total = {};
  };
  direct::loader_of(comm).for_each_chunk<RowChunk::kBytes>(lanes, row, bytes, Codec{},
                                                           /*is_wide=*/true, add);
}

// The count at which the matmul has stored all of this lane's window.
MOE_INLINE uint32_t full_count(const SendSums& sums, const StoredRows& stored, int value_bytes) {
  int used = mma::used_rows(stored.group_sizes, stored.groups, sums.arrivals.rows),
      window_rows = stored.windows.window_rows();
  int chunks = ceil_div<int>(sums.arrivals.row_bytes / value_bytes, kChunkColumns);
  return chunks *
         min(max(used - int64_t{lane_id()} * window_rows, int64_t{0}), int64_t{window_rows});
}

// Sends the sums of the tokens whose last row is among the visit's.
template <class F>
MOE_INLINE void send_tokens(const Comm& comm, const SendSums& sums, const Visits& visits,
                            const Visit& visit) {
  int bytes = sums.arrivals.row_bytes, source = visits.source(visit);
  unsigned later = __ballot_sync(kAllLanes, visit.choice_row > visit.row);
  unsigned lanes =
      __ballot_sync(kAllLanes, visit.choice_row >= 0 && !(later & visits.lanes_of_token()));
  unsigned duplicates = among(lanes) ? lanes & visits.lanes_of_token() : 0;
  int leader = first_lane(duplicates) - (lane_id() - visits.choice());
  int64_t row =
      staged_row(comm, sums.arrivals.top_k, visits.source_token(visit), comm.rank(), leader);
  char* staged = comm.peer_buffer(kStagingBuffer, source) + row * bytes;
  pace(comm.self(), Direction::kOut, source, is_leader(duplicates) * bytes);
  store_sums<F>(comm, lanes, duplicates, sums.terms + int64_t{visit.choice_row} * bytes,
                visit.weight, staged, bytes);
}

// A task is a batch of this rank's tokens.
template <class F>
MOE_INLINE void add_ranks(const Comm& comm, const SendSums& sums, int item) {
  int tokens = sums.arrivals.source_tokens, top_k = sums.arrivals.top_k,
      bytes = sums.arrivals.row_bytes;
  TokenBatch batch(top_k);
  int first_choice = batch.token_of_lane * top_k, choice = lane_id() - first_choice;
  unsigned own_lanes = TokenBatch::lanes_of(batch.token_of_lane, top_k);
  auto load_rank = [&](int task) -> unsigned {
    int first = task * batch.tokens;
    return batch.holds_choice(first, tokens) ? sums.ranks[first * top_k + lane_id()] : -1;
  };
  auto add = [&](int task, unsigned rank) {
    int token = task * batch.tokens + batch.token_of_lane;
    // The token's lanes sort its staged rows, so that lane i of them gets that of its i-th rank.
    int position = 0;
    for (int other = 0; other < top_k; ++other) {
      unsigned others = __shfl_sync(kAllLanes, rank, first_choice + other);
      position += others < rank || (others == rank && other < choice);
    }
    bool is_staged = rank < unsigned(comm.size());
    int count = __popc(__ballot_sync(kAllLanes, is_staged) & own_lanes);
    int* rows = direct::loader_of(comm).scratch<int>();
    if (is_staged) rows[first_choice + position] = staged_row(comm, top_k, token, rank, choice);
    __syncwarp();
    int64_t row = choice < count ? rows[lane_id()] : 0;
    __syncwarp();
    char* out = sums.out + int64_t{token} * bytes;
    store_sums<F>(comm, __ballot_sync(kAllLanes, choice < count), own_lanes,
                  sums.staging + row * bytes, 1, out, bytes);
    bool has_none = batch.holds_choice(task * batch.tokens, tokens) && choice == 0 && count == 0;
#pragma unroll 1
    for (int offset = 0, lanes = __ballot_sync(kAllLanes, has_none); lanes && offset < bytes;
         offset += F::RowChunk::kBytes)
      typename F::RowChunk{}.store_each(out + offset, lanes, bytes - offset);
  };
  int tasks = ceil_quotient(tokens, batch.tokens);
  for_each_task(Tasks::across_blocks(comm, kAddCounter, item, tasks, bytes), load_rank, add,
                [] { return true; });
}

template <class Element>
MOE_KERNEL send_sums(MOE_PARAM Call call, MOE_PARAM SendSums sums, MOE_PARAM StoredRows stored) {
  using F = Floats<Element, true>;
  Comm comm(call.comm);
  Scheduler scheduler(comm, call.phases, SendHandshake::kAtStart);
  const RowWindows& windows = stored.windows;
  // The matmul started only when all kernels before it had ended, so it is the only one to mind.
  scheduler.waits_for_earlier_kernels = !windows.counts;
  auto work = [&](int phase, int item) {
    if (phase == kAdd) return add_ranks<F>(comm, sums, item);
    if (!scheduler.handshake.wait()) return;
    uint32_t full = full_count(sums, stored, sizeof(Element));
    int ready = windows.counts ? 0 : windows.windows;
    Visits visits(comm, sums.arrivals, windows);
    comm.sync_ok(visits.run(sums.weights, [&](const Visit& visit) {
      auto is_stored = [&] {
        if (visit.window >= ready) ready = complete_windows(windows, full);
        return visit.window < ready || (__nanosleep(200), false);
      };
      if (!comm.poll_together(is_stored, [&] { return comm.rank(); })) return false;
      send_tokens<F>(comm, sums, visits, visit);
      return true;
    }));
  };
  scheduler.run(work, [&] {
    fill_bytes(sums.out, sums.arrivals.source_tokens * sums.arrivals.row_bytes, kNans);
  });
  // Later kernels wait only for this one, and must find the matmul complete too.
  if (blockIdx.x == 0) wait_for_earlier_kernels();
}

}  // namespace

void launch_send_sums(const Caller& caller, const SendSums& sums, const StoredRows& stored,
                      int blocks) {
  CallBuilder builder(caller, CallKind::kCombine);
  add_arrivals(builder, sums.arrivals);
  builder.sign({int(sums.type), sums.weights != nullptr});
  builder.share(kStagingBuffer, sums.staging);
  builder.phases.add_global(kSend, kWritesPeers);
  builder.phases.add_local(kAdd);
  builder.blocks = blocks;
  builder.shares_flags_with_matmul = stored.windows.counts;
  mma::with_element(sums.type, [&](auto element) {
    builder.launch(preloaded<send_sums<decltype(element)>>, sums, stored);
  });
}

}  // namespace moe::fused
