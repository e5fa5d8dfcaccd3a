// Times a small batch's way through a layer, with a softmax router and SwiGLU in bf16. Each size
// gives a JSON line, whose fields include:
//
//   layer_us           the four kernels that users get, with the router
//   given_choices_us   the same without the router, as in routed_experts
//   separate_calls_us  dispatch, sorting, both matmuls, the sums and combine, without the router
//   floor_us           reading the busiest rank's chosen experts at its share of the copy rate
//
// It first checks that all ways give the same bits.
#include <array>
#include <cmath>

#include "benchmarks.h"
#include "layer_arrays.h"

namespace moe::bench {
namespace {

enum class Way { kWithRouter, kGivenChoices, kSeparateCalls };
constexpr std::array kWays = {Way::kWithRouter, Way::kGivenChoices, Way::kSeparateCalls};

// It makes the calls that jax_moe_comm/_experts/inference.py lowers to.
class DecodingStep {
 public:
  DecodingStep(Arrays& arrays, const Choices& sizes, int rank, int hidden, int inner, int sms) {
    auto floats = [&](int64_t rows, int width) { return arrays.make<char>(2 * rows * width); };
    auto integers = [&](int64_t count) { return arrays.make<int32_t>(count); };
    int seed = 8 * rank;
    auto drawn = [&](int64_t rows, int width, float deviation) {
      char* values = floats(rows, width);
      draw(values, rows * width, deviation, ++seed);
      return values;
    };
    constexpr FloatType kType = FloatType::kBfloat16;
    int tokens = sizes.tokens, top_k = sizes.top_k, slots = sizes.local_experts();
    int arrivals = sizes.ranks * tokens, rows = arrivals * top_k;

    mma::ChooseExperts& choose = dispatch_.preparation.choose;
    choose.tokens = tokens, choose.top_k = top_k, choose.hidden = hidden;
    choose.columns = choose.experts = choose.slots = sizes.experts;
    choose.x = {drawn(tokens, hidden, 1), kType};
    choose.matrix = {drawn(hidden, sizes.experts, 1 / std::sqrt(hidden)), kType};
    choose.normalizes = true;
    choose.num_groups = choose.top_groups = choose.scale = 1;
    choose.logits = arrays.make<float>(tokens * sizes.experts);
    choose.partial_logits =
        arrays.make<float>(ceil_div(hidden, kRouterRows) * tokens * sizes.experts);
    choose.expert_ids = integers(tokens * top_k), choose.slot_ids = integers(tokens * top_k);
    choose.weights = arrays.make<float>(tokens * top_k);

    Layout layout{LayoutKind::kPerRank, arrivals, sizes.ranks, 1, false, false};
    Dispatch& dispatch = dispatch_.dispatch =
        make_dispatch(arrays, layout, sizes.ranks, tokens, top_k, sizes.experts);
    char* arrived = floats(arrivals, hidden);
    float* arrived_weights = arrays.make<float>(rows);
    dispatch.ids = choose.slot_ids;
    dispatch.payload = {2,
                        {plain_field(choose.x.data, arrived, 2 * hidden),
                         plain_field(choose.weights, arrived_weights, 4 * top_k)}};
    mma::SortChoices& sort = dispatch_.preparation.sort = {arrivals,
                                                           top_k,
                                                           slots,
                                                           rows,
                                                           dispatch.route.expert_ids,
                                                           integers(slots),
                                                           integers(rows),
                                                           integers(rows),
                                                           integers(rows),
                                                           integers(slots * kSortRuns),
                                                           nullptr,
                                                           nullptr};

    auto matmul = [&](int projections, int input_width, int output_width, char* inputs) {
      mma::GroupedMatmul own{};
      own.result = MatmulResult::kOutputs, own.type = kType, own.sms = sms;
      own.rows = rows, own.expected_rows = tokens * top_k, own.tokens = arrivals;
      own.input_width = input_width, own.output_width = output_width, own.inputs = inputs;
      own.group_sizes = sort.group_sizes, own.tile_counter = integers(1);
      own.members = {{slots, {}}};
      for (; own.projections < projections; ++own.projections) {
        own.members[0].weights[own.projections] =
            drawn(int64_t{slots} * input_width, output_width, 1 / std::sqrt(input_width));
      }
      return own;
    };
    matmuls_.is_small = true, matmuls_.counters = integers(kPassCounters);
    mma::GroupedMatmul& up = matmuls_.up = matmul(2, hidden, inner, arrived);
    up.input_tokens = sort.row_tokens;
    up.activation.kind = ActivationKind::kSwiglu, up.activated = floats(rows, inner);
    matmuls_.down = matmul(1, inner, hidden, up.activated);
    char *terms = matmuls_.down.outputs[0] = floats(rows, hidden), *sums = floats(arrivals, hidden);

    combine_.sums = {kType, arrivals,         top_k,           rows, hidden,
                     terms, sort.choice_rows, arrived_weights, sums};
    combine_.combine = {
        dispatch.placement,     {kType, Wire::kPlain}, {}, 2 * hidden, sums, nullptr, nullptr,
        floats(tokens, hidden), ~uint64_t{0}};
  }

  // The other ways take the choices that the router last made.
  void launch(const Caller& caller, Way way) const {
    if (way == Way::kSeparateCalls) {
      moe::launch(caller, dispatch_.dispatch);
      mma::launch(dispatch_.preparation.sort, caller.stream);
      mma::launch(matmuls_.up, caller.stream);
      mma::launch(matmuls_.down, caller.stream);
      mma::launch(combine_.sums, caller.stream);
      return moe::launch(caller, combine_.combine);
    }
    SmallDispatch dispatch = dispatch_;
    if (way == Way::kGivenChoices) dispatch.preparation.choose = {};
    moe::launch(caller, dispatch);
    mma::launch(matmuls_, caller.stream);
    moe::launch(caller, combine_);
  }

  char* result() const { return combine_.combine.out; }

  int chosen_experts() const {
    const mma::SortChoices& sort = dispatch_.preparation.sort;
    auto sizes = download(sort.group_sizes, sort.groups);
    return sort.groups - std::count(sizes.begin(), sizes.end(), 0);
  }

 private:
  SmallDispatch dispatch_{};
  mma::ForwardPass matmuls_{};
  SmallCombine combine_{};
};

void time_size(const Rig& rig, const Options& options, const Choices& sizes, double copy_rate) {
  int hidden = options.numbers[1], inner = options.inner;
  int64_t result_bytes = int64_t{2} * sizes.tokens * hidden;
  Arrays arrays;
  std::vector<DecodingStep> ranks;
  std::vector<char*> wanted;
  for (int rank = 0; rank < rig.ranks(); ++rank) {
    rig.select(rank);
    ranks.emplace_back(arrays, sizes, rank, hidden, inner, rig.sms());
    wanted.push_back(arrays.make<char>(result_bytes));
  }

  std::array<double, kWays.size()> times;
  for (Way way : kWays) {
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      rig.select(rank);
      check(cudaMemset(ranks[rank].result(), 0xff, result_bytes), "spoiling an array");
    }
    auto step = [&](const Caller& caller, int) { ranks[caller.self.rank].launch(caller, way); };
    times[int(way)] = rig.time_us(options.steps(/*is_small=*/false), step);
    for (int rank = 0; rank < rig.ranks(); ++rank) {
      rig.select(rank);
      char *own = ranks[rank].result(), *first = wanted[rank];
      if (way == kWays[0])
        check(cudaMemcpy(first, own, result_bytes, cudaMemcpyDeviceToDevice), "copying");
      if (!are_finite(own, result_bytes / 2) || !have_same_bits(own, first, result_bytes))
        throw std::runtime_error("the ways differ on rank " + std::to_string(rank));
    }
  }
  int most_experts = 0;
  for (const DecodingStep& rank : ranks)
    most_experts = std::max(most_experts, rank.chosen_experts());
  print_sizes(rig, hidden, sizes);
  std::printf(
      "\"inner\": %d, \"link_delay_ns\": %d, \"layer_us\": %.1f, \"given_choices_us\": %.1f, ",
      inner, options.link_delay_ns, times[0], times[1]);
  std::printf("\"separate_calls_us\": %.1f, \"floor_us\": %.1f}\n", times[2],
              6.0 * most_experts * hidden * inner * rig.ranks() / copy_rate);
  std::fflush(stdout);
}

}  // namespace

void time_decoding(const Rig& rig, const Options& options, double copy_rate) {
  for (size_t i = 4; i < options.numbers.size(); ++i) {
    if (options.numbers[i] > kMostSmallTokens)
      throw std::runtime_error("--decode takes at most 128 TOKENS");
    time_size(rig, options, choices_of(options, options.numbers[i]), copy_rate);
  }
}

}  // namespace moe::bench
