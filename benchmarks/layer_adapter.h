// A low-rank adapter in the layer's benchmark, on the gate and up together or on down. Its matmuls
// are derived from those that the frozen matrices have, or would have if they were trained.
#pragma once

#include <cmath>

#include "benchmarks.h"
#include "layer_arrays.h"

namespace moe::bench {

class LayerAdapter {
 public:
  // `forward` is the frozen matmul that computes outputs. Each of its projections has `rank`.
  LayerAdapter(Arrays& arrays, const mma::GroupedMatmul& forward, int rank, uint64_t seed)
      : slots_(forward.groups()), width_(forward.projections * rank) {
    auto floats = [&](int64_t count) { return arrays.make<char>(2 * count); };
    auto add = [&](Trained& array, int64_t other_width, int inputs) {
      int64_t count = slots_ * other_width * width_;
      array = {floats(count), floats(count)};
      draw(array.values, count, 1 / std::sqrt(inputs), seed++);
      gradients.push_back({array.gradient, 2 * count});
    };
    add(a_, forward.input_width, forward.input_width);
    for (int i = 0; i < forward.projections; ++i) add(bs_[i], forward.output_width, width_);
    int64_t count = int64_t{forward.rows} * width_;
    narrow_rows = {{floats(count), 2 * count}, {floats(count), 2 * count}};
  }

  // A matmul that gathers then computes its narrow rows too.
  mma::GroupedMatmul added_to(mma::GroupedMatmul frozen) const {
    bool is_forward = frozen.result == MatmulResult::kOutputs;
    frozen.adapter_width = width_;
    frozen.narrow = is_forward ? narrow() : d_narrow();
    frozen.adapters[0] = is_forward ? bs_[0].values : a_.values;
    frozen.adapters[1] = is_forward ? bs_[1].values : nullptr;
    if (frozen.input_tokens || frozen.output_tokens)
      frozen.narrowing = is_forward ? a_.values : bs_[0].values;
    return frozen;
  }

  // For one that does not gather.
  mma::GroupedMatmul narrowing_for(const mma::GroupedMatmul& frozen) const {
    return frozen.result == MatmulResult::kOutputs
               ? with_a(frozen, a_.values, narrow())
               : with_bs(frozen, bs_[0].values, bs_[1].values, d_narrow());
  }

  std::vector<mma::GroupedMatmul> in_place_of(mma::GroupedMatmul of_weights) const {
    of_weights.zeroes_empty_spares = true;
    return {with_a(of_weights, a_.gradient, d_narrow()),
            with_bs(of_weights, bs_[0].gradient, bs_[1].gradient, narrow())};
  }

  std::vector<Bytes> gradients;
  std::vector<Bytes> narrow_rows;  // Of the forward pass, and of the backward pass.

 private:
  struct Trained {
    char* values = nullptr;
    char* gradient = nullptr;
  };

  char* narrow() const { return narrow_rows[0].data; }
  char* d_narrow() const { return narrow_rows[1].data; }

  mma::GroupedMatmul with_a(mma::GroupedMatmul matmul, char* a, char* outputs) const {
    matmul.members = {{slots_, {a}}};
    matmul.projections = 1, matmul.output_width = width_, matmul.output_tokens = nullptr;
    matmul.outputs[0] = outputs, matmul.outputs[1] = nullptr;
    return matmul;
  }

  mma::GroupedMatmul with_bs(mma::GroupedMatmul matmul, char* first, char* second,
                             char* inputs) const {
    matmul.members = {{slots_, {first, second}}};
    matmul.inputs = inputs, matmul.input_width = width_, matmul.input_tokens = nullptr;
    return matmul;
  }

  int slots_, width_;
  Trained a_, bs_[mma::kMostProjections];
};

}  // namespace moe::bench
