// The kernel benchmarks. Each prints one JSON line per size. `copy_rate` is that of all ranks'
// GPUs together, in bytes a microsecond.
#pragma once

#include <cstdio>

#include "options.h"
#include "rig.h"
#include "routings.h"

namespace moe::bench {

void time_round_trips(const Rig& rig, const Options& options, double copy_rate);
void time_splits(const Rig& rig, const Options& options, double copy_rate);
void time_layers(const Rig& rig, const Options& options);
void time_decoding(const Rig& rig, const Options& options, double copy_rate);

// Opens a size's line.
inline void print_sizes(const Rig& rig, int hidden, const Choices& choices) {
  std::printf(
      "{\"ranks\": %d, \"gpus\": %d, \"sms_per_rank\": %d, \"hidden\": %d, \"experts\": %d, "
      "\"top_k\": %d, "
      "\"tokens\": %d, ",
      choices.ranks, rig.gpus(), rig.sms(), hidden, choices.experts, choices.top_k, choices.tokens);
  if (rig.link_rate() != 0) std::printf("\"link_rate\": %g, ", rig.link_rate());
}

inline Choices choices_of(const Options& options, int tokens) {
  Choices choices{options.numbers[0], options.numbers[2], options.numbers[3], tokens, {}};
  options.routing.empty() ? choices.draw(options.skew) : choices.read(options.routing);
  return choices;
}

inline Field plain_field(const void* tokens, void* rows, int64_t row_bytes) {
  return {static_cast<const char*>(tokens),
          static_cast<char*>(rows),
          row_bytes,
          ~uint64_t{0},
          {},
          nullptr,
          nullptr};
}

// A dispatch with room for its route, but no ids and no payload.
inline Dispatch make_dispatch(Arrays& arrays, const Layout& layout, int ranks, int tokens,
                              int top_k, int experts) {
  bool per_rank = layout.kind == LayoutKind::kPerRank;
  size_t choices = tokens * top_k, local_experts = (experts + ranks - 1) / ranks;
  auto integers = [&](size_t count) { return arrays.make<int32_t>(count); };
  Dispatch dispatch{};
  dispatch.experts = experts;
  dispatch.route = {integers(local_experts),
                    integers(local_experts),
                    integers(experts),
                    integers(ranks),
                    integers(ranks),
                    arrays.make<bool>(choices),
                    integers(1),
                    integers(1),
                    integers(per_rank ? ranks * choices : 0)};
  dispatch.placement = {
      layout,
      tokens,
      top_k,
      integers(choices),
      integers(choices),
      per_rank ? dispatch.route.recv_counts : dispatch.route.expert_counts,
      expects_duplicates(top_k, layout.kind, layout.groups, /*is_collective=*/false)};
  return dispatch;
}

}  // namespace moe::bench
