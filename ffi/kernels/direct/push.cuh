// Moves a payload along a plan, in two phases. Each token is read once and stored once on each of
// its ranks, which then copy it to the rest of its rows. A quantised field is packed in the first
// phase instead, and in the second each of the token's ranks pulls it once and restores it.
#pragma once

#include "device/copy.cuh"
#include "kernels/direct/arrivals.cuh"
#include "kernels/direct/packed_tokens.cuh"

namespace moe::direct {

constexpr int kFirstFieldSlot = kMaxSharedBuffers - kMaxFields;

constexpr int kNarrowRowBytes = 512;

// A warp to a row would leave most lanes idle, so a warp takes a batch of tokens.
inline __device__ __noinline__ void send_narrow_tokens(const Call& call, const Plan& plan,
                                                       const Field& field, int slot, Range tokens) {
  constexpr int kInFlight = 4;
  Exchange exchange(call);
  TokenBatch batch(plan.top_k);
  for (int first = tokens.begin + warp_id() * batch.tokens; first < tokens.end;
       first += kWarps * batch.tokens) {
    int index = first * plan.top_k + lane_id();
    Choice choice;
    if (batch.holds_choice(first, tokens.end)) choice = {plan.ranks[index], plan.rows[index]};
    bool moves = choice.moves(plan, exchange.size());
    char* own_target = leads(find_siblings(moves, choice.rank, batch.token_of_lane))
                           ? exchange.buffer(slot, choice.rank) + choice.row * field.row_bytes
                           : nullptr;
    const char* own_source = field.tokens + (first + batch.token_of_lane) * field.row_bytes;
    with_widest_piece(field.row_bytes, [&](auto piece) {
      using Word = std::remove_reference_t<decltype(piece.words[0])>;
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
          if (targets[i]) piece.words[i] = source[word];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (targets[i]) *targets[i] = piece.words[i];
        }
      }
    });
  }
}

// The tokens that a share sends.
struct Outgoing {
  Range own;
  int share;
  bool sees_whole_plan;  // Then the shares deal the wide rows of all tokens among them.
};

// Throughout, `kCommon` promises that Payload::is_common().
template <bool kCommon>
__device__ __forceinline__ void send_tokens(const Exchange& exchange, const Plan& plan,
                                            const Payload& payload, const Outgoing& outgoing) {
#pragma unroll 1
  for (int index = 0; index < payload.count; ++index) {
    const Field& field = payload.fields[index];
    if (!kCommon && field.codec.quantises()) {
      pack_tokens(field, kMaxMessageBytes, outgoing.own, exchange.warp_memory());
      continue;
    }
    if (field.row_bytes < kNarrowRowBytes) {
      send_narrow_tokens(exchange.call(), plan, field, kFirstFieldSlot + index, outgoing.own);
      continue;
    }
    with_widest_piece<kCommon>(field.row_bytes, [&](auto piece) {
      int pieces = ceil_div<uint64_t>(field.row_bytes, piece.kBytes);
      Units units = outgoing.sees_whole_plan
                        ? Units::of_call(exchange, index, outgoing.share, plan.tokens * pieces,
                                         field.row_bytes)
                        : Units::of_block({outgoing.own.begin * pieces, outgoing.own.end * pieces});
#pragma unroll 1
      for (int unit = units.first, asked; unit < units.end; unit = units.answer(asked)) {
        asked = units.ask(unit);
        int token = quotient(unit, pieces);
        int64_t offset = int64_t{unit - token * pieces} * piece.kBytes;
        Choice choice = load_choice(plan, token);
        piece.load(field.tokens + token * field.row_bytes + offset, field.row_bytes - offset,
                   Caching::kL2Only);
        bool leader = leads(find_siblings(choice.moves(plan, exchange.size()), choice.rank));
        char* rows = leader ? exchange.buffer(kFirstFieldSlot + index, choice.rank) : nullptr;
        piece.store_each(rows + choice.row * field.row_bytes + offset,
                         __ballot_sync(kAllLanes, leader), field.row_bytes - offset);
      }
    });
  }
}

template <bool kCommon>
__device__ __forceinline__ void copy_to_siblings(const Exchange& exchange, const Plan& plan,
                                                 const Field& field, int share) {
  with_widest_piece<kCommon>(field.row_bytes, [&](auto piece) {
    Spans spans(field.row_bytes, piece.kBytes, arrival_batches(exchange, plan), exchange.shares());
    for_each_arrival<float>(
        exchange, plan, share, spans.count(), kNoWeights, 2, [&](auto arrival, int span) {
          char* row = field.rows + arrival.row * field.row_bytes;
          const char* leading_row = shuffle_pointer(row, first_lane(arrival.siblings));
          unsigned followers = arrival.siblings & (arrival.siblings - 1);
          spans.for_each_piece(span, [&](int64_t offset, int64_t bytes_left) {
            piece.load(leading_row + offset, bytes_left);
            piece.store_each(row + offset, followers, bytes_left);
          });
        });
  });
}

__device__ __forceinline__ void restore_arrivals(const Exchange& exchange, const Plan& plan,
                                                 const Field& field, int slot, int share) {
  Codec codec = field.codec;
  Spans spans(field.row_bytes, kMaxMessageBytes, arrival_batches(exchange, plan),
              exchange.shares());
  for_each_arrival<float>(
      exchange, plan, share, spans.count(), kNoWeights, 1, [&](auto arrival, int span) {
        const char* packed = exchange.buffer(slot, arrival.source) +
                             arrival.token * codec.packed_offset(field.row_bytes);
        char* row = field.rows + arrival.row * field.row_bytes;
        spans.for_each_piece(span, [&](int64_t offset, int64_t bytes_left) {
          int bytes = min(bytes_left, int64_t{kMaxMessageBytes});
          restore_to_each(field, packed + codec.packed_offset(offset), bytes, row + offset,
                          arrival.siblings, exchange.warp_memory());
        });
      });
}

template <bool kCommon>
__device__ __forceinline__ void finish_rows(const Exchange& exchange, const Plan& plan,
                                            const Payload& payload, int share) {
#pragma unroll 1
  for (int index = 0; index < payload.count; ++index) {
    const Field& field = payload.fields[index];
    if (!kCommon && field.codec.quantises()) {
      restore_arrivals(exchange, plan, field, kFirstFieldSlot + index, share);
    } else if (plan.has_siblings()) {
      copy_to_siblings<kCommon>(exchange, plan, field, share);
    }
  }
}

}  // namespace moe::direct
