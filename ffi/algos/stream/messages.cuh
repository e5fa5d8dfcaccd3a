// A token's fields as FIFO messages. The plain fields are laid one after another, each from a
// multiple of 16 bytes, and cut into chunks. Each quantised field follows with chunks of its own.
#pragma once

#include "algos/stream/pipeline.cuh"
#include "rows/codec.cuh"

namespace moe::stream {

static_assert(kCodecBufferBytes == kMaxMessageBytes, "messages are quantised where they lie");

struct MessageShape {
  int64_t plain_bytes;
  int chunk_bytes;  // A power of two.
  int chunks;
  // With one plain, aligned array, a rank reads its own tokens there instead of sending them.
  bool is_one_array;

  static MessageShape of(const Payload& payload, int chunk_bytes) {
    MessageShape shape{0, chunk_bytes, 0, false};
    for (const Field& field : payload) {
      if (field.codec.quantises()) {
        shape.chunks += ceil_div<int64_t>(field.row_bytes, chunk_bytes);
      } else {
        shape.plain_bytes += round_up(field.row_bytes, 16);
      }
    }
    shape.chunks += ceil_div<int64_t>(shape.plain_bytes, chunk_bytes);
    shape.is_one_array = payload.count == 1 && shape.plain_bytes == payload.fields[0].row_bytes;
    return shape;
  }
};

// `kFastPath` promises that Payload::suits_fast_path().
template <bool kFastPath>
class Messages {
 public:
  __device__ Messages(const Payload& payload, const MessageShape& shape)
      : payload_(payload), shape_(shape) {}

  // Sends a chunk of one of this rank's tokens to all of its ranks.
  template <class Extra>
  MOE_INLINE void send(Pipeline<Extra>& pipeline, const Step& step) {
    Channel& channel = pipeline.channel;
    unsigned peers =
        pipeline.destinations(step.lanes) & ~(shape_.is_one_array ? channel.self() : 0);
    if (peers == 0) return;
    int buffer_id = channel.take_buffers(1);
    char* message = channel.buffer(buffer_id);
    Extent extent = find(step.chunk);
    const Field* quantised = extent.field;
    if (quantised && quantised->codec.wire == Wire::kNvfp4 &&
        (step.starts_span || extent.offset == 0)) {
      const char* row = quantised->tokens + step.token * quantised->row_bytes;
      row_max_ = row_max(quantised->codec, row, quantised->row_bytes, message);
      BulkCopier::fence_shared();
    }
    for_each_part(extent, [&](const Field& field, int64_t offset, int position, int bytes) {
      const char* from = field.tokens + step.token * field.row_bytes + offset;
      if (kFastPath || field.row_bytes % 16 == 0) {
        channel.copier().load(1, message + position, from, bytes);
      } else {
        copy_to_each(from, message + position, 1, bytes, field.row_bytes);
      }
    });
    channel.copier().wait_for_loads();
    if (quantised) quantise(quantised->codec, message, extent.bytes, row_max_);
    channel.send(peers, buffer_id, /*each=*/false, extent.message_bytes(), step.number);
  }

  // Calls `use(group, buffer_id)` with the chunks from groups of sources, dequantised, in the
  // buffers.
  template <class Extra, class Use>
  MOE_INLINE void receive(Pipeline<Extra>& pipeline, const Step& step, Use use) const {
    Channel& channel = pipeline.channel;
    Extent extent = find(step.chunk);
    const Field& first = payload_.fields[0];
    const char* own =
        shape_.is_one_array ? first.tokens + step.token * first.row_bytes + extent.offset : nullptr;
    auto unpack_and_use = [&](unsigned group, int buffer_id) {
      if (extent.field) {
        for (int i = 0; i < __popc(group); ++i)
          dequantise(extent.field->codec, channel.buffer(buffer_id + i), extent.bytes);
        BulkCopier::fence_shared();
      }
      use(group, buffer_id);
    };
    channel.receive_groups(pipeline.sources(step.lanes), own, extent.message_bytes(), step.number,
                           unpack_and_use);
  }

  // Receives a chunk from each source, and stores it in all of the token's rows.
  template <class Extra>
  MOE_INLINE void deliver(Pipeline<Extra>& pipeline, const Step& step) const {
    Extent extent = find(step.chunk);
    receive(pipeline, step, [&](unsigned group, int buffer_id) {
      const char* own_chunk = pipeline.channel.buffer(buffer_id + lanes_before(group));
      for_each_part(extent, [&](const Field& field, int64_t offset, int position, int bytes) {
        unsigned duplicates = among(group) ? pipeline.arriving(step.lanes) : 0;
#pragma unroll 1
        for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, duplicates)) != 0;
             duplicates &= duplicates - 1) {
          int row = duplicates != 0 ? pipeline.rows(lane_id())[first_lane(duplicates)] : 0;
          char* to = field.rows + row * field.row_bytes + offset;
          if (kFastPath || field.row_bytes % 16 == 0) {
            BulkCopier::store(lanes, to, own_chunk + position, bytes);
          } else {
            for_each_lane(lanes, [&](int lane) {
              copy_to_each(shuffle_pointer(own_chunk, lane) + position, to, 1u << lane, bytes,
                           field.row_bytes);
            });
          }
        }
      });
    });
  }

 private:
  // A stretch of a quantised field, or of all the plain ones if `field` is null.
  struct Extent {
    const Field* field;
    int64_t offset;
    int bytes;

    __device__ int message_bytes() const {
      return field ? field->codec.packed_bytes(bytes) : bytes;
    }
  };

  MOE_INLINE Extent find(int chunk) const {
    const Field* field = nullptr;
    int64_t offset = int64_t{chunk} * shape_.chunk_bytes, length = shape_.plain_bytes;
#pragma unroll 1
    for (int index = 0; !kFastPath && offset >= length; ++index) {
      if (!payload_.fields[index].codec.quantises()) continue;
      offset -= (length + shape_.chunk_bytes - 1) & -int64_t{shape_.chunk_bytes};
      field = &payload_.fields[index];
      length = field->row_bytes;
    }
    return {field, offset, int(min(length - offset, int64_t{shape_.chunk_bytes}))};
  }

  // Calls `use(field, offset in its row, position in the chunk, bytes)`.
  template <class Use>
  MOE_INLINE void for_each_part(const Extent& extent, Use use) const {
    int64_t start = -extent.offset;  // Of the field, in the chunk.
#pragma unroll 1
    for (int index = 0; index < payload_.count; ++index) {
      const Field& field = payload_.fields[index];
      if (!kFastPath && (extent.field ? &field != extent.field : field.codec.quantises())) continue;
      int64_t begin = max(start, int64_t{0}),
              end = min(start + field.row_bytes, int64_t{extent.bytes});
      if (begin < end) use(field, begin - start, int(begin), int(end - begin));
      start += round_up<uint64_t>(field.row_bytes, 16);
    }
  }

  const Payload& payload_;
  const MessageShape& shape_;
  float row_max_ = 0;
};

}  // namespace moe::stream
