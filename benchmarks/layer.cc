// Times the kernels of routed_experts, forwards and backwards, without a router. Each size gives a
// JSON line, whose fields include:
//
//   layer_us     a step as users get it, with its exchanges hidden behind the matmuls
//   in_turn_us   a step with each exchange alone on all SMs. It is the faster of separate_calls_us,
//                with dispatch and combine, and fused_in_turn_us, with the fused calls' kernels
//   matmuls_us   the step's matmuls alone
//   tflops       the useful arithmetic of all ranks, without that of any adapters, over layer_us
//   link_us      with --link-rate: what the busiest link carries in one direction, over the rate
//   borrowed     how many experts the ranks borrow
//
// It first checks that all ways give the same bits.
#include <array>
#include <cmath>

#include "layer_step.h"

namespace moe::bench {
namespace {

constexpr std::array kWays = {Way::kSeparateCalls, Way::kFusedInTurn, Way::kFused,
                              Way::kMatmulsAlone};

double time_us(const Rig& rig, std::vector<LayerStep>& ranks, Way way, int steps) {
  auto step = [&](const Caller& caller, int) { ranks[caller.self.rank].launch(caller, way); };
  return rig.time_us(steps, step, /*flushes_cache=*/false, /*replays=*/1);
}

void verify(const Rig& rig, std::vector<LayerStep>& ranks) {
  Arrays arrays;
  std::vector<char*> wanted;
  for (Way way : {Way::kSeparateCalls, Way::kFusedInTurn, Way::kFused}) {
    // A row that is read too early is then a NaN, and not what the way before left there.
    for (const LayerStep& rank : ranks) {
      rig.select(&rank - ranks.data());
      for (const auto& some : {rank.results(), rank.temporaries()}) {
        for (auto [data, bytes] : some) check(cudaMemset(data, 0xff, bytes), "spoiling an array");
      }
    }
    time_us(rig, ranks, way, 1);
    size_t index = 0;
    for (const LayerStep& rank : ranks) {
      rig.select(&rank - ranks.data());
      auto results = rank.results();
      for (auto [data, bytes] : results) {
        if (index == wanted.size()) {
          if (data != results.back().data && !are_finite(data, bytes / 2))
            throw std::runtime_error("the separate calls gave a result that is not finite");
          wanted.push_back(arrays.make<char>(bytes));
          check(cudaMemcpy(wanted.back(), data, bytes, cudaMemcpyDeviceToDevice), "copying");
        }
        if (!have_same_bits(data, wanted[index], bytes)) {
          throw std::runtime_error("result " + std::to_string(index % results.size()) +
                                   " of rank " + std::to_string(index / results.size()) +
                                   " differs from the separate calls' when fused" +
                                   (way == Way::kFused ? "" : " in turn"));
        }
        ++index;
      }
    }
  }
}

void time_size(const Rig& rig, const Options& options, const Choices& choices) {
  int hidden = options.numbers[1], inner = options.inner;
  Arrays arrays;
  std::vector<LayerStep> ranks;
  for (int rank = 0; rank < rig.ranks(); ++rank) {
    rig.select(rank);
    ranks.emplace_back(arrays, choices, rank, hidden, inner, options.adapter_rank, rig.sms());
  }
  verify(rig, ranks);

  // The GPU's clock follows its power, so each way runs for a while, and the ways take turns.
  constexpr double kTurnUs = 150'000;
  constexpr int kRounds = 3;
  std::array<std::vector<double>, kWays.size()> times;
  double link_us = 0;
  int steps =
      options.once ? 1 : std::clamp<int>(kTurnUs / time_us(rig, ranks, Way::kFused, 1), 2, 12);
  for (int round = 0; round < (options.once ? 1 : kRounds); ++round) {
    for (Way way : kWays) {
      times[int(way)].push_back(time_us(rig, ranks, way, steps));
      if (way == Way::kFused) link_us = rig.link_us();
    }
  }
  auto median = [&](Way way) {
    std::vector<double>& own = times[int(way)];
    std::sort(own.begin(), own.end());
    return own[own.size() / 2];
  };
  double layer_us = median(Way::kFused), flops = (options.adapter_rank ? 12.0 : 18.0) *
                                                 rig.ranks() * choices.per_rank() * hidden * inner;
  double separate_us = median(Way::kSeparateCalls), fused_in_turn_us = median(Way::kFusedInTurn);
  print_sizes(rig, hidden, choices);
  std::printf("\"inner\": %d, \"layer_us\": %.1f, \"in_turn_us\": %.1f, \"matmuls_us\": %.1f, ",
              inner, layer_us, std::min(separate_us, fused_in_turn_us), median(Way::kMatmulsAlone));
  std::printf("\"separate_calls_us\": %.1f, \"fused_in_turn_us\": %.1f, \"tflops\": %.0f, ",
              separate_us, fused_in_turn_us, flops / rig.gpus() / layer_us / 1e6);
  if (options.adapter_rank) std::printf("\"adapter_rank\": %d, ", options.adapter_rank);
  if (rig.link_rate() != 0) std::printf("\"link_us\": %.1f, ", link_us);
  std::printf("\"busiest_rank\": %.2f, \"borrowed\": %d}\n", choices.busiest_rank(),
              ranks[0].borrowed_experts());
  std::fflush(stdout);
}

}  // namespace

void time_layers(const Rig& rig, const Options& options) {
  for (size_t i = 4; i < options.numbers.size(); ++i)
    time_size(rig, options, choices_of(options, options.numbers[i]));
}

}  // namespace moe::bench
