// The formats of float rows: in the user's arrays, and on the wire.
#pragma once

#include <cstdint>

#include "device/workspace.h"

namespace moe {

enum class FloatType : uint8_t { kBFloat16, kFloat16, kFloat32, kFloat64 };
enum class Wire : uint8_t { kPlain, kFp8, kNvfp4 };

// How sums reach a dtype that the kernels lack, and whose rows they get as float32.
struct Rounding {
  // A float format of under 16 bits. No epsilon means none.
  float epsilon;
  float smallest_normal;
  float largest;
  float overflow;
  bool verbatim;  // The rows are mere bits, and a token's one row comes back untouched.
};

// Rows are quantised in pieces of whole fp8 blocks, each of which can be restored by itself. A
// piece is a run of chunks, each with its scales and then its codes. For nvfp4, the row's scale is
// first.
constexpr int kChunkValues = 256;
constexpr int kFp8Block = 128;
constexpr int kFp8ScaleBytes = kChunkValues / kFp8Block * sizeof(float);
constexpr int kNvfp4Block = 16;
constexpr int kNvfp4ScaleBytes = kChunkValues / kNvfp4Block;

struct Codec {
  FloatType type;
  Wire wire;

  MOE_HOST_DEVICE bool quantises() const { return wire != Wire::kPlain; }

  template <class Int>
  MOE_HOST_DEVICE Int values_in(Int bytes) const {
    return bytes >> (type == FloatType::kFloat64 ? 3 : type == FloatType::kFloat32 ? 2 : 1);
  }

  MOE_HOST_DEVICE int chunk_offset(int chunk) const {
    return wire == Wire::kFp8 ? chunk * (kFp8ScaleBytes + kChunkValues)
                              : sizeof(float) + chunk * (kNvfp4ScaleBytes + kChunkValues / 2);
  }

  // What a piece of `bytes` takes on the wire: if it is quantised, a multiple of 16 bytes.
  MOE_HOST_DEVICE int packed_bytes(int bytes) const {
    if (!quantises()) return bytes;
    unsigned last = values_in(bytes) - 1, codes = last % kChunkValues + 1;
    unsigned tail =
        wire == Wire::kFp8 ? kFp8ScaleBytes + codes : kNvfp4ScaleBytes + (codes + 1) / 2;
    return (chunk_offset(last / kChunkValues) + tail + 15) / 16 * 16;
  }

  // In memory, the piece that starts at `offset` of a row is packed here, however rows are cut.
  // The gaps that this leaves are never read or written.
  MOE_HOST_DEVICE int64_t packed_offset(int64_t offset) const {
    return (values_in(uint64_t(offset)) + kFp8Block - 1) / kFp8Block * (kFp8Block + 16);
  }
};

}  // namespace moe
