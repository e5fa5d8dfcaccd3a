// The pipeline (sched/pipeline.cuh) of a dispatch or a combine. A step is one span of the tokens at
// one position on all ranks. A dispatch produces this rank's token and consumes the arrivals, which
// are every rank's token as far as it has rows here. A combine does the opposite.
#pragma once

#include "algos/direct/arrivals.cuh"
#include "rows/loader.cuh"
#include "sched/pipeline.cuh"

namespace moe::direct {

// A span of the tokens at one position.
struct TokenSpan {
  int token;
  int span;
};

// Whether a call produces the arrivals, as a combine does, or consumes them.
enum class Arrivals { kProduced, kConsumed };

// The same on all ranks. A call numbers its spans by token, and then by offset.
struct PipelineShape {
  int span_shift;  // A span's bytes are 2 to this power.
  int spans;
  // If spans are too few to keep a block's warps busy, each takes 2 to this power of steps. Each of
  // those has the arrivals from a part of the ranks, and one also has this rank's own token.
  int part_shift;
  int lag;

  // `count_spans(span_bytes)` gives a token's spans, and none may be under `shortest_span` bytes.
  template <class CountSpans>
  static PipelineShape of(const Placement& placement, const CallBuilder& builder, bool quantises,
                          int64_t shortest_span, CountSpans count_spans) {
    // What all blocks have produced and not yet consumed should fit the L2 cache. Quantised rows
    // take less room there, and their steps take longer. A call that leaves SMs to other work has
    // up to four SMs' shares of the cache for each block. At DeepSeek-V3's shape on an H200 that
    // gains 15 to 19% on 16 or 32 SMs, and 6 to 10% on 64. Eight shares would gain up to 4% more,
    // and take the cache from that work. Calls lose up to 20% once their steps outgrow the cache.
    const RankView& self = builder.comm.self;
    int64_t cache_shares = std::clamp(self.sms / self.max_blocks, 1, 4);
    int64_t bytes_in_cache = cache_shares * (352 << 10);
    constexpr int kLongestLag = 24;
    static_assert(kWarps <= kLongestLag && kLongestLag <= kMaxLag);
    int64_t longest_step = cache_shares * (quantises ? 32 << 10 : 16 << 10);
    int shortest_lag = quantises ? kWarps : kWarps / 2;
    if (shortest_span > 1 << 30) throw std::runtime_error("nvfp4 takes rows of at most 1 GiB");

    auto spans = [&](int shift) { return int(count_spans(int64_t{1} << shift)); };
    auto step_bytes = [&](int shift) { return int64_t{placement.top_k} << shift; };
    auto item_spans = [&](int shift) {
      return ceil_div<int64_t>(int64_t{placement.tokens} * spans(shift), builder.blocks);
    };
    int shift = __builtin_ctz(RowLoader::kBufferBytes);
    while (int64_t{1} << shift < shortest_span) ++shift;
    // Longer spans have less overhead.
    while (step_bytes(shift + 1) <= longest_step && item_spans(shift + 1) >= kWarps) ++shift;
    int part_shift = 0;
    while (item_spans(shift) << (part_shift + 1) <= 2 * kWarps && 2 << part_shift <= self.size)
      ++part_shift;
    int lag = std::clamp<int>(bytes_in_cache / step_bytes(shift), shortest_lag, kLongestLag);
    if (item_spans(shift) <= kWarps) lag = kLongestLag;
    return {shift, spans(shift), part_shift, lag};
  }

  __device__ int span_bytes() const { return 1 << span_shift; }
  __device__ Range spans_of(Range tokens) const {
    return {tokens.begin * spans, tokens.end * spans};
  }
  // An even part of those, for a call whose placement is already written.
  __device__ Range spans_of(Range tokens, int item) const {
    return spans_of(tokens).part(item, work_items());
  }

  // Runs the steps of the item's `own` spans, and returns as run_pipeline() does. A warp calls
  // `use_token(span, fetch(token))` for this rank's token, and `use_arrivals(span, sources)` for
  // those of some ranks.
  template <Arrivals kArrivals, class Fetch, class UseToken, class UseArrivals>
  MOE_INLINE bool run(const Comm& comm, int item, Range own, Fetch fetch, UseToken use_token,
                      UseArrivals use_arrivals) const {
    int last_part = (1 << part_shift) - 1;
    auto span_of = [&](int step) {
      int token = quotient(step >> part_shift, spans);
      return TokenSpan{token, (step >> part_shift) - token * spans};
    };
    auto arrivals = [&](int step, auto...) {
      int part = step & last_part;
      use_arrivals(span_of(step),
                   Range{part * comm.size() >> part_shift, (part + 1) * comm.size() >> part_shift});
    };
    Range steps{own.begin << part_shift, own.end << part_shift};
    if constexpr (kArrivals == Arrivals::kProduced) {
      return run_pipeline(
          comm, item, steps, lag, arrivals, [&](int step) { return fetch(span_of(step).token); },
          [&](int step, auto fetched) {
            if ((step & last_part) == last_part) use_token(span_of(step), fetched);
          });
    } else {
      auto produce = [&](int step) {
        if ((step & last_part) == 0) use_token(span_of(step), fetch(span_of(step).token));
      };
      return run_pipeline(comm, item, steps, lag, produce, [](int) { return 0; }, arrivals);
    }
  }
};

// Gives each warp as many buffers as there is room for, so call it after add_router().
inline void add_row_loaders(CallBuilder& builder) {
  int room = (builder.comm.self.shared_bytes - builder.warp_memory_offset()) / kWarps;
  builder.comm.warp_memory_bytes = RowLoader::bytes_within(room);
}

MOE_INLINE RowLoader loader_of(const Comm& comm) {
  return {comm.warp_memory(), comm.params().warp_memory_bytes};
}

// A row on this rank, as a lane holds it. A token's rows are in adjacent lanes, in their order.
template <class Weight>
struct alignas(16) ArrivedRow {
  int source;
  int choice;  // Which of its token's choices it is.
  int row;
  Weight weight;
};

// Finds the rows that `token` of each of `sources` has here, if it has at least `min_rows`. For up
// to 32 of them at a time, the warp calls `use(row, duplicates)`. Each lane gets one row, and the
// lanes that have rows of the same token. A lane that is left over gets no such lanes.
template <class Weight, class Use>
MOE_INLINE void for_arrived_rows(const Comm& comm, const Placement& placement, int token,
                                 Range sources, int weights_buffer, int min_rows, Use use) {
  constexpr int kInFlight = 4;
  auto* list = loader_of(comm).scratch<ArrivedRow<Weight>>();
#pragma unroll 1
  for (int first = sources.begin; first < sources.end;) {
    // A batch here holds this one token of several ranks, so `batch.tokens` counts ranks.
    TokenBatch batch(placement.top_k);
    int choice = lane_id() - batch.token_of_lane * placement.top_k,
        index = token * placement.top_k + choice;
    unsigned own_lanes = batch.lanes_of(batch.token_of_lane, placement.top_k);
    int count = 0;
#pragma unroll 1
    for (bool is_full = false; first < sources.end && !is_full;) {
      ArrivedRow<Weight> rows[kInFlight];
      int ranks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        ranks[i] = -1;
        if (!batch.holds_choice(first + i * batch.tokens, sources.end)) continue;
        // Each rank starts with a different source, to keep all links busy.
        int source = first + i * batch.tokens + batch.token_of_lane + comm.rank();
        if (source >= comm.size()) source -= comm.size();
        pace_entries(comm.self(), Direction::kIn, source, entry_bytes<Weight>(weights_buffer));
        ranks[i] = comm.peer_buffer<int>(kRanksBuffer, source)[index];
        rows[i] = {source, choice, comm.peer_buffer<int>(kRowsBuffer, source)[index],
                   weights_buffer == kNoWeights
                       ? 1
                       : comm.peer_buffer<Weight>(weights_buffer, source)[index]};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first >= sources.end) break;
        bool is_here =
            ranks[i] == comm.rank() && Choice{ranks[i], rows[i].row}.moves(placement, comm.size());
        int own_rows = __popc(__ballot_sync(kAllLanes, is_here) & own_lanes);
        unsigned listed = __ballot_sync(kAllLanes, is_here && own_rows >= min_rows);
        is_full = count + __popc(listed) > 32;
        if (is_full) break;
        if (among(listed)) list[count + lanes_before(listed)] = rows[i];
        count += __popc(listed), first += batch.tokens;
      }
    }
    if (count == 0) continue;
    __syncwarp();
    ArrivedRow<Weight> own = list[min(lane_id(), count - 1)];
    __syncwarp();
    use(own, find_duplicates(lane_id() < count, own.source));
  }
}

}  // namespace moe::direct
