// Takes the gradient of fp8 experts on through their activation, whose values are quantised. It
// finds the matmul's product in `inputs`. mma/calls.h says what is computed from that.
#include "mma/activations.cuh"
#include "mma/launch.cuh"
#include "mma/problem.h"
#include "mma/used_rows.cuh"
#include "rows/codec.cuh"

namespace moe::mma {
namespace {

// Its members are those of GroupedMatmul.
struct Gradient {
  int rows;
  int input_width;
  int groups;
  const int32_t* group_sizes;
  KernelActivation activation;
  char* inputs;
  const char* hidden[kMostProjections];
  const float* row_weights;
  char* hidden_gradients[kMostProjections];
  float* dots;
};

// Each lane has eight columns of the segment.
template <class Element, class Function>
MOE_INLINE void differentiate(const Gradient& gradient, Function function, int64_t row,
                              int segment) {
  int column = segment * kSegmentValues + lane_id() * 8;
  bool is_within = column < gradient.input_width;
  int64_t start = row * gradient.input_width * sizeof(Element);
  auto store = [&](char* array, const codec::Values& values) {
    if (is_within) codec::store<Element>(array + start, segment, values);
  };
  codec::Values product{}, hidden[kMostProjections] = {}, activated;
  if (is_within) {
    product = codec::load<Element>(gradient.inputs + start, segment);
#pragma unroll
    for (int p = 0; p < Function::kProjections; ++p)
      hidden[p] = codec::load<Element>(gradient.hidden[p] + start, segment);
  }
  float weight = gradient.row_weights[row], dot = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Activated own = function(hidden[0].at[i], hidden[1].at[i]);
    activated.at[i] = own.value;
#pragma unroll
    for (int p = 0; p < Function::kProjections; ++p)
      hidden[p].at[i] = weight * product.at[i] * own.slopes[p];
  }
#pragma unroll
  for (int p = 0; p < Function::kProjections; ++p) store(gradient.hidden_gradients[p], hidden[p]);

  activated = codec::from_fp8(codec::to_fp8(activated));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    dot = fmaf(product.at[i], activated.at[i], dot);
    activated.at[i] *= weight;
  }
  store(gradient.inputs, activated);
#pragma unroll
  for (int distance = 1; distance < kChunkColumns / 8; distance *= 2)
    dot += __shfl_xor_sync(kAllLanes, dot, distance);
  if (is_within && column % kChunkColumns == 0)
    gradient.dots[int64_t{column / kChunkColumns} * gradient.rows + row] = dot;
}

// With a dtype that is known only at run time, each load would wait for the one before it.
template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    quantised_gradient(const __grid_constant__ Gradient gradient) {
  int used = used_rows(gradient.group_sizes, gradient.groups, gradient.rows);
  with_activation(gradient.activation, [&](auto function) {
    for (int64_t row = blockIdx.x * kWarps + warp_id(); row < used; row += gridDim.x * kWarps) {
#pragma unroll 1
      for (int segment = 0; segment * kSegmentValues < gradient.input_width; ++segment)
        differentiate<Element>(gradient, function, row, segment);
    }
  });
}

}  // namespace

void launch_quantised_gradient(const GroupedMatmul& matmul, cudaStream_t stream) {
  Gradient gradient{matmul.rows,
                    matmul.input_width,
                    matmul.groups(),
                    matmul.group_sizes,
                    matmul.activation,
                    matmul.inputs,
                    {matmul.hidden[0], matmul.hidden[1]},
                    matmul.row_weights,
                    {matmul.hidden_gradients[0], matmul.hidden_gradients[1]},
                    matmul.dots};
  int blocks = std::min(ceil_div(matmul.rows, kWarps), 4 * prepare_current_device().sms);
  with_element(matmul.type, [&](auto element) {
    launch_kernel(preloaded<quantised_gradient<decltype(element)>, KernelKind::kLocal>, blocks,
                  kThreads, 0, stream, /*starts_early=*/false, gradient);
  });
}

}  // namespace moe::mma
