// Times all_to_all_v_2d of bf16 rows, from the splits to the last row, and checks each result.
#include <cstdio>
#include <numeric>

#include "benchmarks.h"
#include "tokens.h"

namespace moe::bench {
namespace {

struct Problem {
  int ranks, hidden, experts, tokens;

  int local_experts() const { return experts / ranks; }
  int64_t row_bytes() const { return hidden * sizeof(uint16_t); }
  Tokens tokens_of(int rank) const { return {ValueSet::kAnyBits, hidden, int64_t{rank} * tokens}; }
};

// By source. Each sends `ratio` rows to half of the ranks for each that it sends to the others. If
// `takes_turns` that half starts at the source, so that all ranks receive alike.
using Splits = std::vector<std::vector<int32_t>>;
Splits make_splits(const Problem& problem, int ratio, bool takes_turns) {
  std::vector<int64_t> ends(problem.experts, 1);
  std::fill_n(ends.begin(), problem.ranks / 2 * problem.local_experts(), ratio);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int32_t> own;
  for (int64_t end : ends) own.push_back(end * problem.tokens / ends.back());
  std::adjacent_difference(own.begin(), own.end(), own.begin());
  Splits splits;
  for (int source = 0; source < problem.ranks; ++source) {
    splits.push_back(own);
    if (takes_turns) std::rotate(own.begin(), own.end() - problem.local_experts(), own.end());
  }
  return splits;
}

void verify(const Problem& problem, const Splits& splits, int rank, const Dispatch& call) {
  auto received = download(call.received_splits, problem.experts);
  std::vector<int32_t> origins;
  bool is_right = true;
  for (int local = 0; local < problem.local_experts(); ++local) {
    for (int source = 0; source < problem.ranks; ++source) {
      auto split = splits[source].begin() + rank * problem.local_experts() + local;
      int first = std::accumulate(splits[source].begin(), split, 0);
      is_right &= received[local * problem.ranks + source] == *split;
      for (int token = first; token < first + *split; ++token)
        origins.push_back(source * problem.tokens + token);
    }
  }
  origins.resize(call.placement.layout.rows, kZeroRow);
  Arrays arrays;
  is_right &= first_wrong_row(problem.tokens_of(0), origins.size(), call.payload.fields[0].rows,
                              nullptr, arrays.upload(origins)) < 0;
  if (!is_right) throw std::runtime_error("rank " + std::to_string(rank) + " got wrong rows");
}

// Returns the time, and the rows that were read or written, unused ones included.
std::pair<double, double> measure(const Rig& rig, const Problem& problem,
                                  const std::vector<char*>& xs, const Splits& splits,
                                  const Options& options) {
  std::vector<int> received(problem.ranks);
  for (const auto& own : splits) {
    for (int expert = 0; expert < problem.experts; ++expert)
      received[expert / problem.local_experts()] += own[expert];
  }
  int capacity = *std::max_element(received.begin(), received.end());
  Layout layout{LayoutKind::kRagged, capacity, problem.local_experts(), 1, false, true};
  Arrays arrays;
  std::vector<Dispatch> calls;
  for (char* x : xs) {
    rig.select(calls.size());
    Dispatch& call = calls.emplace_back(
        make_dispatch(arrays, layout, problem.ranks, problem.tokens, 1, problem.experts));
    call.ids = arrays.make<int32_t>(problem.tokens);
    call.splits = arrays.upload(splits[calls.size() - 1]);
    call.received_splits = arrays.make<int32_t>(problem.experts);
    Field field{};
    field.tokens = x;
    field.rows = arrays.make<char>(capacity * problem.row_bytes());
    field.row_bytes = problem.row_bytes();
    field.poison = ~uint64_t{0};
    call.payload = {1, {field}};
  }
  double us = rig.time_us(options.steps(/*is_small=*/false), [&](const Caller& caller, int) {
    launch(caller, calls[caller.self.rank]);
  });
  for (int rank = 0; rank < problem.ranks; ++rank) verify(problem, splits, rank, calls[rank]);
  return {us, double(problem.ranks) * (problem.tokens + capacity)};
}

}  // namespace

void time_splits(const Rig& rig, const Options& options, double copy_rate) {
  const std::vector<int>& numbers = options.numbers;
  Problem problem{numbers[0], numbers[1], numbers[2], 0};
  for (size_t i = 3; i < numbers.size(); ++i) {
    problem.tokens = (int64_t{numbers[i]} << 20) / problem.row_bytes();
    if (problem.tokens == 0) throw std::runtime_error("MIB must hold a row");
    Arrays arrays;
    std::vector<char*> xs;
    for (int rank = 0; rank < problem.ranks; ++rank) {
      rig.select(rank);
      xs.push_back(arrays.make<char>(problem.tokens * problem.row_bytes()));
      fill(problem.tokens_of(rank), problem.tokens, xs.back());
    }
    std::printf(
        "{\"ranks\": %d, \"gpus\": %d, \"sms_per_rank\": %d, \"hidden\": %d, \"experts\": %d, "
        "\"mib\": %d, "
        "\"transport\": \"%s\", ",
        problem.ranks, rig.gpus(), rig.sms(), problem.hidden, problem.experts, numbers[i],
        kTransportNames[options.transport].c_str());
    auto report = [&](const char* name, int ratio, bool takes_turns, const char* end) {
      auto [us, rows] =
          measure(rig, problem, xs, make_splits(problem, ratio, takes_turns), options);
      std::printf("\"%s_us\": %.1f, \"%s_floor_us\": %.1f%s", name, us, name,
                  rows * problem.row_bytes() / copy_rate, end);
    };
    report("even", 1, false, ", ");
    report("skewed", 7, true, ", ");
    report("lopsided", 7, false, "}\n");
    std::fflush(stdout);
  }
}

}  // namespace moe::bench
