// The arrays of rows that calls work on. On `direct`, peers read or write those marked "shared".
#pragma once

#include "route/placement.h"
#include "rows/formats.h"

namespace moe {

// Most calls have plain rows of a multiple of 16 bytes, and get kernels of their own, with
// `kFastPath` set. Leaving the other branches out makes small `stream` calls about a tenth faster.
inline bool suits_fast_path(int64_t row_bytes, Codec codec) {
  return row_bytes % 16 == 0 && !codec.quantises();
}

// One array of what a dispatch moves: `tokens` on the sender, and `rows` on the receiver.
struct Field {
  const char* tokens;
  char* rows;  // shared
  int64_t row_bytes;
  uint64_t poison;  // The eight bytes that a failed call fills the rows with, over and over.
  Codec codec;
  char* packed;  // shared scratch, if the codec quantises: packed_offset(row_bytes) per token
  // shared. If not null, the rows arrive as fp8 codes, a byte to a value, with their scales here.
  float* scales;
};

struct Payload {
  int count;
  Field fields[kMaxFields];

  const Field* begin() const { return fields; }
  const Field* end() const { return fields + count; }

  int64_t row_bytes() const {
    int64_t sum = 0;
    for (const Field& field : *this) sum += field.row_bytes;
    return sum;
  }

  bool suits_fast_path() const {
    return std::all_of(begin(), end(), [](const Field& field) {
      return moe::suits_fast_path(field.row_bytes, field.codec);
    });
  }
};

// For each choice: its row of `rows` is its weight times its token's row of `x`, and its entry
// of `dots` is the dot product of that row of `x` with its row of `y`. Either may be left out.
struct WeightedRedispatch {
  Placement placement;
  Codec codec;  // For `x`.
  int64_t row_bytes;
  bool gives_rows;
  bool gives_dots;
  const char* x;        // shared
  const void* weights;  // shared
  char* packed;         // shared scratch, like a Field's
  const char* y;
  char* rows;
  void* dots;  // shared

  MOE_HOST_DEVICE Field x_field() const {
    return {x, nullptr, row_bytes, 0, codec, packed, nullptr};
  }
};

// Each token's row of `out` is the sum of its rows of `y`, weighted unless `weights` is null.
struct Combine {
  Placement placement;
  Codec codec;  // For each rank's sum.
  Rounding rounding;
  int64_t row_bytes;
  const char* y;        // shared
  const void* weights;  // shared
  char* staging;        // shared scratch that peers write: staging_bytes()
  char* out;
  uint64_t poison;

  // `direct` stages the sums of duplicates, or all sums if they are to be quantised.
  bool stages() const { return stages_sums(placement.expects_duplicates, codec.wire); }
  int tokens_at_a_time(int ranks) const {
    return staged_tokens(placement.tokens, token_bytes(ranks));
  }
  int64_t staging_bytes(int ranks) const { return tokens_at_a_time(ranks) * token_bytes(ranks); }

 private:
  int64_t token_bytes(int ranks) const {
    int rows = stages() * staging_rows(placement.top_k, ranks);
    return staged_token_bytes(row_bytes, codec.values_in(row_bytes), codec.wire, rows);
  }
};

}  // namespace moe
