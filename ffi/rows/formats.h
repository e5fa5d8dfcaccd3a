// The formats of float rows: in the user's arrays, and on the wire.
#pragma once

#include "base/constants.h"

namespace moe {

// Rows of a float dtype of under 16 bits come to the kernels as float32. This describes that dtype,
// so that sums can be rounded to it. An epsilon of zero means that there is no such rounding.
struct Rounding {
  float epsilon;
  float smallest_normal;
  float largest;
  float overflow;
  bool verbatim;  // The rows are mere bits, and a token's one row comes back untouched.
};

// Rows are quantised in chunks of whole fp8 blocks, each of which can be dequantised by itself. A
// packed chunk is a run of segments, each with its scales and then its codes. For nvfp4, the row's
// scale comes first. A segment has eight values for each lane of a warp.
constexpr int kSegmentValues = 256;
constexpr int kFp8ScaleBytes = kSegmentValues / kFp8Block * sizeof(float);
constexpr int kNvfp4ScaleBytes = kSegmentValues / kNvfp4Block;
constexpr int kCodecBufferBytes = 2048;  // The longest chunk that is quantised at once.

struct Codec {
  FloatType type;
  Wire wire;

  MOE_HOST_DEVICE bool quantises() const { return wire != Wire::kPlain; }
  // Weights and dot products are float64 for float64 rows, and float32 otherwise.
  MOE_HOST_DEVICE int64_t weight_bytes() const { return type == FloatType::kFloat64 ? 8 : 4; }

  template <class Int>
  MOE_HOST_DEVICE Int values_in(Int bytes) const {
    return bytes >> (type == FloatType::kFloat64 ? 3 : type == FloatType::kFloat32 ? 2 : 1);
  }

  MOE_HOST_DEVICE int segment_offset(int segment) const {
    return wire == Wire::kFp8 ? segment * (kFp8ScaleBytes + kSegmentValues)
                              : sizeof(float) + segment * (kNvfp4ScaleBytes + kSegmentValues / 2);
  }

  // What a chunk of `bytes` takes on the wire: if it is quantised, a multiple of 16 bytes.
  MOE_HOST_DEVICE int packed_bytes(int bytes) const {
    if (!quantises()) return bytes;
    unsigned last = values_in(bytes) - 1, codes = last % kSegmentValues + 1;
    unsigned tail =
        wire == Wire::kFp8 ? kFp8ScaleBytes + codes : kNvfp4ScaleBytes + (codes + 1) / 2;
    unsigned size = segment_offset(last / kSegmentValues) + tail;
    // In rows/packed_chunk.cuh, even a short nvfp4 chunk has the scales of four segments.
    if (wire == Wire::kNvfp4 && values_in(bytes) * 2 == bytes)
      size = sizeof(float) + 4 * kNvfp4ScaleBytes + (last + 2) / 2;
    return (size + 15) / 16 * 16;
  }

  // The same for a run of whole chunks, of which only the last may be short.
  MOE_HOST_DEVICE int wire_bytes(int bytes) const {
    int rest = bytes % kCodecBufferBytes;
    return bytes / kCodecBufferBytes * packed_bytes(kCodecBufferBytes) +
           (rest ? packed_bytes(rest) : 0);
  }

  // In scratch memory, the chunk that starts at `offset` of a row is packed at this offset.
  MOE_HOST_DEVICE int64_t packed_offset(int64_t offset) const {
    return packed_room(values_in(uint64_t(offset)));
  }
};

}  // namespace moe
