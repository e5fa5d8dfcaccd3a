// Times round trips of dispatch and combine with identity experts, in bf16, and checks each result.
// Each size gives a JSON line, whose fields include:
//
//   per_rank_us     a round trip in PerRank, which neither orders rows by expert nor weights them
//   ragged_us       one in Ragged, which does both, with kCapacityFactor
//   ragged_dropped  the choices that this factor dropped, over all ranks
//   per_rank_mib, ragged_mib   a rank's buffers and workspace
//   rows_sent       one for each token and rank that it goes to, its own too, by the placement
//   row_bytes       a row on the wire, without flags
//   link_us, per_rank_link_us  with --link-rate: what the busiest link carries in one direction
//                   during a round trip in Ragged or in PerRank, over the rate
//   floor_us, ragged_floor_us  reading and writing each row once, at the GPU's measured copy rate.
//                   That bounds only batches too large for the L2 cache
#include <cmath>
#include <cstdio>
#include <set>
#include <string>

#include "benchmarks.h"
#include "routings.h"
#include "tokens.h"

namespace moe::bench {
namespace {

constexpr double kCapacityFactor = 1.25;

struct Problem : Choices {
  int hidden;
  Codec codec;

  int64_t row_bytes() const { return hidden * sizeof(uint16_t); }
  int64_t wire_row_bytes() const { return codec.wire_bytes(row_bytes()); }

  // No two sets of inputs have the same tokens.
  Tokens tokens_of(int set, int rank) const {
    return {codec.wire == Wire::kNvfp4 ? ValueSet::kE2m1 : ValueSet::kSmallIntegers, hidden,
            (int64_t{set} * ranks + rank) * tokens};
  }
};

float weight_of(int32_t id) { return 1 + id % 2; }

Dispatch prepare_dispatch(const Problem& problem, const Layout& layout, int set, int rank,
                          bool keeps_quantized, Arrays& arrays) {
  Dispatch dispatch =
      make_dispatch(arrays, layout, problem.ranks, problem.tokens, problem.top_k, problem.experts);
  dispatch.ids = arrays.upload(problem.ids[rank]);
  char* x = arrays.make<char>(problem.tokens * problem.row_bytes());
  fill(problem.tokens_of(set, rank), problem.tokens, x);
  size_t values = size_t(layout.rows) * problem.hidden;
  Field field{};
  field.tokens = x;
  field.rows = arrays.make<char>(keeps_quantized ? values : layout.rows * problem.row_bytes());
  field.row_bytes = problem.row_bytes();
  field.poison = ~uint64_t{0};
  field.codec = problem.codec;
  field.packed = arrays.make<char>(problem.codec.quantises() * problem.tokens *
                                   problem.codec.packed_offset(problem.row_bytes()));
  if (keeps_quantized) field.scales = arrays.make<float>(values / kFp8Block);
  dispatch.payload = {1, {field}};
  return dispatch;
}

// It takes the dispatch's rows as the experts' results. PerRank has no weights.
Combine prepare_combine(const Problem& problem, const Dispatch& dispatch, int rank,
                        Arrays& arrays) {
  Combine combine{};
  combine.placement = dispatch.placement;
  combine.codec = problem.codec;
  combine.row_bytes = problem.row_bytes();
  combine.y = dispatch.payload.fields[0].rows;
  if (dispatch.placement.layout.kind != LayoutKind::kPerRank) {
    std::vector<float> weights;
    for (int32_t id : problem.ids[rank]) weights.push_back(weight_of(id));
    combine.weights = arrays.upload(weights);
  }
  combine.out = arrays.make<char>(problem.tokens * problem.row_bytes());
  combine.poison = ~uint64_t{0};
  combine.staging = arrays.make<char>(combine.staging_bytes(problem.ranks));
  return combine;
}

// Calls on buffers of their own, by set of inputs and then by rank.
template <class Call>
using Sets = std::vector<std::vector<Call>>;

void verify(const Problem& problem, const Layout& layout, const Sets<Combine>& combines) {
  // A rank's sum is rounded to bf16 before it is quantised, which can move it off the wire's grid.
  float tolerance = problem.codec.quantises() ? 0x1p-6 : 0;
  auto rows = problem.rows(layout);
  Arrays arrays;
  for (int rank = 0; rank < problem.ranks; ++rank) {
    std::vector<float> factors(problem.tokens * problem.ranks);
    for (int i = 0; i < problem.per_rank(); ++i) {
      int32_t id = problem.ids[rank][i];
      float& factor = factors[i / problem.top_k * problem.ranks + problem.rank_of(id)];
      if (rows[rank][i] >= 0) factor = combines[0][rank].weights ? factor + weight_of(id) : 1;
    }
    const float* on_device = arrays.upload(factors);
    for (size_t set = 0; set < combines.size(); ++set) {
      int token = first_wrong_sum(problem.tokens_of(set, rank), problem.tokens,
                                  combines[set][rank].out, on_device, problem.ranks, tolerance);
      if (token >= 0) {
        throw std::runtime_error("token " + std::to_string(token) + " of rank " +
                                 std::to_string(rank) + " came back wrong");
      }
    }
  }
}

void verify(const Problem& problem, const Layout& layout, const Sets<Dispatch>& dispatches) {
  auto rows = problem.rows(layout);
  std::vector origins(problem.ranks, std::vector<int32_t>(layout.rows, kUnspecifiedRow));
  for (int source = 0; source < problem.ranks; ++source) {
    for (int i = 0; i < problem.per_rank(); ++i) {
      int rank = problem.rank_of(problem.ids[source][i]), row = rows[source][i];
      if (row >= 0) origins[rank][row] = source * problem.tokens + i / problem.top_k;
    }
  }
  Arrays arrays;
  for (int rank = 0; rank < problem.ranks; ++rank) {
    const int32_t* on_device = arrays.upload(origins[rank]);
    for (size_t set = 0; set < dispatches.size(); ++set) {
      const Field& field = dispatches[set][rank].payload.fields[0];
      int row = first_wrong_row(problem.tokens_of(set, 0), layout.rows, field.rows, field.scales,
                                on_device);
      if (row >= 0) {
        throw std::runtime_error("row " + std::to_string(row) + " of rank " + std::to_string(rank) +
                                 " arrived wrong");
      }
    }
  }
}

long count_crossing_rows(const Problem& problem, const Placement& placement) {
  auto ranks = download(placement.ranks, problem.per_rank());
  long rows = 0;
  for (auto first = ranks.begin(); first != ranks.end(); first += problem.top_k) {
    std::set<int32_t> receivers(first, first + problem.top_k);
    rows += receivers.size() - receivers.count(-1);
  }
  return rows;
}

long count_dropped(const Problem& problem, const Layout& layout) {
  long dropped = 0;
  for (const auto& rows : problem.rows(layout)) dropped += std::count(rows.begin(), rows.end(), -1);
  return dropped;
}

// Times one layout. Each of its methods prints its figures.
struct Measurement {
  const Rig& rig;
  const Options& options;
  Problem problem;
  const char* name;
  Layout layout;

  // Returns the number of rows that crossed.
  long round_trips() const {
    Arrays arrays;
    Sets<Dispatch> dispatches = prepare_dispatches(/*keeps_quantized=*/false, arrays);
    Sets<Combine> combines(sets());
    for (int set = 0; set < sets(); ++set) {
      for (int rank = 0; rank < problem.ranks; ++rank) {
        rig.select(rank);
        combines[set].push_back(prepare_combine(problem, dispatches[set][rank], rank, arrays));
      }
    }
    report("", dispatches, combines);
    if (rig.link_rate() != 0) {
      bool is_ragged = layout.kind == LayoutKind::kRagged;
      std::printf("\"%slink_us\": %.1f, ", is_ragged ? "" : "per_rank_", rig.link_us());
    }
    verify(problem, layout, combines);
    std::printf("\"%s_mib\": %.1f, ", name,
                (arrays.bytes() / sets() / problem.ranks + rig.workspace_bytes()) / 0x1p20);
    if (options.parts) {
      report("_dispatch", dispatches);
      report("_combine", combines);
    }
    long rows = 0;
    for (const Dispatch& call : dispatches[0]) rows += count_crossing_rows(problem, call.placement);
    return rows;
  }

  void dispatches(bool keeps_quantized) const {
    Arrays arrays;
    Sets<Dispatch> dispatches = prepare_dispatches(keeps_quantized, arrays);
    report(keeps_quantized ? "_quantized_dispatch" : "_plain_dispatch", dispatches);
    verify(problem, layout, dispatches);
  }

 private:
  int steps() const { return options.steps(/*is_small=*/problem.tokens <= 256); }

  // The cache is flushed before each replay. Within one, a set is used again only after so much
  // other memory has been, counting only the tokens and one row for each.
  int sets() const {
    if (!options.rotate) return 1;
    size_t set_bytes = 3 * problem.row_bytes() / 2 * problem.ranks / rig.gpus() * problem.tokens;
    return std::min<size_t>(steps(), 1 + ceil_div(cache_flush_bytes(), set_bytes));
  }

  Sets<Dispatch> prepare_dispatches(bool keeps_quantized, Arrays& arrays) const {
    Sets<Dispatch> calls(sets());
    for (int set = 0; set < sets(); ++set) {
      for (int rank = 0; rank < problem.ranks; ++rank) {
        rig.select(rank);
        calls[set].push_back(prepare_dispatch(problem, layout, set, rank, keeps_quantized, arrays));
      }
    }
    return calls;
  }

  template <class... Calls>
  void report(const char* part, const Sets<Calls>&... calls) const {
    auto step = [&](const Caller& caller, int index) {
      (launch(caller, calls[index % calls.size()][caller.self.rank]), ...);
    };
    std::printf("\"%s%s_us\": %.1f, ", name, part, rig.time_us(steps(), step, options.rotate));
  }
};

void time_size(const Rig& rig, const Options& options, const Problem& problem, double copy_rate) {
  int all_tokens = problem.ranks * problem.tokens;
  int capacity = std::ceil(kCapacityFactor * problem.per_rank());
  Measurement per_rank{rig,
                       options,
                       problem,
                       "per_rank",
                       {LayoutKind::kPerRank, all_tokens, problem.ranks, 1, false, false}};
  Measurement ragged{rig,
                     options,
                     problem,
                     "ragged",
                     {LayoutKind::kRagged, capacity, problem.local_experts(), 1, false, false}};
  print_sizes(rig, problem.hidden, problem);
  std::printf("\"transport\": \"%s\", \"wire\": \"%s\", \"row_bytes\": %ld, ",
              kTransportNames[options.transport].c_str(), kWireNames[int(options.wire)].c_str(),
              problem.wire_row_bytes());
  std::printf("\"algorithm\": \"%s\", \"link_delay_ns\": %d, \"rotated\": %s, ",
              kAlgorithmNames[int(options.algorithm)].c_str(), options.link_delay_ns,
              options.rotate ? "true" : "false");
  if (options.keep_quantized) {
    for (const Measurement& quantized : {per_rank, ragged}) {
      Measurement plain = quantized;
      plain.problem.codec.wire = Wire::kPlain;
      plain.dispatches(/*keeps_quantized=*/false);
      quantized.dispatches(/*keeps_quantized=*/true);
    }
  } else {
    long rows_sent = per_rank.round_trips();
    ragged.round_trips();
    auto floor_us = [&](long rows) {
      return 2.0 * (all_tokens + rows) * problem.row_bytes() / copy_rate;
    };
    std::printf("\"rows_sent\": %ld, \"floor_us\": %.1f, \"ragged_floor_us\": %.1f, ", rows_sent,
                floor_us(rows_sent), floor_us(long{problem.ranks} * problem.per_rank()));
  }
  std::printf("\"busiest_rank\": %.2f, \"ragged_dropped\": %ld}\n", problem.busiest_rank(),
              count_dropped(problem, ragged.layout));
  std::fflush(stdout);
}

}  // namespace

void time_round_trips(const Rig& rig, const Options& options, double copy_rate) {
  const std::vector<int>& numbers = options.numbers;
  for (size_t i = 4; i < numbers.size(); ++i) {
    Problem problem{
        choices_of(options, numbers[i]), numbers[1], {FloatType::kBfloat16, options.wire}};
    time_size(rig, options, problem, copy_rate);
  }
}

}  // namespace moe::bench
