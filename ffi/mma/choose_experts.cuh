// A token's experts, weights and slots, from its logits. jax_moe_comm/_parts/routers.py and
// jax_moe_comm/_layer/expert_rows.py compute the same in JAX.
#pragma once

#include <cfloat>

#include "mma/router_logits.cuh"

namespace moe::mma {

// A warp chooses for one token. Lane j ends with choice j.
class TokenChooser {
 public:
  // Both arrays are in shared memory. `merits` starts as the selection bias, and is overwritten.
  __device__ TokenChooser(const ChooseExperts& choose, const float* logits, float* merits)
      : choose_(choose), logits_(logits), keys_(reinterpret_cast<uint32_t*>(merits)) {
    if (choose.score != RouterScore::kSoftmax) return;
    float largest = -INFINITY, total = 0;
    for_each_column([&](int column) { largest = fmaxf(largest, logits[column]); });
    largest_logit_ = warp_max(largest);
    for_each_column([&](int column) { total += expf(logits[column] - largest_logit_); });
    softmax_total_ = warp_sum(total);
  }

  // Of equal merits, the lower column comes first.
  __device__ int best_columns() const {
    for_each_column([&](int column) {
      float merit = choose_.selects_by_scores ? score(logits_[column]) : logits_[column];
      keys_[column] = key_of(merit + __uint_as_float(keys_[column]));
    });
    if (choose_.top_groups < choose_.num_groups) keep_best_groups();
    int own = -1;
#pragma unroll 1
    for (int choice = 0; choice < choose_.top_k; ++choice) {
      uint32_t best = kTaken, best_column = 0;
#pragma unroll 4
      for (int column = lane_id(); column < choose_.columns; column += 32) {
        if (uint32_t key = keys_[column]; key > best) best = key, best_column = column;
      }
      bool is_best = best == __reduce_max_sync(kAllLanes, best);
      uint32_t column = __reduce_min_sync(kAllLanes, is_best ? best_column : ~0u);
      if (column % 32 == lane_id()) keys_[column] = kTaken;
      if (lane_id() == choice) own = column;
    }
    return own;
  }

  __device__ float weight_of(int id) const {
    bool exists = unsigned(id) < unsigned(choose_.columns);
    float logit = exists ? logits_[id] : -INFINITY, weight = exists ? score(logit) : 0;
    if (!choose_.normalizes) return weight * choose_.scale;
    float total = warp_sum(weight);
    // All scores of replayed choices may have underflowed.
    if (choose_.replayed_ids && choose_.score == RouterScore::kSoftmax && total < 1e-10f) {
      float largest = warp_max(logit);
      weight = exists ? expf(logit - largest) : 0;
      total = warp_sum(weight);
    }
    return weight / (total + choose_.epsilon) * choose_.scale;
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

  float *logits = memory, *merits = memory + kRouterTokens * choose.columns;
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens.size() * choose.columns; i += kThreads) {
    int column = i - small_quotient(i, choose.columns) * choose.columns;
    int flat = tokens.begin * choose.columns + i;
    auto bias = load_bias(choose.selection_bias, column);
    choose.logits[flat] = logits[i] = finish_logit(choose, flat, column);
    merits[i] = bias[0];
  }
  __syncthreads();
  if (!has_token) return;

  TokenChooser chooser(choose, logits + warp_id() * choose.columns,
                       merits + warp_id() * choose.columns);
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
