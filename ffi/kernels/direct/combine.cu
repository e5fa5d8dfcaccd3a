// Each rank adds up the siblings that it holds, and then pulls one row per token and rank.
#include "kernels/direct/arrivals.cuh"
#include "kernels/poison.cuh"
#include "kernels/sums.cuh"

namespace moe::direct {
namespace {

constexpr int kYSlot = kFirstFreeSlot;
constexpr int kStagingSlot = kFirstFreeSlot + 1;
constexpr int kWeightsSlot = kFirstFreeSlot + 2;

// Each has kernels of its own, since all of them are short of registers.
enum class Variant { kPulling, kStaging, kLargePulling, kLargeStaging, kQuantising };

MOE_HOST_DEVICE constexpr bool may_stage(Variant variant) {
  return variant != Variant::kPulling && variant != Variant::kLargePulling;
}

// Whether the rows are too many for the L2 cache.
MOE_HOST_DEVICE constexpr bool is_large(Variant variant) {
  return variant == Variant::kLargePulling || variant == Variant::kLargeStaging;
}

// The codec's calls leave registers for fewer rows in flight. Dropping what has been read keeps
// unread rows in the cache, but where few of them can be there it only makes memory slower.
template <class F, Variant kVariant>
using TermsFor = Terms<F, kVariant == Variant::kQuantising ? 2 : 3,
                       is_large(kVariant) ? Caching::kOrdinary : Caching::kReadOnce>;

__device__ int64_t staging_offset(const Combine& combine, int ranks, int source, int token,
                                  int leading_row) {
  int row = combine.stages_by_row(ranks) ? leading_row : source * combine.plan.tokens + token;
  return row * combine.staged_row_bytes();
}

template <class F, Variant kVariant>
__device__ __forceinline__ void stage_sums(const Exchange& exchange, const Combine& combine,
                                           int share) {
  constexpr bool kQuantises = kVariant == Variant::kQuantising;
  using RowPiece = typename F::RowPiece;
  const Plan& plan = combine.plan;
  Codec codec = combine.codec;
  bool needs_row_max = kQuantises && codec.wire == Wire::kNvfp4;
  Spans spans = needs_row_max ? Spans::whole(combine.row_bytes, RowPiece::kBytes)
                              : Spans(combine.row_bytes, RowPiece::kBytes,
                                      arrival_batches(exchange, plan), exchange.shares());
  int weights_slot = combine.weights ? kWeightsSlot : kNoWeights;
  for_each_arrival<typename F::Sum>(
      exchange, plan, share, spans.count(), weights_slot, kQuantises ? 1 : 2,
      [&](auto arrival, int span) {
        TermsFor<F, kVariant> terms(combine, arrival);
        int leading_row = __shfl_sync(kAllLanes, arrival.row, first_lane(arrival.siblings));
        char* staged = combine.staging + staging_offset(combine, exchange.size(), arrival.source,
                                                        arrival.token, leading_row);
        float row_max = needs_row_max ? terms.row_max(combine) : 0;
        spans.for_each_piece(span, [&](int64_t offset, int64_t bytes_left) {
          RowPiece sum = terms.template sum<false>(offset, bytes_left, combine.rounding);
          if constexpr (kQuantises) {
            pack<F>(codec, sum, sum.bytes_of(bytes_left), row_max,
                    staged + codec.packed_offset(offset), exchange.warp_memory());
          } else {
            sum.store(staged + offset, bytes_left);
          }
        });
      });
}

template <class F>
__device__ __forceinline__ typename F::RowPiece sum_quantised(
    const TermsFor<F, Variant::kQuantising>& terms, const Combine& combine, int64_t offset,
    char* buffer) {
  int64_t bytes_left = combine.row_bytes - offset;
  Total<F> total;
#pragma unroll 1
  for (int i = 0; i < terms.count(); ++i) {
    const char* packed = terms.row(i) + combine.codec.packed_offset(offset);
    auto piece = unpack<F>(combine.codec, packed, F::RowPiece::bytes_of(bytes_left), buffer);
    total.template add<true>(piece, 1, combine.rounding);
  }
  return total.rounded(combine.rounding);
}

// How many of `leaders`, whose ranks all differ, have a rank below this lane's.
__device__ __forceinline__ int count_lower_ranks(unsigned leaders, int rank, int ranks) {
  int lower = 0;
#pragma unroll 1
  for (int first = 0; first < ranks; first += 32) {
    unsigned bit = rank - first;
    unsigned present = __reduce_or_sync(kAllLanes, among(leaders) && bit < 32 ? 1u << bit : 0);
    lower += rank < first ? 0 : __popc(bit < 32 ? present & ((1u << bit) - 1) : present);
  }
  return lower;
}

template <class F, Variant kVariant>
__device__ __forceinline__ void pull_rows(Exchange& exchange, const Combine& combine, int share) {
  constexpr bool kQuantises = kVariant == Variant::kQuantising;
  using Sum = typename F::Sum;
  struct Fetched {
    Choice choice;
    Sum weight;
  };
  const Plan& plan = combine.plan;
  Spans spans(combine.row_bytes, F::RowPiece::kBytes, plan.tokens, exchange.shares());
  if (is_large(kVariant)) spans.keep_short();
  for_each_unit(
      Units::of_call(exchange, 0, share, plan.tokens * spans.count(), combine.row_bytes),
      [&](int unit) {
        int token = quotient(unit, spans.count());
        bool weighted = combine.weights && lane_id() < plan.top_k;
        const Sum* weights = static_cast<const Sum*>(combine.weights);
        return Fetched{load_choice(plan, token),
                       weighted ? weights[token * plan.top_k + lane_id()] : Sum{1}};
      },
      [&](int unit, const Fetched& fetched) {
        int token = quotient(unit, spans.count());
        const Choice& choice = fetched.choice;
        unsigned siblings = find_siblings(choice.moves(plan, exchange.size()), choice.rank);
        unsigned leaders = __ballot_sync(kAllLanes, leads(siblings));
        int lower_ranks = count_lower_ranks(leaders, choice.rank, exchange.size());
        bool staged =
            kQuantises || (may_stage(kVariant) && plan.has_siblings() && __popc(siblings) > 1);
        const char* rows =
            siblings ? exchange.buffer(staged ? kStagingSlot : kYSlot, choice.rank) : nullptr;
        rows += staged
                    ? staging_offset(combine, exchange.size(), exchange.rank(), token, choice.row)
                    : choice.row * combine.row_bytes;
        TermsFor<F, kVariant> terms(leaders, lower_ranks, rows, staged ? Sum{1} : fetched.weight);
        char* out = combine.out + token * combine.row_bytes;
        spans.for_each_piece(unit - token * spans.count(), [&](int64_t offset, int64_t bytes_left) {
          if constexpr (kQuantises) {
            sum_quantised<F>(terms, combine, offset, exchange.warp_memory())
                .store(out + offset, bytes_left);
          } else {
            terms.template sum<true>(offset, bytes_left, combine.rounding)
                .store(out + offset, bytes_left);
          }
        });
      },
      [&] { return exchange.meet(); });
}

template <class F, Variant kVariant>
__global__ void __launch_bounds__(kThreads, 1)
    combine_rows(const __grid_constant__ Call call, const __grid_constant__ Combine combine) {
  Exchange exchange(call, may_stage(kVariant) ? Role::kAny : Role::kReader);
  exchange.run(
      [&](int phase, int share) {
        if (!may_stage(kVariant) || phase == call.phases - 1)
          return pull_rows<F, kVariant>(exchange, combine, share);
        if (exchange.meet()) stage_sums<F, kVariant>(exchange, combine, share);
      },
      [&] { poison(combine); });
}

template <class F>
auto kernel_for(Variant variant) {
  if (variant == Variant::kQuantising) return combine_rows<F, Variant::kQuantising>;
  if constexpr (F::kIsWide) {  // Rows of odd widths have no kernels for speed alone.
    if (variant == Variant::kPulling) return combine_rows<F, Variant::kPulling>;
    if (variant == Variant::kLargePulling) return combine_rows<F, Variant::kLargePulling>;
    if (variant == Variant::kLargeStaging) return combine_rows<F, Variant::kLargeStaging>;
  }
  return combine_rows<F, Variant::kStaging>;
}

[[maybe_unused]] const bool kRegistered = for_all_floats([](auto floats) {
  for (int variant = 0; variant <= int(Variant::kQuantising); ++variant)
    register_kernels(kernel_for<decltype(floats)>(Variant(variant)));
});

Variant variant_of(const Combine& combine) {
  constexpr int64_t kCacheBytes = 48 << 20;
  const Plan& plan = combine.plan;
  int64_t rows = std::min<int64_t>(int64_t{plan.tokens} * plan.top_k, plan.layout.rows);
  if (combine.codec.quantises()) return Variant::kQuantising;
  if (rows * combine.row_bytes >= kCacheBytes)
    return combine.stages() ? Variant::kLargeStaging : Variant::kLargePulling;
  return combine.stages() ? Variant::kStaging : Variant::kPulling;
}

}  // namespace

void launch(const Caller& caller, const Combine& combine) {
  CallBuilder builder = start_call(caller, CallKind::kCombine, combine.plan, combine.row_bytes,
                                   /*pads=*/false, combine.codec.quantises());
  builder.sign_rows(combine.row_bytes, combine.codec);
  builder.sign({combine.weights != nullptr, combine.rounding.verbatim});
  builder.share(kYSlot, combine.y);
  builder.share(kStagingSlot, combine.staging);
  builder.share(kWeightsSlot, combine.weights);
  builder.call.phases += combine.stages();
  with_floats(combine.codec.type, is_wide(combine.row_bytes, combine.rounding), [&](auto floats) {
    builder.launch(kernel_for<decltype(floats)>(variant_of(combine)), combine);
  });
}

}  // namespace moe::direct
