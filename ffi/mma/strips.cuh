// A strip is 16 rows of a chunk of the result, as a warp holds them after mma.sync or wgmma. Each
// lane has 16 pairs of neighbouring columns.
#pragma once

#include "mma/operands.cuh"

namespace moe::mma {

constexpr int kStripRows = 16;
constexpr int kStripPairs = 16;
constexpr int kStripSums = 2 * kStripPairs;
constexpr int kStagingBytes = kStripRows * kSwizzleBytes;  // A strip of 16-bit floats.

MOE_INLINE int row_of_pair(int pair, unsigned lane = lane_id()) { return pair % 2 * 8 + lane / 4; }
MOE_INLINE int column_of_pair(int pair, unsigned lane = lane_id()) {
  return pair / 2 * 8 + lane % 4 * 2;
}

// Loads four matrices of 8 x 8 16-bit values from shared memory. Each lane names one line.
template <bool kTransposes>
MOE_INLINE void load_matrices(uint32_t* to, uint32_t line_address) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(line_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(line_address)
                 : "memory");
  }
}

template <class Element>
struct Strip {
  static constexpr bool kIsFloat32 = std::is_same_v<Element, float>;
  using Pair = std::conditional_t<kIsFloat32, float2, uint32_t>;

  Pair pairs[kStripPairs];

  __device__ float2 get(int pair) const { return widen(pairs[pair]); }

  __device__ void set(int pair, float first, float second) { pairs[pair] = narrow(first, second); }

  __device__ static Pair narrow(float first, float second) {
    Pair pair;
    if constexpr (kIsFloat32) {
      pair = {first, second};
    } else if constexpr (std::is_same_v<Element, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
  }

  __device__ static float2 widen(Pair pair) {
    if constexpr (kIsFloat32) {
      return pair;
    } else if constexpr (std::is_same_v<Element, __half>) {
      return __half22float2(reinterpret_cast<const __half2&>(pair));
    } else {
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    }
  }
};

// A strip's place in global memory.
template <class Element>
class StripInMemory {
 public:
  __device__ StripInMemory(const Problem& problem, const Corner& corner)
      : rows_(corner.end_row - corner.row), width_(problem.arrays[corner.slot].width) {
    const Matrices& array = problem.arrays[corner.slot];
    columns_ = width_ - corner.column;
    first_ = reinterpret_cast<Element*>(array.data) + corner.column +
             (int64_t(corner.matrix) * array.height + corner.row) * width_;
  }

  // Calls `use(pair, its address)` for this lane's pairs that are within the group and the array.
  template <class Use>
  __device__ void for_each_pair(Use use) const {
    using Pair = typename Strip<Element>::Pair;
    int row = row_of_pair(0, lane_), column = column_of_pair(0, lane_);
    Element* halves[] = {at<Element>(row, column), at<Element>(row + 8, column)};
#pragma unroll
    for (int pair = 0; pair < kStripPairs; ++pair) {
      // Widths are multiples of 8, so a run of 8 columns is all there or not at all.
      if (has(row + pair % 2 * 8, pair / 2 * 8))
        use(pair, reinterpret_cast<Pair*>(halves[pair % 2] + pair / 2 * 8));
    }
  }

  // It leaves the other pairs as they are.
  __device__ void load(Strip<Element>& strip) const {
    for_each_pair([&](int pair, auto* from) { strip.pairs[pair] = __ldg(from); });
  }

  // A strip that lies in shared memory can be stored in whole lines, 16 bytes from each lane.
  __device__ void store_from(const char* staging) const {
    int piece = lane_ % 8;
    Element* to = at<Element>(lane_ / 8, piece * 8);
#pragma unroll
    for (int pass = 0; pass < kStripRows / 4; ++pass, to += 4ll * width_) {
      int row = pass * 4 + lane_ / 8;
      uint4 word = *reinterpret_cast<const uint4*>(staging + swizzled(row, piece));
      if (has(row, piece * 8)) store_global(reinterpret_cast<uint4*>(to), word);
    }
  }

 private:
  __device__ bool has(int row, int column) const { return row < rows_ && column < columns_; }

  template <class Word>
  __device__ Word* at(int row, int column) const {
    return reinterpret_cast<Word*>(first_ + int64_t(row) * width_ + column);
  }

  unsigned lane_ = opaque(threadIdx.x) % 32u;
  Element* first_;
  int rows_;
  int columns_;
  int width_;
};

// Moves strips with plain loads and stores. `staging` is the warp's kStagingBytes of shared memory.
template <class Element>
struct StripMemory {
  const Problem& problem;
  char* staging;

  __device__ void store(const Corner& corner, const Strip<Element>& strip) const {
    StripInMemory<Element> place(problem, corner);
    if constexpr (Strip<Element>::kIsFloat32) {  // Four lanes' pairs fill a sector as they are.
      place.for_each_pair([&](int pair, auto* to) { store_global(to, strip.pairs[pair]); });
    } else {
      unsigned lane = opaque(threadIdx.x) % 32u;
#pragma unroll
      for (int pair = 0; pair < kStripPairs; ++pair) {
        char* piece = staging + swizzled(row_of_pair(pair, lane), pair / 2);
        reinterpret_cast<uint32_t*>(piece)[lane % 4] = strip.pairs[pair];
      }
      __syncwarp();
      place.store_from(staging);
      __syncwarp();
    }
  }

  __device__ void load_hidden(Corner corner, int projections, Strip<Element> (&strips)[2]) const {
#pragma unroll
    for (int i = 0; i < projections; ++i, ++corner.slot)
      StripInMemory<Element>(problem, corner).load(strips[i]);
  }
};

}  // namespace moe::mma
