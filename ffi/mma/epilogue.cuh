// What becomes of a tile's sums, in every kernel. mma/calls.h says what is computed.
#pragma once

#include "mma/activations.cuh"
#include "mma/strips.cuh"

namespace moe::mma {

template <MatmulResult kResult>
MOE_INLINE bool reads_hidden(const Problem& problem) {
  return kResult == MatmulResult::kInputs && problem.activation.kind != ActivationKind::kNone;
}

// The weights of the two rows that this lane has of a strip.
struct RowWeights {
  float of_half[2];

  __device__ RowWeights(const Problem& problem, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      of_half[half] =
          __ldg(problem.row_weights + min(first_row + row_of_pair(half), problem.rows - 1));
  }

  template <int kSums>
  __device__ void multiply(float (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= of_half[i / 2 % 2];
  }
};

// For the sums of one strip.
template <class Element>
MOE_INLINE void add_bias(const Problem& problem, int group, int projection, int first_column,
                         float* sums) {
  using OwnStrip = Strip<Element>;
  auto* biases = reinterpret_cast<const Element*>(problem.biases[projection]) +
                 int64_t(group) * problem.output_width;
#pragma unroll
  for (int pair = 0; pair < kStripPairs; pair += 2) {
    int column = min(first_column + column_of_pair(pair), problem.output_width - 2);
    float2 bias =
        OwnStrip::widen(__ldg(reinterpret_cast<const typename OwnStrip::Pair*>(biases + column)));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[2 * pair + i] += i % 2 ? bias.y : bias.x;
  }
}

// For a warp's 16 rows of `kChunks` consecutive chunks of a tile. Once it has taken their sums, it
// has some pieces of work left, which a kernel may do beside the next tile's steps.
//
// The kernel's `Memory` moves the strips, with these two methods:
//
//     store(const Corner&, const Strip&)
//     load_hidden(const Corner& of the first projection, int projections, Strip (&)[2])
template <class Element, MatmulResult kResult, int kChunks, class Memory>
class Epilogue {
 public:
  using Sums = float[kChunks * kStripSums];

  __device__ Epilogue(const Problem& problem, Memory& memory)
      : problem_(problem), memory_(memory) {}

  // No piece may be left. `first_row` counts within the tile, and `first_chunk` is even.
  __device__ void take(Sums& sums, const Tile& tile, int first_row, int first_chunk) {
    tile_ = tile;
    tile_.row += first_row;
    chunk_ = first_chunk;
    tile_.chunks = min(tile.chunks, first_chunk + kChunks);
    if (reads_hidden<kResult>(problem_)) {
      with_activation(problem_.activation, [&](auto function) { differentiate(function, sums); });
#pragma unroll
      for (OwnStrip& strip : rounded_) strip = {};  // This frees their registers until here.
      return;
    }
    if (kResult == MatmulResult::kOutputs && problem_.row_weights)
      RowWeights(problem_, tile_.row).multiply(sums);
    if (kResult == MatmulResult::kOutputs && problem_.biases[0] && tile.steps > 0) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        ColumnChunk own = column_chunk(i);
        add_bias<Element>(problem_, tile_.group, own.projection, own.column, sums + i * kStripSums);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunks * kStripPairs; ++i)
      rounded_[i / kStripPairs].set(i % kStripPairs, sums[2 * i], sums[2 * i + 1]);
  }

  __device__ bool has_pieces() const { return chunk_ < tile_.chunks; }

  // What it has last taken: its rows, of which there may be none, and its end in chunks.
  __device__ Range rows() const {
    return {tile_.row, min(tile_.row + kStripRows, tile_.group_end)};
  }
  __device__ int end_chunk() const { return tile_.chunks; }

  // A piece stores one strip. Those of two chunks come first, and then their activations.
  __device__ void do_piece() {
    bool activates =
        kResult == MatmulResult::kOutputs && problem_.activation.kind != ActivationKind::kNone;
    if (piece_ < 2) {
      ColumnChunk chunk = column_chunk(piece_);
      Corner corner =
          kResult == MatmulResult::kWeights
              ? in_weights(problem_, tile_.group, chunk.projection, tile_.row, chunk.column)
              : in_rows(kResult == MatmulResult::kInputs ? kInputs : kOutputs + chunk.projection,
                        chunk.column);
      if (chunk_ + piece_ < tile_.chunks && (!activates || problem_.arrays[kOutputs].data)) {
        if (piece_ == 0) {
          memory_.store(corner, rounded_[0]);
        } else {
          memory_.store(corner, rounded_[1]);
        }
      }
    } else if (kResult == MatmulResult::kOutputs && chunk_ + piece_ - 2 < tile_.chunks) {
      with_activation(problem_.activation, [&](auto function) { activate(function); });
      memory_.store(in_rows(kActivated, column_chunk(piece_ - 2).column), rounded_[0]);
      rounded_[0] = rounded_[1];
    }
    if (++piece_ < (activates ? 5 - problem_.projections : 2)) return;
    // Registers cannot be indexed, so the next two chunks move to the front.
    piece_ = 0;
    chunk_ += 2;
#pragma unroll
    for (int i = 2; i < kChunks; ++i) rounded_[i - 2] = rounded_[i];
  }

  __device__ void do_all_pieces() {
#pragma unroll 1
    while (has_pieces()) do_piece();
  }

 private:
  using OwnStrip = Strip<Element>;

  __device__ Corner in_rows(int slot, int column) const {
    return {slot, 0, tile_.row, column, tile_.group_end};
  }

  __device__ ColumnChunk column_chunk(int index) const {
    return {tile_, chunk_ + index, kResult == MatmulResult::kInputs ? 1 : problem_.projections};
  }

  // It takes the rounded projections, which are all that the backward pass has.
  template <class Function>
  __device__ void activate(Function function) {
#pragma unroll
    for (int pair = 0; pair < kStripPairs; ++pair) {
      float2 first = rounded_[0].get(pair), second = rounded_[1].get(pair);
      rounded_[0].set(pair, function(first.x, second.x).value, function(first.y, second.y).value);
    }
  }

  template <class Function>
  __device__ void differentiate(Function function, Sums& sums) {
    RowWeights row_weights(problem_, tile_.row);
    // Unrolled, this loop would wait for the instruction cache. So each chunk's sums move to the
    // front.
#pragma unroll 1
    for (; has_pieces(); ++chunk_) {
      int column = opaque(column_chunk(0).column);
      OwnStrip hidden[2] = {}, weighted;
      memory_.load_hidden(in_rows(kHidden, column), Function::kProjections, hidden);
      float dots[2] = {};
#pragma unroll
      for (int pair = 0; pair < kStripPairs; ++pair) {
        float2 first = hidden[0].get(pair), second = hidden[1].get(pair);
        Activated x = function(first.x, second.x), y = function(first.y, second.y);
        float weight = row_weights.of_half[pair % 2], g_x = sums[2 * pair],
              g_y = sums[2 * pair + 1];
        dots[pair % 2] = fmaf(g_y, y.value, fmaf(g_x, x.value, dots[pair % 2]));
        weighted.set(pair, weight * x.value, weight * y.value);
#pragma unroll
        for (int i = 0; i < Function::kProjections; ++i)
          hidden[i].set(pair, weight * g_x * x.slopes[i], weight * g_y * y.slopes[i]);
      }
      memory_.store(in_rows(kInputs, column), weighted);
#pragma unroll
      for (int i = 0; i < Function::kProjections; ++i)
        memory_.store(in_rows(kHiddenGradients + i, column), hidden[i]);
      store_dots(dots, column);
#pragma unroll
      for (int i = kStripSums; i < kChunks * kStripSums; ++i) sums[i - kStripSums] = sums[i];
    }
  }

  __device__ void store_dots(const float (&dots)[2], int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dot = dots[half] + __shfl_xor_sync(kAllLanes, dots[half], 1);
      dot += __shfl_xor_sync(kAllLanes, dot, 2);
      int row = tile_.row + row_of_pair(half);
      if (lane_id() % 4 == 0 && row < tile_.group_end)
        problem_.dots[int64_t(column / kChunkColumns) * problem_.rows + row] = dot;
    }
  }

  const Problem& problem_;
  Memory& memory_;
  Tile tile_{};  // From the warp's first row, and up to its last chunk.
  int chunk_ = 0;
  int piece_ = 0;
  OwnStrip rounded_[kChunks] = {};
};

}  // namespace moe::mma
