// Which tile a block computes next. Only the device knows the groups' sizes, so every block works
// that out for itself, and multiplies nothing for unused rows or empty groups.
#pragma once

#include <climits>

#include "base/threads.cuh"
#include "comm/atomics.cuh"
#include "mma/problem.h"

namespace moe::mma {

struct alignas(16) Tile {
  int group;
  int group_start;  // The group's rows.
  int group_end;
  int row;     // The corner, within the result or within the group's matrix of it.
  int column;  // In a tile of narrow rows, it is the complement of their column.
  int rows;    // 0 if there is no further tile.
  int chunks;  // Of columns.
  int steps;   // With none, the tile is filled with zeros.

  __device__ int row_chunks() const { return rows > kChunkLines ? 2 : 1; }
  __device__ bool is_narrowing() const { return column < 0; }
};

constexpr int kNoTile = INT_MAX;

// Hands out the numbers of tiles, in rising order. One thread of a block calls it.
class Tickets {
 public:
  __device__ int next(const Problem& problem) {
    if (!problem.tile_counter) return blockIdx.x + gridDim.x * taken_++;
    bool is_brief = blockIdx.x >= problem.first_brief_block && blockIdx.x < problem.end_brief_block;
    if (is_brief && watch_.elapsed_ns() > kBriefNs) return kNoTile;
    return atomicAdd(problem.tile_counter, 1);
  }

 private:
  int taken_ = 0;
  Stopwatch watch_;
};

// Numbers the tiles of all groups. A whole warp calls it, and looks at a group in each lane.
template <class Element, MatmulResult kResult>
class Schedule {
 public:
  __device__ explicit Schedule(const Problem& problem) : problem_(problem) {
    if constexpr (kGivesWeights) {
      int largest = 0;
      for (int group = problem.first_group + lane_id(); group < problem.end_group; group += 32)
        largest = max(largest, size_of(group));
      largest_zeros_ = __clz(__reduce_max_sync(kAllLanes, largest));
    }
    look_at_next_groups();
  }

  // `number` must not be lower than in the call before.
  __device__ Tile tile(int number) {
    if (number == kNoTile) return {};
    unsigned later;
    while (!(later = __ballot_sync(kAllLanes, number < tile_end_))) {
      if (next_group_ >= problem_.end_group + problem_.zeroes_unused_rows) {
        if (!kGivesWeights || ++size_class_ == kSizeClasses) return {};
        next_group_ = end_ = 0;
      }
      look_at_next_groups();
    }
    int lane = first_lane(later);
    Tile tile;
    tile.group = next_group_ - 32 + lane;
    tile.group_start = __shfl_sync(kAllLanes, start_, lane);
    tile.group_end = __shfl_sync(kAllLanes, end_, lane);
    int size = tile.group_end - tile.group_start, down = tiles_down(size),
        across = problem_.tiles_across;
    int place = number - (__shfl_sync(kAllLanes, tile_end_, lane) - down * across);

    // Tiles that run together form a band, and so share both operands in the L2 cache.
    int top = divided(place >> problem_.band_shift, across) << problem_.band_shift,
        height = min(1 << problem_.band_shift, down - top);
    place -= top * across;
    int column = divided(place, height);
    int row = (top + place - column * height) * tile_rows(),
        chunk = (column - (kGivesWeights ? 0 : problem_.narrowing_tiles)) * problem_.column_chunks;
    tile.row = kGivesWeights ? row : tile.group_start + row;
    tile.rows = min(tile_rows(), result_rows(size) - row);
    bool alternates = kResult != MatmulResult::kInputs && problem_.projections == 2;
    tile.column = (chunk >> alternates) * kChunkColumns;
    tile.chunks = min(problem_.column_chunks, problem_.result_chunks - chunk);
    if (!kGivesWeights && chunk < 0) {
      chunk = column * problem_.column_chunks;
      tile.column = ~(chunk * kChunkColumns);
      tile.chunks = min(problem_.column_chunks, problem_.adapter_steps - chunk);
    }
    tile.steps = tile.group < problem_.end_group ? steps(size) : 0;
    return tile;
  }

 private:
  static constexpr bool kGivesWeights = kResult == MatmulResult::kWeights;
  // A tile of weights takes as long as its group is large. So that the blocks finish together, the
  // groups are visited by falling powers of two of their size.
  static constexpr int kSizeClasses = 5;

  // The unused rows are one more group, after all others.
  __device__ int size_of(int group) const {
    if (group < problem_.end_group) return min(max(problem_.group_sizes[group], 0), problem_.rows);
    return group == problem_.end_group && problem_.zeroes_unused_rows ? problem_.rows : 0;
  }

  __device__ void look_at_next_groups() {
    int group = next_group_ + lane_id();
    next_group_ += 32;
    int first_row = __shfl_sync(kAllLanes, end_, 31);
    end_ = running_sum(first_row, size_of(group), problem_.rows);
    start_ = __shfl_up_sync(kAllLanes, end_, 1);
    if (lane_id() == 0) start_ = first_row;

    int size = end_ - start_;
    bool has_tiles = group >= problem_.first_group;
    if constexpr (kGivesWeights) {
      has_tiles &= group < (size > 0 ? problem_.end_group : problem_.first_spare_group) &&
                   min(max(__clz(size) - largest_zeros_, 0), kSizeClasses - 1) == size_class_;
    }
    int tiles = has_tiles ? tiles_down(size) * problem_.tiles_across : 0;
    tile_end_ = running_sum(__shfl_sync(kAllLanes, tile_end_, 31), tiles, INT_MAX);
  }

  // `first` plus the values of this lane and those before it. It stops at `most`, and so cannot
  // overflow.
  __device__ static int running_sum(unsigned first, unsigned value, unsigned most) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      unsigned before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_id() >= distance) value = min(value + before, most);
    }
    return min(first + value, most);
  }

  __device__ int tile_rows() const { return problem_.row_chunks * kChunkLines; }
  __device__ int result_rows(int size) const { return kGivesWeights ? problem_.input_width : size; }
  __device__ int tiles_down(int size) const {
    return (result_rows(size) + tile_rows() - 1u) / kChunkLines >> problem_.row_chunks - 1;
  }

  // A producer waits for this arithmetic, and an integer division takes a long chain of steps.
  // Unlike quotient() it calls no function, since ptxas would then wait after each wgmma.
  __device__ static int divided(unsigned dividend, unsigned divisor) {
    return dividend < 1 << 20 ? small_quotient(dividend, divisor) : dividend / divisor;
  }

  __device__ int steps(int size) const {
    int depth = kGivesWeights                       ? size
                : kResult == MatmulResult::kOutputs ? problem_.input_width
                                                    : problem_.output_width;
    int terms = kResult == MatmulResult::kInputs ? problem_.projections : 1;
    return terms * ((depth + kDepth<Element> - 1u) / kDepth<Element>);
  }

  const Problem& problem_;
  int next_group_ = 0;
  int size_class_ = 0;
  int largest_zeros_ = 0;
  // Of this lane's group: its rows, and the number after that of its last tile.
  int start_ = 0;
  int end_ = 0;
  int tile_end_ = 0;
};

}  // namespace moe::mma
