// Loads of chunks and stores of strips by TMA, which never pass the end of a group or a matrix.
#pragma once

#include <cuda/ptx>

#include "base/driver.h"
#include "mma/strips.cuh"

namespace moe::mma {

// True in one lane of the warp, and always in the same. Unlike a test of the lane's number, it lets
// ptxas issue a TMA copy without a loop over the lanes.
MOE_INLINE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// TMA gives zeros for what a box has outside a tensor, and does not store there. To make that work
// at a group's end, which only the device knows, an array of rows is described as overlapping
// windows: window w is one box high, and ends before row w. A box that starts within the window
// which ends with the group then has the group's last rows, and nothing of the next. This has run
// only on Hopper.
inline CUtensorMap describe_to_tma(const Matrices& array, bool is_weights, uint32_t box_rows,
                                   uint32_t value_bytes) {
  uint64_t width = array.width, height = array.height, row_bytes = value_bytes * width;
  uint64_t shape[] = {width, is_weights ? height : box_rows, is_weights ? array.count : height + 1};
  uint64_t strides[] = {row_bytes, is_weights ? height * row_bytes : row_bytes};
  // The first windows start before the array, but no box does.
  uintptr_t start =
      reinterpret_cast<uintptr_t>(array.data) - (is_weights ? 0 : box_rows * row_bytes);
  uint32_t box[] = {kSwizzleBytes / value_bytes, box_rows, 1}, ones[] = {1, 1, 1};
  CUtensorMap map;
  check(MOE_DRIVER(cuTensorMapEncodeTiled)(
            &map, value_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
            3, reinterpret_cast<void*>(start), shape, strides, box, ones,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix to TMA");
  return map;
}

class TensorMaps {
 public:
  TensorMaps(const Problem& problem, MatmulResult result) {
    for (int slot = 0; slot < kSlots; ++slot) {
      bool is_result = is_stored(slot, result);
      bool are_codes = holds_weights(slot) ? slot < kAdapters && problem.weight_scales[0]
                                           : slot == kInputs && problem.input_scales;
      // Threads move float32 by themselves. An activation beside it is codes.
      bool is_float32 = problem.type == FloatType::kFloat32 && !are_codes && slot != kActivated;
      if (!problem.arrays[slot].data || is_float32) continue;
      maps_[slot] = describe_to_tma(problem.arrays[slot], holds_weights(slot),
                                    is_result ? kStripRows : kChunkLines,
                                    /*value_bytes=*/are_codes ? 1 : 2);
    }
  }

  // The whole warp calls these two. `kIsWeights` says what the corner's slot holds.
  template <bool kIsWeights>
  __device__ void load(char* chunk, const Corner& corner, uint64_t* barrier) const {
    Place place = locate<kIsWeights>(corner, kChunkLines);
    if (is_elected()) {
      cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, chunk,
                                      &maps_[corner.slot], place.coordinates, barrier);
    }
  }

  template <bool kIsWeights>
  __device__ void store(const Corner& corner, const char* strip) const {
    Place place = locate<kIsWeights>(corner, kStripRows);
    if (is_elected()) {
      cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared,
                                      &maps_[corner.slot], place.coordinates, strip);
    }
    cuda::ptx::cp_async_bulk_commit_group();
  }

 private:
  struct Place {
    int32_t coordinates[3];
  };

  template <bool kIsWeights>
  __device__ static Place locate(const Corner& corner, int box_rows) {
    if (kIsWeights) return {corner.column, corner.row, corner.matrix};
    int window = min(corner.row + box_rows, corner.end_row);
    return {corner.column, corner.row + box_rows - window, window};
  }

  static bool holds_weights(int slot) { return slot >= kWeights && slot < kNarrow; }

  static bool is_stored(int slot, MatmulResult result) {
    if (slot >= kAdapters) return slot == kActivated || slot >= kHiddenGradients;
    if (holds_weights(slot)) return result == MatmulResult::kWeights;
    return result == (slot == kInputs ? MatmulResult::kInputs : MatmulResult::kOutputs);
  }

  CUtensorMap maps_[kSlots] = {};
};

}  // namespace moe::mma
