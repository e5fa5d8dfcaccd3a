// Where a step's chunks lie in global memory, and how threads copy them to shared memory.
#pragma once

#include "mma/schedule.cuh"

namespace moe::mma {

// Where a line's piece of 16 bytes lies in a chunk. It is the 128-byte swizzle of TMA and wgmma,
// which spreads a column over all banks.
MOE_INLINE int swizzled(int line, int piece) {
  return line * kSwizzleBytes + (piece ^ line & 7) * 16;
}

// The corner of a part of one of Problem::arrays.
struct Corner {
  int slot;
  int matrix;
  int row;
  int column;
  int end_row;  // Rows from this one on are not the tile's.
};

// The corner at (row, column) of the matrix of a group and a projection.
MOE_INLINE Corner in_weights(const Problem& problem, int group, int projection, int row,
                             int column) {
  bool is_second = group >= problem.second_member_group;
  return {kWeights + is_second * kMostProjections + projection,
          group - (is_second ? problem.second_member_group : problem.first_group), row, column,
          problem.arrays[kWeights].height};
}

// A chunk of a tile's columns.
struct ColumnChunk {
  int projection;
  int column;

  __device__ ColumnChunk(const Tile& tile, int chunk, int projections)
      : projection(chunk & projections - 1),
        column(tile.column + (chunk >> projections - 1) * kChunkColumns) {}
};

// Half of the columns of a tile in fp8.
struct Half {
  int projection;
  int column;

  __device__ Half(const Tile& tile, int half, int projections)
      : projection(half & projections - 1),
        column(tile.column + (half >> projections - 1) * kFp8Block) {}
};

// A chunk of the columns of a tile in fp8.
struct Fp8Chunk : Half {
  __device__ Fp8Chunk(const Tile& tile, int chunk, int projections)
      : Half(tile, chunk / kHalfChunks, projections) {
    column += chunk % kHalfChunks * kChunkColumns;
  }
};

template <class Element, MatmulResult kResult>
struct Step {
  const Problem& problem;
  const Tile& tile;
  int projection = 0;  // The inputs are a sum over the projections.
  int depth;

  __device__ Step(const Problem& problem, const Tile& tile, int step)
      : problem(problem), tile(tile), depth(step * kDepth<Element>) {
    if (kResult == MatmulResult::kInputs && depth >= problem.output_width) {
      projection = 1;
      depth -= tile.steps / 2 * kDepth<Element>;
    }
  }

  __device__ Corner left(int chunk) const {
    int across = tile.row + chunk * kChunkLines;
    if (kResult == MatmulResult::kWeights)
      return {kInputs, 0, tile.group_start + depth, across, tile.group_end};
    int slot = kResult == MatmulResult::kOutputs ? kInputs : kOutputs + projection;
    return {slot, 0, across, depth, tile.group_end};
  }

  __device__ Corner right(int chunk) const {
    if (kIsFp8<Element>) {
      Fp8Chunk own(tile, chunk, problem.projections);
      return in_weights(problem, tile.group, own.projection, own.column, depth);
    }
    if (kResult == MatmulResult::kInputs)
      return in_weights(problem, tile.group, projection, tile.column + chunk * kChunkColumns,
                        depth);
    ColumnChunk own(tile, chunk, problem.projections);
    if (kResult == MatmulResult::kOutputs)
      return in_weights(problem, tile.group, own.projection, depth, own.column);
    return {kOutputs + own.projection, 0, tile.group_start + depth, own.column, tile.group_end};
  }

  // It replaces right() in a tile of narrow rows.
  __device__ Corner narrowing(int chunk) const {
    int across = ~tile.column + chunk * kChunkColumns, height = problem.arrays[kNarrowing].height;
    return kResult == MatmulResult::kInputs ? Corner{kNarrowing, tile.group, across, depth, height}
                                            : Corner{kNarrowing, tile.group, depth, across, height};
  }

  // Where inputs are computed from fp8 weights, these two replace right(). A line of codes then
  // runs along the tile's columns, and `across` counts from the first of those.
  __device__ Corner codes(int across) const {
    return in_weights(problem, tile.group, projection, depth, tile.column + across);
  }

  __device__ float scale_of_codes(int across) const {
    int64_t blocks_down = ceil_div<unsigned>(problem.output_width, kFp8Block),
            blocks_across = ceil_div<unsigned>(problem.input_width, kFp8Block);
    return __ldg(problem.weight_scales[projection] +
                 (tile.group * blocks_down + unsigned(depth) / kFp8Block) * blocks_across +
                 unsigned(tile.column + across) / kFp8Block);
  }
};

// A further step of a tile of outputs or inputs, which adds its adapter's product.
template <class Element, MatmulResult kResult>
struct AdapterStep {
  // Beside codes, an adapter has 16-bit floats.
  static constexpr int kOwnDepth = kDepth<std::conditional_t<kIsFp8<Element>, __half, Element>>;

  const Problem& problem;
  const Tile& tile;
  int step;

  __device__ Corner left(int chunk) const {
    return {kNarrow, 0, tile.row + chunk * kChunkLines, step * kOwnDepth, tile.group_end};
  }

  __device__ Corner right(int chunk) const {
    int depth = step * kOwnDepth, height = problem.arrays[kAdapters].height;
    if (kResult == MatmulResult::kInputs)
      return {kAdapters, tile.group, tile.column + chunk * kChunkColumns, depth, height};
    std::conditional_t<kIsFp8<Element>, Fp8Chunk, ColumnChunk> own(tile, chunk,
                                                                   problem.projections);
    return {kAdapters + own.projection, tile.group, depth, own.column, height};
  }
};

template <MatmulResult kResult>
MOE_INLINE int adapter_steps(const Problem& problem, const Tile& tile) {
  bool has_any = kResult != MatmulResult::kWeights && tile.steps > 0 && !tile.is_narrowing();
  return has_any ? problem.adapter_steps : 0;
}

// Counts the warps that have stored narrow rows for a chunk of a tile's rows. Groups start at any
// row, so each has one counter more than its rows alone would give it.
MOE_INLINE int32_t& stored_narrow_rows(const Problem& problem, const Tile& tile, int row_chunk) {
  return problem.tile_counter[1 + tile.group + unsigned(tile.row) / kChunkLines + row_chunk];
}

// Has the compiler compute `value` here: neither again at each use, which would delay a warp that
// copies, nor once before a loop, which would take a register throughout.
MOE_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Copies chunks with cp.async, which unlike TMA can gather rows, and can stop at a group's end.
// Whatever lies outside the group or the array becomes zero. All of `kCopyThreads` threads call it,
// and eight neighbours copy a line.
template <class Element, MatmulResult kResult, int kCopyThreads>
class Copier {
 public:
  using OwnStep = Step<Element, kResult>;

  // `first_tokens` are from load_tokens().
  __device__ Copier(const Problem& problem, const Tile& tile, int first_tokens)
      : problem_(problem), tile_(tile), next_tokens_(first_tokens) {
    if constexpr (!kGivesWeights) {
      take_next_tokens();
#pragma unroll
      for (int chunk = 0; chunk < kMostRowChunks; ++chunk) {
        Corner corner = OwnStep(problem, tile, 0).left(chunk);
        left_rows_[chunk] = rows_of<true>(corner, problem.gathers_left, chunk);
        if constexpr (!kZeroesMissingRows) {
#pragma unroll
          for (int& row : left_rows_[chunk].of_pass) row = max(row, 0);
        }
      }
    }
  }

  // This lane's share of the tokens that are gathered from a step on.
  __device__ static int load_tokens(const Problem& problem, const Tile& tile, int first_step = 0) {
    if (!problem.row_tokens) return 0;
    constexpr int kHeight = kChunkRows<!kGivesWeights>;
    unsigned lane = lane_id(), part = first_step + lane / kLinesPerPart;
    unsigned line =
        threadIdx.x % kCopyThreads / 32 * 4 + lane % 4 + lane % kLinesPerPart / 4 * kLinesPerPass;
    unsigned row = (kGivesWeights ? tile.group_start : tile.row) + part * kHeight + line % kHeight;
    return row < unsigned(tile.group_end) ? problem.row_tokens[row] : -1;
  }

  // Comes before the copies of each step, in order.
  __device__ void begin(int step) {
    if (!kGivesWeights || (part_ = step % kParts) != 0) return;
    // Loads return in order, so this one must not queue behind the copies that precede its use.
    take_next_tokens();
    next_tokens_ = load_tokens(problem_, tile_, step + kParts);
  }

  __device__ void copy_left(const OwnStep& step, uint32_t to, bool gathers) const {
    if constexpr (kGivesWeights) {
      Corner corner = step.left(0);
      copy<false, kMostRowChunks>(to, kChunkBytes, tile_.row_chunks(), corner,
                                  rows_of<false>(corner, gathers, part_));
    } else {
      copy<true, 1, kZeroesMissingRows>(to, 0, 1, step.left(0), left_rows_[0]);
      if (tile_.row_chunks() > 1)
        copy<true, 1, kZeroesMissingRows>(to + kChunkBytes, 0, 1, step.left(1), left_rows_[1]);
    }
  }

  // It goes a chunk at a time, so that this rare step takes no registers from the others.
  __device__ void copy_adapter(const AdapterStep<Element, kResult>& step, uint32_t left,
                               uint32_t right) const {
#pragma unroll 1
    for (int chunk = 0; chunk < tile_.row_chunks(); ++chunk)
      copy_chunk<true>(left + chunk * kChunkBytes, step.left(chunk));
#pragma unroll 1
    for (int chunk = 0; chunk < tile_.chunks; ++chunk)
      copy_chunk<kIsRightKMajor<kResult>>(right + chunk * kChunkBytes, step.right(chunk));
  }

  __device__ void copy_right(const OwnStep& step, uint32_t to, bool gathers) const {
    if constexpr (kIsRightKMajor<kResult> || kIsFp8<Element>) {
#pragma unroll
      for (int chunk = 0; chunk < kMostColumnChunks; ++chunk) {
        if (chunk >= tile_.chunks) break;
        copy_chunk<true>(to + chunk * kChunkBytes, step.right(chunk));
      }
    } else {
      Rows rows = rows_of<false>(step.right(0), kGivesWeights && gathers, part_);
      if (gathers || problem_.projections == 1)
        return copy<false, kMostColumnChunks>(to, kChunkBytes, tile_.chunks, step.right(0), rows);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy<false, kMostColumnChunks / 2>(to + i * kChunkBytes, 2 * kChunkBytes, tile_.chunks / 2,
                                           step.right(i), rows);
      }
    }
  }

 private:
  static constexpr bool kGivesWeights = kResult == MatmulResult::kWeights;
  // In fp8 a step has no time for that test. A row that is missing there is past its group's end
  // and never stored, so the left operand reads the first row in its place.
  static constexpr bool kZeroesMissingRows = !kIsFp8<Element>;
  static constexpr int kLinesPerPass = kCopyThreads / 8;
  static constexpr int kPasses = kChunkLines / kLinesPerPass;
  // A warp copies four lines in a pass, so its lanes hold the tokens of several parts. Those are
  // the chunks of a tile's rows, or consecutive steps where the rows are contracted.
  static constexpr int kLinesPerPart = 4 * kPasses;
  static constexpr int kParts = 32 / kLinesPerPart;
  // A chunk of float32 that is not K-major has two halves of 32 lines, each 32 columns wide.
  template <bool kIsKMajor>
  static constexpr int kChunkRows = kIsKMajor ? kChunkLines : kDepth<Element>;

  // The row that this thread reads in each pass, or -1.
  struct Rows {
    int of_pass[kPasses];
  };

  __device__ void take_next_tokens() {
    tokens_ = next_tokens_ < problem_.tokens ? next_tokens_ : -1;
  }

  template <bool kIsKMajor>
  __device__ Rows rows_of(const Corner& corner, bool gathers, int part) const {
    Rows rows;
    if (gathers) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        rows.of_pass[pass] =
            __shfl_sync(kAllLanes, tokens_, part * kLinesPerPart + pass * 4 + thread_ / 8 % 4);
      return rows;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      unsigned row = thread_ / 8 + corner.row + pass * kLinesPerPass % kChunkRows<kIsKMajor>;
      rows.of_pass[pass] = row < unsigned(corner.end_row) ? int(row) : -1;
    }
    return rows;
  }

  template <bool kIsKMajor>
  __device__ void copy_chunk(uint32_t to, Corner corner) const {
    corner.row = opaque(corner.row);  // There are no registers to keep these addresses in.
    copy<kIsKMajor, 1>(to, 0, 1, corner, rows_of<kIsKMajor>(corner, false, 0));
  }

  // Copies `chunks` chunks of the same rows and consecutive columns, to places `stride` apart.
  template <bool kIsKMajor, int kMostChunks, bool kMayLackRows = true>
  __device__ void copy(uint32_t to, int stride, int chunks, const Corner& corner,
                       const Rows& rows) const {
    const Matrices& array = problem_.arrays[corner.slot];
    unsigned piece = thread_ % 8, row_bytes = array.width * sizeof(Element);
    int column = corner.column + piece * (16 / sizeof(Element)),
        columns_left = array.width - column;
    const char* first =
        array.data + uint64_t(corner.matrix) * array.height * row_bytes + column * sizeof(Element);
    to += swizzled(thread_ / 8, piece);
    const char* from[kPasses];
    int columns[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      asm("mad.wide.u32 %0, %1, %2, %3;"
          : "=l"(from[pass])
          : "r"(rows.of_pass[pass]), "r"(row_bytes), "l"(first));
      columns[pass] =
          kMayLackRows ? opaque(rows.of_pass[pass] < 0 ? 0 : columns_left) : columns_left;
    }
#pragma unroll
    for (int chunk = 0; chunk < kMostChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks) break;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        int line = pass * kLinesPerPass;
        int skipped = chunk * kChunkColumns + line - line % kChunkRows<kIsKMajor>;
        asm volatile(
            "{ .reg .pred is_zero; setp.ge.s32 is_zero, %2, %3;"
            "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, is_zero; }" ::"r"(
                to + chunk * stride + line * kSwizzleBytes),
            "l"(from[pass] + skipped * sizeof(Element)), "r"(skipped), "r"(columns[pass])
            : "memory");
      }
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  unsigned thread_ = opaque(threadIdx.x % kCopyThreads);
  int next_tokens_;
  int tokens_ = 0;
  int part_ = 0;
  Rows left_rows_[kMostRowChunks];  // Where the result is rows, all steps read the same.
};

}  // namespace moe::mma
