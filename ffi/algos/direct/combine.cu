// Combine on `direct`: each rank gets one row per token and rank, and adds them in order of rank,
// so the result is the same in every run. It loads a plain row straight from the peer's `y`.
//
// If a token has several rows on one rank (duplicates), or if rows are quantised, the experts' rank
// first stages their weighted sum: it stores it in the scratch memory of the token's rank. The
// call's one phase is then a pipeline, in which staging runs a few steps ahead of adding. As
// such a call writes to its peers, it fails as a dispatch does (comm/barrier.cuh). Pushing the sums
// lets the token's rank read them from its own L2 cache and discard them, which gains 4 to 5%.
#include "algos/direct/token_pipeline.cuh"
#include "algos/poison.cuh"
#include "rows/sums.cuh"

namespace moe::direct {
namespace {

enum Buffer { kYBuffer = kFirstFreeBuffer, kStagingBuffer, kWeightsBuffer };

template <class Weight>
struct WeightedChoice {
  Choice choice;
  Weight weight;
};

// Lane j gets choice j of one of this rank's tokens.
template <class Weight>
MOE_INLINE WeightedChoice<Weight> load_weighted_choice(const Combine& combine, int token) {
  const Placement& placement = combine.placement;
  bool has_weight = combine.weights && lane_id() < placement.top_k;
  auto* weights = static_cast<const Weight*>(combine.weights);
  return {load_choice(placement, token),
          has_weight ? weights[token * placement.top_k + lane_id()] : 1};
}

// One step of the pipeline: `bytes` of the rows of `token`, from `begin` on.
template <class F, bool kQuantises>
struct StagedSpan {
  using Sum = typename F::Sum;
  using RowChunk = typename F::RowChunk;
  using Term = moe::Term<Sum>;
  const Comm& comm;
  const Combine& combine;
  int token;
  int staged_token;  // Its number among this kernel's tokens.
  int64_t begin;
  int bytes;

  // Produces: stages the sums of the tokens that have arrived here from `sources`.
  MOE_INLINE void stage_sums(Range sources) const {
    auto stage = [&](ArrivedRow<Sum> arrived, unsigned duplicates) {
      int leaders_choice = __shfl_sync(kAllLanes, arrived.choice, first_lane(duplicates));
      char* staged = staged_span(arrived.source, comm.rank(), leaders_choice);
      Term term{combine.y + arrived.row * combine.row_bytes + begin, arrived.weight};
      pace(comm.self(), Direction::kOut, arrived.source,
           is_leader(duplicates) * combine.codec.wire_bytes(bytes));
      // The highest lane of each token's duplicates ends its sum.
      unsigned lasts = __ballot_sync(kAllLanes, duplicates >> lane_id() == 1);
#pragma unroll 1
      for (unsigned left = __ballot_sync(kAllLanes, duplicates != 0), lanes; left != 0;
           left &= ~lanes) {
        lanes = left;
        float largest = 0;
        if (kQuantises && combine.codec.wire == Wire::kNvfp4) {
          // Its scale for a row takes a pass over all of it, so the tokens go one at a time.
          lanes = __shfl_sync(kAllLanes, duplicates, first_lane(left));
          largest = max_of_sum(lanes, lasts, term);
        }
        auto store = [&](const RowChunk& sum, int lane, int offset, char* buffer) {
          char* to = shuffle_pointer(staged, lane) + staged_offset(offset);
          if constexpr (kQuantises) {
            pack<F>(combine.codec, sum, sum.bytes_of(bytes - offset), largest, to, buffer);
          } else {
            sum.store(to, bytes - offset);
          }
        };
        sum</*kOnePerRank=*/false>(lanes, lasts, term, store);
      }
    };
    for_arrived_rows<Sum>(comm, combine.placement, token, sources,
                          combine.weights ? kWeightsBuffer : kNoWeights,
                          /*min_rows=*/kQuantises ? 1 : 2, stage);
  }

  // Consumes: adds up this rank's token, from its staged sums and its lone rows.
  MOE_INLINE void add_ranks(WeightedChoice<Sum> own) const {
    auto [choice, weight] = own;
    unsigned duplicates =
        find_duplicates(choice.moves(combine.placement, comm.size()), choice.rank);
    unsigned leaders = __ballot_sync(kAllLanes, is_leader(duplicates));
    unsigned staged = leaders & __ballot_sync(kAllLanes, kQuantises || __popc(duplicates) > 1);
    char* out = combine.out + token * combine.row_bytes + begin;
    if (leaders == 0) {
#pragma unroll 1
      for (int offset = 0; offset < bytes; offset += RowChunk::kBytes)
        RowChunk{}.store(out + offset, bytes - offset);
      return;
    }
    pace(comm.self(), Direction::kIn, choice.rank, among(leaders & ~staged) * bytes);
    Term* by_rank = loader_of(comm).template scratch<Term>();
    int position = count_lower_ranks(leaders, choice.rank, comm.size()), last = __popc(leaders) - 1;
    char* staged_here = staged_span(comm.rank(), choice.rank, lane_id());
    if (among(staged)) {
      by_rank[position] = {staged_here, 1};
    } else if (among(leaders)) {
      by_rank[position] = {
          comm.peer_buffer(kYBuffer, choice.rank) + choice.row * combine.row_bytes + begin, weight};
    }
    __syncwarp();
    Term term = by_rank[min(lane_id(), last)];
    __syncwarp();
    sum</*kOnePerRank=*/true>(kAllLanes >> (31 - last), 1u << last, term,
                              [&](const RowChunk& sum, int, int offset, char*) {
                                sum.store(out + offset, bytes - offset, EvictFirst{});
                              });
    for_each_lane(staged, [&](int lane) {
      discard(shuffle_pointer(staged_here, lane), staged_offset(bytes));
    });
  }

 private:
  __device__ int64_t staged_offset(int64_t offset) const {
    return kQuantises ? combine.codec.packed_offset(offset) : offset;
  }

  // Where `owner` stages its sum for the token of `source`. A token has a row for each rank or for
  // each choice, whichever are fewer.
  __device__ char* staged_span(int source, int owner, int leaders_choice) const {
    int top_k = combine.placement.top_k, rows = staging_rows(top_k, comm.size());
    int row = staged_token * rows + (rows == top_k ? leaders_choice : owner);
    return comm.peer_buffer(kStagingBuffer, source) + row * staged_offset(combine.row_bytes) +
           staged_offset(begin);
  }

  // The largest finite magnitude in the sum of the terms in `lanes`.
  MOE_INLINE float max_of_sum(unsigned lanes, unsigned lasts, Term term) const {
    float largest = 0;
    sum</*kOnePerRank=*/false>(lanes, lasts, term, [&](const RowChunk& sum, int, int, char*) {
      largest = fmaxf(largest, lane_max<F>(sum));
    });
    return codec::warp_max(largest);
  }

  // Adds up the terms in `lanes`, a chunk at a time. Each of `lasts` ends a sum, which goes to
  // `use(sum, lane, offset, a free buffer)`. Total::add() explains `kOnePerRank`.
  template <bool kOnePerRank, class Use>
  MOE_INLINE void sum(unsigned lanes, unsigned lasts, Term term, Use use) const {
    constexpr bool kUnpacks = kQuantises && kOnePerRank;
    // A row that both starts and ends a sum, and has no weight, is that sum. Only the sign of a
    // zero could differ, and the token's final sum sets that.
    unsigned unchanged = 0;
    if constexpr (kQuantises && !kOnePerRank && kPacksInRegisters<F>)
      unchanged = lasts & (lasts << 1 | 1) & __ballot_sync(kAllLanes, term.weight == 1);
    Total<F> total;
    auto add = [&](int lane, int offset, char* buffer) {
      RowChunk chunk;
      if constexpr (kUnpacks) {
        chunk = unpack<F>(combine.codec, buffer, chunk.bytes_of(bytes - offset), buffer);
      } else if constexpr (F::kIsWide) {
        chunk.load_shared(buffer);
        if (kQuantises && bytes - offset < chunk.kBytes) chunk.clear_past(bytes - offset);
      } else {
        chunk.load(shuffle_pointer(term.row, lane) + offset, bytes - offset);
      }
      if (!(unchanged >> lane & 1)) {
        Sum weight = kUnpacks ? 1 : __shfl_sync(kAllLanes, term.weight, lane);
        total.template add<kOnePerRank>(chunk, weight, combine.rounding);
        if (!(lasts >> lane & 1)) return;
        chunk = total.rounded(combine.rounding);
        total = {};
      }
      use(chunk, lane, offset, buffer);
    };
    Codec codec{F::kType, kUnpacks ? combine.codec.wire : Wire::kPlain};
    __builtin_assume(codec.quantises() == kUnpacks);
    loader_of(comm).template for_each_chunk<RowChunk::kBytes>(lanes, term.row, bytes, codec,
                                                              F::kIsWide, add);
  }
};

template <class F, bool kQuantises>
MOE_KERNEL combine_staged_rows(MOE_PARAM Call call, MOE_PARAM Combine combine,
                               MOE_PARAM PipelineShape shape, MOE_PARAM Range tokens) {
  __builtin_assume(combine.codec.type == F::kType);
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kReadsAndWritesPeers), SendHandshake::kAtStart);
  auto staged = [&](TokenSpan at) {
    int64_t begin = int64_t{at.span} << shape.span_shift;
    int bytes = min(int64_t{shape.span_bytes()}, combine.row_bytes - begin);
    return StagedSpan<F, kQuantises>{comm,  combine, at.token, at.token - tokens.begin,
                                     begin, bytes};
  };
  auto work = [&](int, int item) {
    if (!scheduler.handshake.wait()) return;
    comm.sync_ok(shape.run<Arrivals::kProduced>(
        comm, item, shape.spans_of(tokens, item),
        [&](int token) { return load_weighted_choice<typename F::Sum>(combine, token); },
        [&](TokenSpan at, auto own) { staged(at).add_ranks(own); },
        [&](TokenSpan at, Range sources) { staged(at).stage_sums(sources); }));
  };
  scheduler.run(work, [&] { poison(combine); });
}

// Floats whose chunks have one word in each lane, and so take few registers.
template <class F>
struct ShortChunks : F {
  static constexpr int kWords = 1;
  using RowChunk = Chunk<typename F::Word, kWords>;
};

// Adds up a chunk of a token with duplicates that the call did not expect, and so has not staged.
// It pulls the row of each of `lanes`, and rounds each rank's sum as that rank would have.
template <class F>
MOE_INLINE void add_duplicates(unsigned lanes, int rank, const char* row, typename F::Sum weight,
                               const Rounding& format, char* out, int bytes) {
  using Short = ShortChunks<F>;
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += Short::RowChunk::kBytes) {
    Total<Short> total;
#pragma unroll 1
    for (unsigned left = lanes, same; left != 0; left &= ~same) {
      int lowest = __reduce_min_sync(kAllLanes, among(left) ? rank : kMaxRanks);
      same = left & __ballot_sync(kAllLanes, rank == lowest);
      Terms<Short, 1> terms(same, lanes_before(same), row, weight);
      total.template add<true>(terms.template sum<false>(offset, bytes - offset, format), 1,
                               format);
    }
    total.rounded(format).store(out + offset, bytes - offset);
  }
}

// With nothing to stage, any warp can take any task: one span of one token. kReadOnce keeps unread
// rows in the L2 cache, but if they are too many for it (`kIsLarge`), it only makes memory slower.
template <class F, bool kIsLarge>
MOE_KERNEL combine_lone_rows(MOE_PARAM Call call, MOE_PARAM Combine combine) {
  using Sum = typename F::Sum;
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_global(kReadsPeers), SendHandshake::kAtStart);
  const Placement& placement = combine.placement;
  auto work = [&](int, int item) {
    Spans spans(combine.row_bytes, F::RowChunk::kBytes, placement.tokens);
    if (kIsLarge) spans.keep_short();
    auto fetch = [&](int task) {
      return load_weighted_choice<Sum>(combine, quotient(task, spans.count()));
    };
    auto add = [&](int task, const WeightedChoice<Sum>& fetched) {
      int token = quotient(task, spans.count()), span = task - token * spans.count();
      const Choice& choice = fetched.choice;
      bool moves = choice.moves(placement, comm.size());
      unsigned lanes = __ballot_sync(kAllLanes, moves);
      const char* row = moves ? comm.peer_buffer(kYBuffer, choice.rank) : nullptr;
      row += choice.row * combine.row_bytes;
      char* out = combine.out + token * combine.row_bytes;
      auto pace_chunk = [&](int64_t bytes_left) {
        pace(comm.self(), Direction::kIn, choice.rank, moves * F::RowChunk::bytes_of(bytes_left));
      };
      if (__any_sync(kAllLanes, __popc(find_duplicates(moves, choice.rank)) > 1)) {
        return spans.for_each_chunk(span, [&](int64_t offset, int64_t bytes_left) {
          pace_chunk(bytes_left);
          add_duplicates<F>(lanes, choice.rank, row + offset, fetched.weight, combine.rounding,
                            out + offset, F::RowChunk::bytes_of(bytes_left));
        });
      }
      Terms<F, 3, kIsLarge ? Caching::kOrdinary : Caching::kReadOnce> terms(
          lanes, count_lower_ranks(lanes, choice.rank, comm.size()), row, fetched.weight);
      spans.for_each_chunk(span, [&](int64_t offset, int64_t bytes_left) {
        pace_chunk(bytes_left);
        terms.template sum<true>(offset, bytes_left, combine.rounding)
            .store(out + offset, bytes_left);
      });
    };
    int tasks = placement.tokens * spans.count();
    // The wait for the handshake overlaps the first task's loads.
    for_each_task(Tasks::across_blocks(comm, 0, item, tasks, combine.row_bytes), fetch, add,
                  [&] { return scheduler.handshake.wait(); });
  };
  scheduler.run(work, [&] { poison(combine); });
}

template <class F>
void launch_kernel(CallBuilder& builder, const Combine& combine) {
  constexpr int64_t kCacheBytes = 48 << 20;
  const Placement& placement = combine.placement;
  if (!combine.stages()) {
    int64_t rows =
        std::min<int64_t>(int64_t{placement.tokens} * placement.top_k, placement.layout.rows);
    bool is_large = rows * combine.row_bytes >= kCacheBytes;
    // Narrow words are slow either way, so they have one kernel.
    return builder.launch(is_large ? preloaded<combine_lone_rows<F, F::kIsWide>>
                                   : preloaded<combine_lone_rows<F, false>>,
                          combine);
  }
  int64_t shortest_span = combine.codec.wire == Wire::kNvfp4 ? combine.row_bytes : 0;
  bool quantises = combine.codec.quantises();
  auto count_spans = [&](int64_t span_bytes) { return ceil_div(combine.row_bytes, span_bytes); };
  auto shape = PipelineShape::of(placement, builder, quantises, shortest_span, count_spans);
  add_row_loaders(builder);
  auto kernel = quantises ? preloaded<combine_staged_rows<F, true>>
                          : preloaded<combine_staged_rows<F, false>>;
  // The scratch memory holds the sums of so many tokens at a time. Each kernel starts with its own
  // handshake, so no peer stages a sum there before this rank has added up the previous ones.
  int at_a_time = combine.tokens_at_a_time(builder.comm.self.size);
  Range tokens{0, 0};
  do {
    tokens = {tokens.end, tokens.end + std::min(at_a_time, placement.tokens - tokens.end)};
    builder.sign({tokens.end});
    builder.launch(kernel, combine, shape, tokens);
  } while (tokens.end < placement.tokens);
}

}  // namespace

void launch(const Caller& caller, const Combine& combine) {
  CallBuilder builder =
      start_call(caller, CallKind::kCombine, combine.placement, combine.row_bytes);
  builder.sign_rows(combine.row_bytes, combine.codec);
  builder.sign({combine.weights != nullptr, combine.rounding.verbatim});
  builder.share(kYBuffer, combine.y);
  builder.share(kStagingBuffer, combine.staging);
  builder.share(kWeightsBuffer, combine.weights);
  with_floats(combine.codec.type, is_wide(combine.row_bytes, combine.rounding),
              [&](auto floats) { launch_kernel<decltype(floats)>(builder, combine); });
}

}  // namespace moe::direct
