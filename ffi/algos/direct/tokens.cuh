// How the tokens of a dispatch or a redispatch move, once their placement is written. A field is
// one array to be sent. Throughout, `kFastPath` promises that the payload suits_fast_path().
#pragma once

#include "algos/direct/token_pipeline.cuh"
#include "rows/packing.cuh"

namespace moe::direct {

// The buffers that peers may access. kIdsBuffer is route.expert_ids in PerRank. Each
// field's buffer is its rows, or its packed tokens if those are to be dequantised.
enum DispatchBuffer { kIdsBuffer = kFirstFreeBuffer, kFirstFieldBuffer };
static_assert(kFirstFieldBuffer + kMaxFields <= kMaxSharedBuffers);

// How a field's tokens leave their rank. Scales go kWithCodes, in their codes' earlier steps. That
// is safe since only a dispatch has them, and its work items have whole tokens.
enum class Way { kWide, kNarrow, kPacked, kAsCodes, kWithCodes };

template <bool kFastPath>
MOE_INLINE Way way_of(const Field& field) {
  constexpr int kNarrowRowBytes = 512;
  if (!kFastPath && field.scales) return field.tokens ? Way::kAsCodes : Way::kWithCodes;
  if (!kFastPath && field.codec.quantises()) return Way::kPacked;
  return field.row_bytes < kNarrowRowBytes ? Way::kNarrow : Way::kWide;
}

// With a warp to each narrow row most lanes would be idle, so here a warp takes a batch of tokens.
inline __device__ __noinline__ void send_narrow_tokens(const CommParams& params,
                                                       const Placement& placement,
                                                       const Field& field, int buffer, Range tokens,
                                                       bool only_leaders) {
  constexpr int kInFlight = 4;
  Comm comm(params);
  TokenBatch batch(placement.top_k);
  for (int first = tokens.begin + warp_id() * batch.tokens; first < tokens.end;
       first += kWarps * batch.tokens) {
    int index = first * placement.top_k + lane_id();
    Choice choice;
    if (batch.holds_choice(first, tokens.end))
      choice = {placement.ranks[index], placement.rows[index]};
    bool crosses = choice.moves(placement, comm.size());
    if (only_leaders)
      crosses = is_leader(find_duplicates(crosses, choice.rank, batch.token_of_lane));
    char* own_target =
        crosses ? comm.peer_buffer(buffer, choice.rank) + choice.row * field.row_bytes : nullptr;
    const char* own_source = field.tokens + (first + batch.token_of_lane) * field.row_bytes;
    pace(comm.self(), Direction::kOut, choice.rank, crosses * field.row_bytes);
    with_widest_chunk(field.row_bytes, [&](auto chunk) {
      using Word = std::remove_reference_t<decltype(chunk.words[0])>;
      int row_words = field.row_bytes / sizeof(Word);
#pragma unroll 1
      for (int round = 0; round < row_words; round += kInFlight) {
        Word* targets[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          int position = (round + i) * 32 + lane_id(), lane = small_quotient(position, row_words);
          int word = position - lane * row_words;
          auto* target = reinterpret_cast<Word*>(shuffle_pointer(own_target, lane));
          auto* source = reinterpret_cast<const Word*>(shuffle_pointer(own_source, lane));
          targets[i] = target && lane < 32 ? target + word : nullptr;
          if (targets[i]) chunk.words[i] = source[word];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (targets[i]) *targets[i] = chunk.words[i];
        }
      }
    });
  }
}

// The row that this lane's choice has in `buffer` on its rank, if the token `crosses` to it.
MOE_INLINE char* target_row(const Comm& comm, bool crosses, Choice choice, int buffer,
                            int64_t row_bytes) {
  char* rows = crosses ? comm.peer_buffer(buffer, choice.rank) : nullptr;
  return rows + choice.row * row_bytes;
}

// Quantises the values from `begin` to `end` of a bf16 token, and stores their fp8 codes in
// `buffer`, and their scales in the next buffer, for each choice that it `crosses` to.
MOE_INLINE void send_codes(const Comm& comm, const Field& field, int buffer, int token,
                           Choice choice, bool crosses, int64_t begin, int64_t end) {
  constexpr int kValues = UsualFloats::RowChunk::kBytes / 2, kValuesPerByte = kFp8Block / 4;
  unsigned targets = __ballot_sync(kAllLanes, crosses);
  char* codes = target_row(comm, crosses, choice, buffer, field.row_bytes);
  char* scales = target_row(comm, crosses, choice, buffer + 1, field.row_bytes / kValuesPerByte);
  const char* row = field.tokens + 2 * token * field.row_bytes;
  pace(comm.self(), Direction::kOut, choice.rank,
       crosses * (end - begin + (end - begin) / kValuesPerByte));
  UsualFloats::RowChunk next;
  next.load(row + 2 * begin, 2 * (end - begin), Caching::kL2Only);
#pragma unroll 1
  for (int64_t first = begin; first < end; first += kValues) {
    UsualFloats::RowChunk chunk = next;
    if (first + kValues < end)
      next.load(row + 2 * (first + kValues), 2 * (end - first - kValues), Caching::kL2Only);
    auto packed = PackedChunk<UsualFloats, Wire::kFp8>::quantise(chunk);
    for_each_lane(targets, [&](int lane) {
      packed.store(shuffle_pointer(codes, lane) + first,
                   shuffle_pointer(scales, lane) + first / kValuesPerByte,
                   chunk.bytes_of(2 * (end - first)));
    });
  }
}

// For calls in which a token needs nothing more once it has arrived. It sends the item's `own`
// tokens. If an earlier phase or call wrote the whole placement, any warp can send any token, and
// then all items share the wide rows instead, which evens out their work.
template <bool kFastPath>
MOE_INLINE void send_tokens(const Comm& comm, const Placement& placement, const Payload& payload,
                            int item, Range own, bool has_whole_placement) {
#pragma unroll 1
  for (int index = 0; index < payload.count; ++index) {
    const Field& field = payload.fields[index];
    int buffer = kFirstFieldBuffer + index;
    // A task is one span of one token. It is loaded once, and stored in each of its rows.
    auto for_each_span = [&](int span_bytes, auto send) {
      int spans = ceil_div<uint64_t>(field.row_bytes, span_bytes);
      Tasks tasks =
          has_whole_placement
              ? Tasks::across_blocks(comm, index, item, placement.tokens * spans, field.row_bytes)
              : Tasks::strided_in_block({own.begin * spans, own.end * spans});
#pragma unroll 1
      for (int task = tasks.first, next; task < tasks.end; task = tasks.finish_draw(next)) {
        next = tasks.start_draw(task);
        int token = quotient(task, spans);
        send(token, load_choice(placement, token), int64_t{task - token * spans} * span_bytes);
      }
    };
    Way way = way_of<kFastPath>(field);
    if (way == Way::kNarrow)
      send_narrow_tokens(comm.params(), placement, field, buffer, own, /*only_leaders=*/false);
    if (way == Way::kWide) {
      with_widest_chunk<kFastPath>(field.row_bytes, [&](auto chunk) {
        for_each_span(chunk.kBytes, [&](int token, Choice choice, int64_t offset) {
          chunk.load(field.tokens + token * field.row_bytes + offset, field.row_bytes - offset,
                     Caching::kL2Only);
          bool moves = choice.moves(placement, comm.size());
          pace(comm.self(), Direction::kOut, choice.rank,
               moves * chunk.bytes_of(field.row_bytes - offset));
          chunk.store_each(target_row(comm, moves, choice, buffer, field.row_bytes) + offset,
                           __ballot_sync(kAllLanes, moves), field.row_bytes - offset);
        });
      });
    }
    if (way == Way::kAsCodes) {
      constexpr int kSpanValues = 2048;
      for_each_span(kSpanValues, [&](int token, Choice choice, int64_t first) {
        send_codes(comm, field, buffer, token, choice, choice.moves(placement, comm.size()), first,
                   min(first + kSpanValues, field.row_bytes));
      });
    }
  }
}

// A span of the pipeline: `bytes` of a field's rows, from `begin` on.
struct FieldSpan {
  const Field& field;
  int buffer;
  int64_t begin;
  int bytes;

  __device__ int64_t end() const { return begin + bytes; }

  __device__ static int count(const Field& field, const PipelineShape& shape) {
    return (field.row_bytes + shape.span_bytes() - 1) >> shape.span_shift;
  }

  __device__ static FieldSpan find(const Payload& payload, const PipelineShape& shape, int span) {
    int index = 0;
#pragma unroll 1
    for (; span >= count(payload.fields[index], shape); ++index)
      span -= count(payload.fields[index], shape);
    const Field& field = payload.fields[index];
    int64_t begin = int64_t{span} << shape.span_shift;
    return {field, kFirstFieldBuffer + index, begin,
            int(min(int64_t{shape.span_bytes()}, field.row_bytes - begin))};
  }
};

// Produces: stores a span of a token in its leaders' rows, or packs it for their ranks to pull.
template <bool kFastPath>
MOE_INLINE void send_span(const Comm& comm, const Placement& placement, const FieldSpan& span,
                          int token, Choice choice) {
  const Field& field = span.field;
  Way way = way_of<kFastPath>(field);
  const char* row = field.tokens + token * field.row_bytes;
  if (way == Way::kPacked) {
    char* packed = field.packed + token * field.codec.packed_offset(field.row_bytes);
    return is_usual(field)
               ? pack_span<UsualFloats>(field.codec, row, span.begin, span.end(), packed, {})
               : pack_unusual_span(field, row, span.begin, span.end(), packed, comm.warp_memory());
  }
  auto duplicates = [&] {
    return find_duplicates(choice.moves(placement, comm.size()), choice.rank);
  };
  if (way == Way::kAsCodes)
    return send_codes(comm, field, span.buffer, token, choice, is_leader(duplicates()), span.begin,
                      span.end());
  if (way != Way::kWide) return;
  with_widest_chunk<kFastPath>(field.row_bytes, [&](auto chunk) {
#pragma unroll 1
    for (int offset = 0; offset < span.bytes; offset += chunk.kBytes) {
      chunk.load(row + span.begin + offset, span.bytes - offset, EvictFirst{});
      // The choice is first used here, so that its load and the row's overlap.
      unsigned own = duplicates();
      if (offset == 0) pace(comm.self(), Direction::kOut, choice.rank, is_leader(own) * span.bytes);
      char* target = target_row(comm, is_leader(own), choice, span.buffer, field.row_bytes) +
                     span.begin + offset;
      // A row with no duplicates is not read again in this call, so it need not stay in the cache.
      unsigned lone = __ballot_sync(kAllLanes, __popc(own) == 1);
      chunk.store_each(target, __ballot_sync(kAllLanes, is_leader(own)) & ~lone,
                       span.bytes - offset);
      chunk.store_each(target, lone, span.bytes - offset, EvictFirst{});
    }
  });
}

// Consumes: copies a span from each leader's row to its duplicates, or pulls it and unpacks it to
// all of the token's rows.
template <bool kFastPath>
MOE_INLINE void finish_span(const Comm& comm, const Placement& placement, const FieldSpan& span,
                            int token, Range sources) {
  using RowChunk = UsualFloats::RowChunk;
  const Field& field = span.field;
  Codec codec = kFastPath ? Codec{} : field.codec;
  bool is_packed = codec.quantises(), is_wide = kFastPath || field.row_bytes % 16 == 0;
  auto finish = [&](ArrivedRow<float> arrived, unsigned duplicates) {
    char* to = field.rows + arrived.row * field.row_bytes + span.begin;
    const char* from = to;
    if (is_packed) {
      from = comm.peer_buffer(span.buffer, arrived.source) +
             token * codec.packed_offset(field.row_bytes) + codec.packed_offset(span.begin);
      pace(comm.self(), Direction::kIn, arrived.source,
           is_leader(duplicates) * codec.wire_bytes(span.bytes));
    }
    unsigned own_targets = is_packed ? duplicates : duplicates & (duplicates - 1);
    auto copy = [&](int leader, int offset, char* buffer) {
      unsigned targets = __shfl_sync(kAllLanes, own_targets, leader);
      int bytes = RowChunk::bytes_of(span.bytes - offset);
      if (is_packed ? is_usual(field) : is_wide) {
        RowChunk chunk;
        if (is_packed) chunk = unpack<UsualFloats>(codec, buffer, bytes, buffer);
        if (!is_packed) chunk.load_shared(buffer);
        return chunk.store_each(to + offset, targets, bytes, EvictFirst{});
      }
      if (is_packed) dequantise(codec, buffer, bytes);
      copy_to_each(is_packed ? buffer : shuffle_pointer(from, leader) + offset, to + offset,
                   targets, bytes, field.row_bytes);
    };
    loader_of(comm).for_each_chunk<RowChunk::kBytes>(
        __ballot_sync(kAllLanes, is_leader(duplicates)), from, span.bytes, codec, is_wide, copy);
  };
  for_arrived_rows<float>(comm, placement, token, sources, kNoWeights,
                          /*min_rows=*/is_packed ? 1 : 2, finish);
}

// For calls with duplicates or with fields to dequantise. It sends the item's `own` spans, and
// finishes those of every rank's same item. It returns false in a warp that knows of a failure.
template <bool kFastPath>
MOE_INLINE bool pipe_tokens(const Comm& comm, const Placement& placement, const Payload& payload,
                            const PipelineShape& shape, int item, Range own) {
  // A narrow field has one span, and all of the item's are sent before its first step.
#pragma unroll 1
  for (int index = 0, span = 0; index < payload.count; ++index) {
    const Field& field = payload.fields[index];
    if (way_of<kFastPath>(field) == Way::kNarrow && field.row_bytes != 0) {
      send_narrow_tokens(comm.params(), placement, field, kFirstFieldBuffer + index,
                         {ceil_quotient(own.begin - span, shape.spans),
                          ceil_quotient(own.end - span, shape.spans)},
                         /*only_leaders=*/true);
    }
    span += FieldSpan::count(field, shape);
  }
  auto in_field = [&](TokenSpan at) { return FieldSpan::find(payload, shape, at.span); };
  return shape.run<Arrivals::kConsumed>(
      comm, item, own, [&](int token) { return load_choice(placement, token); },
      [&](TokenSpan at, Choice choice) {
        send_span<kFastPath>(comm, placement, in_field(at), at.token, choice);
      },
      [&](TokenSpan at, Range sources) {
        finish_span<kFastPath>(comm, placement, in_field(at), at.token, sources);
      });
}

}  // namespace moe::direct
