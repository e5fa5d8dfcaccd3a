// A token's experts, weights and slots, from its logits. jax_moe_comm/_parts/routers.py and
// jax_moe_comm/_layer/expert_rows.py compute the same in JAX.
#pragma once

#include <cfloat>
#include <climits>

#include "mma/router_logits.cuh"

namespace moe::mma {

// A warp chooses for one token. Lane j ends with choice j.
class TokenChooser {
 public:
  // What `keys` must hold for a column at first. The whole block can prepare that for logits, but a
  // score may need the token's other logits.
  __device__ static uint32_t first_key(const ChooseExperts& choose, float logit,
                                       float selection_bias) {
    return choose.selects_by_scores ? __float_as_uint(selection_bias)
                                    : key_of(logit + selection_bias);
  }

  // Both arrays are in shared memory, and the keys are overwritten.
  __device__ TokenChooser(const ChooseExperts& choose, const float* logits, uint32_t* keys)
      : choose_(choose), logits_(logits), keys_(keys) {
    if (choose.score != RouterScore::kSoftmax || skips_softmax()) return;
    float largest = -INFINITY, total = 0;
    for_each_column([&](int column) { largest = fmaxf(largest, logits[column]); });
    largest_logit_ = warp_max(largest);
    for_each_column([&](int column) { total += expf(logits[column] - largest_logit_); });
    softmax_total_ = warp_sum(total);
  }

  // Of equal merits, the lower column comes first.
  __device__ int best_columns() const {
    if (choose_.selects_by_scores) {
      for_each_column([&](int column) {
        keys_[column] = key_of(score(logits_[column]) + __uint_as_float(keys_[column]));
      });
    }
    if (choose_.top_groups < choose_.num_groups) keep_best_groups();
    // A warp's instructions follow each other slowly, so a lane keeps its two best columns at hand.
    Candidate best, second;
    int own = -1;
#pragma unroll 1
    for (int choice = 0; choice < choose_.top_k; ++choice) {
      if (__any_sync(kAllLanes, best.column < 0)) find_two_best(best, second);
      bool is_best = best.key == __reduce_max_sync(kAllLanes, best.key);
      int column = __reduce_min_sync(kAllLanes, is_best ? best.column : INT_MAX);
      if (column == best.column) keys_[column] = kTaken, best = second, second = {};
      if (lane_id() == choice) own = column;
    }
    return own;
  }

  __device__ float weight_of(int id) const {
    bool exists = unsigned(id) < unsigned(choose_.columns);
    float logit = exists ? logits_[id] : -INFINITY;
    // The scores of replayed choices may all have underflowed.
    if (!skips_softmax()) {
      float weight = exists ? score(logit) : 0;
      if (!choose_.normalizes) return weight * choose_.scale;
      float total = warp_sum(weight);
      if (!choose_.replayed_ids || choose_.score != RouterScore::kSoftmax || !(total < 1e-10f))
        return weight / (total + choose_.epsilon) * choose_.scale;
    }
    float largest = warp_max(logit), weight = exists ? expf(logit - largest) : 0;
    return weight / (warp_sum(weight) + choose_.epsilon) * choose_.scale;
  }

  // `index` counts the rank's choices.
  __device__ int slot_of(int id, int index) const {
    if (choose_.slot_experts) {
      int slot = planned_slot(id, index);
      if (unsigned(id) < unsigned(choose_.experts)) return slot;
    }
    return id < choose_.experts ? max(id, -1) : id < choose_.columns ? -1 : choose_.slots;
  }

 private:
  // Keys are integers in the order of their floats, and all are above this one.
  static constexpr uint32_t kTaken = 0;

  // A negative column stands for one that is yet to be found.
  struct Candidate {
    uint32_t key = kTaken;
    int column = -1;
  };

  // Whether a softmax over the choices alone gives the same weights. That holds if the best logit
  // is among them, since its score is at least one over the columns, beside which such an epsilon
  // vanishes.
  __device__ bool skips_softmax() const {
    return choose_.score == RouterScore::kSoftmax && choose_.normalizes &&
           !choose_.selection_bias.data && choose_.top_groups == choose_.num_groups &&
           choose_.epsilon < 1e-12f;
  }

  __device__ void find_two_best(Candidate& best, Candidate& second) const {
    best = second = {kTaken, INT_MAX};
    for_each_column([&](int column) {
      Candidate own{keys_[column], column};
      second = own.key > best.key ? best : own.key > second.key ? own : second;
      if (own.key > best.key) best = own;
    });
  }

  __device__ static uint32_t key_of(float value) {
    uint32_t bits = __float_as_uint(value);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, kTaken + 1);
  }
  __device__ static float value_of(uint32_t key) {
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }

  __device__ static float warp_max(float value) {
    return value_of(__reduce_max_sync(kAllLanes, key_of(value)));
  }
  __device__ static float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  template <class Use>
  MOE_INLINE void for_each_column(Use use) const {
#pragma unroll 1
    for (int column = lane_id(); column < choose_.columns; column += 32) use(column);
  }

  __device__ float score(float logit) const {
    if (choose_.score == RouterScore::kSoftmax)
      return expf(logit - largest_logit_) / softmax_total_;
    if (choose_.score == RouterScore::kSigmoid) return 1 / (1 + expf(-logit));
    float softplus = fmaxf(logit, 0) + log1pf(expf(-fabsf(logit)));
    return sqrtf(softplus < FLT_MIN ? FLT_MIN : softplus);
  }

  // Each lane scores a group.
  __device__ void keep_best_groups() const {
    int size = small_quotient(choose_.columns, choose_.num_groups);
    bool has_group = lane_id() < choose_.num_groups;
    __syncwarp();
    uint32_t own = has_group ? key_of(sum_of_best(keys_ + lane_id() * size, size)) : kTaken;
    int better = 0;
#pragma unroll 4
    for (int group = 0; group < choose_.num_groups; ++group) {
      uint32_t theirs = __shfl_sync(kAllLanes, own, group);
      better += theirs > own || (theirs == own && group < lane_id());
    }
    unsigned kept = __ballot_sync(kAllLanes, better < choose_.top_groups);
    __syncwarp();
    for_each_column([&](int column) {
      if (!(kept >> small_quotient(column, size) & 1)) keys_[column] = key_of(-INFINITY);
    });
  }

  // Each pass finds the next lower key, and how often it occurs.
  __device__ float sum_of_best(const uint32_t* keys, int size) const {
    float sum = 0;
    uint32_t bound = ~0u;
#pragma unroll 1
    for (int left = min(choose_.scores_per_group, size); left > 0;) {
      uint32_t best = kTaken;
      int count = 0;
#pragma unroll 4
      for (int i = 0; i < size; ++i) {
        uint32_t key = keys[i] <= bound ? keys[i] : kTaken;
        count = key > best ? 1 : count + (key == best);
        best = max(best, key);
      }
#pragma unroll 1
      for (; count > 0 && left > 0; --count, --left) sum += value_of(best);
      bound = best - 1;
    }
    return sum;
  }

  // One of the slots that hold this lane's expert, drawn as by Group.slot_ids.
  __device__ int planned_slot(int id, int index) const {
    uint32_t draw = (choose_.rank * choose_.tokens * choose_.top_k + index) * 0x9e3779b1u;
    draw = (draw ^ draw >> 15) * 0x85ebca6bu >> 8;
    int copies = 0, slot = choose_.slots;
    for_each_run_of_slots(id, [&](int, unsigned holders) { copies += __popc(holders); });
    int skipped = draw % max(copies, 1);
    for_each_run_of_slots(id, [&](int first, unsigned holders) {
      if (skipped >= 0 && skipped < __popc(holders)) slot = first + __fns(holders, 0, skipped + 1);
      skipped -= __popc(holders);
    });
    return slot;
  }

  // Calls `use` with the first of each 32 slots, and a bit for each of those that holds `id`.
  template <class Use>
  MOE_INLINE void for_each_run_of_slots(int id, Use use) const {
#pragma unroll 1
    for (int first = 0; first < choose_.slots; first += 32) {
      int slot = first + lane_id(), expert = slot < choose_.slots ? choose_.slot_experts[slot] : -1;
      unsigned own = 0;
#pragma unroll 1
      for (int choice = 0; choice < choose_.top_k; ++choice) {
        unsigned holders = __ballot_sync(kAllLanes, expert == __shfl_sync(kAllLanes, id, choice));
        if (lane_id() == choice) own = holders;
      }
      use(first, own);
    }
  }

  const ChooseExperts& choose_;
  const float* logits_;
  uint32_t* keys_;
  float largest_logit_ = 0;
  float softmax_total_ = 1;
};

// For multiply_router_tile() and choose_for_run(), one after the other.
inline int choosing_shared_bytes(const ChooseExperts& choose) {
  return std::max(sizeof(TileMemory), 2 * kRouterTokens * choose.columns * sizeof(float));
}

// The whole block calls it, once all of the run's tiles are done. `run_slots` gets a copy of the
// run's slots, unless it is null.
MOE_INLINE void choose_for_run(const ChooseExperts& choose, int run, float* memory,
                               int32_t* run_slots = nullptr) {
  Range tokens = tokens_of_run(choose, run);
  int token = tokens.begin + warp_id(), index = token * choose.top_k + lane_id();
  bool has_token = token < tokens.end, has_choice = has_token && lane_id() < choose.top_k;
  bool is_real = has_token && (!choose.is_real || choose.is_real[token]);
  int id = has_choice && choose.replayed_ids ? choose.replayed_ids[index] : -1;

  float* logits = memory;
  auto* keys = reinterpret_cast<uint32_t*>(memory + kRouterTokens * choose.columns);
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens.size() * choose.columns; i += kThreads) {
    int column = i - small_quotient(i, choose.columns) * choose.columns;
    int flat = tokens.begin * choose.columns + i;
    auto bias = load_bias(choose.selection_bias, column);
    float logit = choose.logits[flat] = logits[i] = finish_logit(choose, flat, column);
    keys[i] = TokenChooser::first_key(choose, logit, bias[0]);
  }
  __syncthreads();
  if (!has_token) return;

  TokenChooser chooser(choose, logits + warp_id() * choose.columns,
                       keys + warp_id() * choose.columns);
  if (!choose.replayed_ids) id = chooser.best_columns();
  if (!is_real) id = -1;
  float weight = chooser.weight_of(id);
  int slot = chooser.slot_of(id, index);
  if (!has_choice) return;
  choose.expert_ids[index] = id;
  choose.slot_ids[index] = slot;
  choose.weights[index] = is_real ? weight : 0;
  if (run_slots) run_slots[warp_id() * choose.top_k + lane_id()] = slot;
}

}  // namespace moe::mma
