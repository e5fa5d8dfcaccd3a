// The arithmetic of combine. Every algorithm uses it, so their sums have the same bits.
#pragma once

#include "route/choices.cuh"
#include "rows/packing.cuh"

namespace moe {

// A running sum of chunks of rows.
template <class F>
class Total {
 public:
  using RowChunk = typename F::RowChunk;

  // A rank's sum crosses the link rounded. With `kOnePerRank` each term stands for such a sum, so a
  // lone row that is weighted only here is rounded too.
  template <bool kOnePerRank>
  MOE_INLINE void add(const RowChunk& chunk, typename F::Sum weight, const Rounding& format) {
    if constexpr (F::kIsFloat32) {
      if (format.verbatim) {
#pragma unroll
        for (int i = 0; i < F::kWords; ++i) sums_[i] = F::widen(chunk.words[i]);
        return;
      }
    }
    if (weight == 1) {
      add_each(chunk, [&](auto word) { return F::widen(word); });
    } else {
      add_each(chunk, [&](auto word) {
        return kOnePerRank ? F::widen(F::rounded(F::scaled(word, weight), format))
                           : F::scaled(word, weight);
      });
    }
  }

  MOE_INLINE RowChunk rounded(const Rounding& format) const {
    RowChunk result;
#pragma unroll
    for (int i = 0; i < F::kWords; ++i) result.words[i] = F::rounded(sums_[i], format);
    return result;
  }

 private:
  template <class Evaluate>
  MOE_INLINE void add_each(const RowChunk& chunk, Evaluate evaluate) {
#pragma unroll
    for (int i = 0; i < F::kWords; ++i) {
      typename F::Values term = evaluate(chunk.words[i]);
#pragma unroll
      for (int j = 0; j < F::kCount; ++j) sums_[i][j] = moe::add(sums_[i][j], term[j]);
    }
  }

  typename F::Values sums_[F::kWords] = {};
};

template <class Weight>
struct Term {
  const char* row;
  Weight weight;
};

// This is outside Terms so that a kernel with several kinds of those has the memory only once.
template <class Weight>
MOE_INLINE Term<Weight>* list_of_warp() {
  __shared__ Term<Weight> lists[kWarps][kMaxTopK];
  return lists[warp_id()];
}

// A warp's list of the rows that it adds up next, in the order in which they are added.
template <class F, int kRowsInFlight = 3, Caching kCaching = Caching::kReadOnce>
class Terms {
 public:
  using Sum = typename F::Sum;
  using RowChunk = typename F::RowChunk;

  // Each of `lanes` enters its row at `position`.
  __device__ Terms(unsigned lanes, int position, const char* row, Sum weight) {
    count_ = __popc(lanes);
    __syncwarp();
    if (among(lanes)) list()[position] = {row, weight};
    __syncwarp();
  }

  // A token's rows of `y` on this rank.
  __device__ Terms(const Combine& combine, const Arrival<Sum>& arrival)
      : Terms(arrival.duplicates, lanes_before(arrival.duplicates),
              combine.y + arrival.row * combine.row_bytes, arrival.weight) {}

  __device__ int count() const { return count_; }
  __device__ const char* row(int index) const { return list()[index].row; }

  template <bool kOnePerRank>
  MOE_INLINE RowChunk sum(int64_t offset, int64_t bytes_left, const Rounding& format,
                          Caching caching = kCaching) const {
    Total<F> total;
#pragma unroll 1
    for (int first = 0; first < count_; first += kRowsInFlight) {
      RowChunk chunks[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (first + i < count_) chunks[i].load(row(first + i) + offset, bytes_left, caching);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (first + i >= count_) break;
        total.template add<kOnePerRank>(chunks[i], list()[first + i].weight, format);
      }
    }
    return total.rounded(format);
  }

  // The largest finite magnitude in the whole row of a rank's sum.
  MOE_INLINE float row_max(const Combine& combine) const {
    float largest = 0;
#pragma unroll 1
    for (int64_t offset = 0; offset < combine.row_bytes; offset += RowChunk::kBytes) {
      RowChunk chunk =
          sum<false>(offset, combine.row_bytes - offset, combine.rounding, Caching::kL2Only);
      largest = fmaxf(largest, lane_max<F>(chunk));
    }
    return codec::warp_max(largest);
  }

 private:
  __device__ static Term<Sum>* list() { return list_of_warp<Sum>(); }

  int count_;
};

}  // namespace moe
