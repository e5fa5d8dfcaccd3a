// A handler's view of one call: XLA's buffers, checked, and what Python says about them.
#pragma once

#include "algos/calls.h"
#include "runtime/error_message.h"
#include "xla/handlers.h"
#include "xla/xla_endpoint.h"

namespace moe {

using Integers = ffi::Span<const int64_t>;

// What every call says about itself.
struct CallAttributes {
  int64_t group;
  int64_t transport;
  std::string_view collective;
  int64_t tag;
};

// What a call that makes or follows a placement says besides.
struct PlacementAttributes {
  int64_t tokens;
  int64_t top_k;
  int64_t layout;
  int64_t rows;
  int64_t groups;
  int64_t align;
  bool pad_empty;
  bool zero_padding;
  bool must_fit;
};

enum class Access { kPrivate, kShared };

inline constexpr char kOutsidePool[] =
    "is outside XLA's memory pool, where peers cannot reach it. A donated DLPack array is one such "
    "buffer: pass a copy of it, or use transport='stream'";

// How jax_moe_comm/_transports/cuda/rows.py describes an array of rows.
struct RowFormat {
  static constexpr size_t kIntegers = 4;
  int64_t bytes;
  uint64_t poison;
  Codec codec;
  bool stays_quantised;

  RowFormat(Integers formats, size_t index) {
    require(formats.size() >= (index + 1) * kIntegers, "formats", "is too short");
    const int64_t* format = &formats[index * kIntegers];
    bytes = format[0];
    poison = format[1];
    stays_quantised = format[3] == kKeptFp8;
    codec = {FloatType(format[2]), stays_quantised ? Wire::kFp8 : Wire(format[3])};
  }

  // Peers see only the packed copy of quantised rows.
  Access access_unless_packed() const {
    return codec.quantises() ? Access::kPrivate : Access::kShared;
  }
};

// Hands out a call's operands and results in order, each checked for its length and whereabouts.
// The first operand is the rank's position, and the first result is scratch memory.
class Frame {
 public:
  // `areas` has each field's offset in scratch memory, and then that of the operands' copies.
  Frame(cudaStream_t stream, const CallAttributes& attributes, Integers areas,
        ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results), areas_(areas) {
    ffi::AnyBuffer scratch = next_result();
    scratch_ = static_cast<char*>(scratch.untyped_data());
    scratch_bytes_ = scratch.size_bytes();
    require(areas_.size() >= 1 && size_t(areas_.back()) <= scratch_bytes_, "scratch_areas",
            "is malformed");
    next_copy_ = areas_.back();
    endpoint_ = &find_endpoint(attributes.group, scratch_);
    caller_ = {endpoint_->view(),
               nullptr,
               uint64_t(attributes.tag),
               stream,
               Transport(attributes.transport),
               call_named(attributes.collective)};
    caller_.position = static_cast<const uint32_t*>(next_operand().untyped_data());
  }

  XlaEndpoint& endpoint() const { return *endpoint_; }
  const Caller& caller() const { return caller_; }
  int ranks() const { return caller_.self.size; }
  ffi::RemainingArgs all_operands() const { return operands_; }
  ffi::RemainingRets all_results() const { return results_; }
  bool has_operands_left() const { return operands_taken_ < operands_.size(); }
  size_t results_left() const { return results_.size() - results_taken_; }
  // The call fails if this integer on the device is kFaulty.
  void refuse_by(const int32_t* refusal) { caller_.refusal = refusal; }

  // Constants and DLPack arrays lie outside the pool, so peers get a copy of them instead.
  template <class T>
  T* operand(const char* name, int64_t count, Access access = Access::kPrivate) {
    size_t bytes = count * sizeof(T);
    void* data = checked(next_operand(), name, bytes);
    if (is_reachable(data, bytes, access)) return static_cast<T*>(data);
    require(next_copy_ + bytes <= scratch_bytes_, name,
            "is a large constant or DLPack array, which peers cannot reach: pass a copy made with "
            "jnp.array(..., copy=True) as an argument of the jitted function");
    char* copy = in_scratch(next_copy_, bytes);
    next_copy_ += round_up(bytes, kScratchAlignment);
    copy_unless_same(copy, data, bytes, caller_.stream);
    return reinterpret_cast<T*>(copy);
  }

  template <class T>
  T* result(const char* name, int64_t count, Access access = Access::kPrivate) {
    size_t bytes = count * sizeof(T);
    void* data = checked(next_result(), name, bytes);
    require(is_reachable(data, bytes, access), name, kOutsidePool);
    return static_cast<T*>(data);
  }

  // A field's shared memory for the length of the call, which only `direct` has any use for.
  char* scratch(size_t field, int64_t bytes) const {
    if (caller_.transport != Transport::kDirect) return nullptr;
    require(field + 1 < areas_.size() && areas_[field] + bytes <= areas_[field + 1],
            "the scratch buffer", "is too small");
    return in_scratch(areas_[field], bytes);
  }

 private:
  char* in_scratch(size_t offset, size_t bytes) const {
    require(is_reachable(scratch_ + offset, bytes, Access::kShared), "the scratch buffer",
            kOutsidePool);
    return scratch_ + offset;
  }

  bool is_reachable(const void* data, size_t bytes, Access access) const {
    return access == Access::kPrivate || caller_.transport != Transport::kDirect || bytes == 0 ||
           endpoint_->options().pool.holds(data, bytes);
  }

  ffi::AnyBuffer next_operand() {
    auto buffer = operands_.get<ffi::AnyBuffer>(operands_taken_++);
    require(buffer.has_value(), "an operand", "is missing");
    return *buffer;
  }

  ffi::AnyBuffer next_result() {
    auto buffer = results_.get<ffi::AnyBuffer>(results_taken_++);
    require(buffer.has_value(), "a result", "is missing");
    return **buffer;
  }

  static void* checked(ffi::AnyBuffer buffer, const char* name, size_t bytes) {
    require(buffer.size_bytes() == bytes, name, "does not have the size that the call describes");
    require(bytes == 0 || reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0, name,
            "does not start at a multiple of 16 bytes");
    return buffer.untyped_data();
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
  Integers areas_;
  char* scratch_;
  size_t scratch_bytes_;
  size_t next_copy_;
  XlaEndpoint* endpoint_;
  Caller caller_;
};

// A frame whose rows move along a placement.
class PlacementFrame {
 public:
  PlacementFrame(Frame& frame, const PlacementAttributes& attributes)
      : frame_(frame), attributes_(attributes) {
    require(attributes.top_k >= 1 && attributes.top_k <= kMaxTopK, "top_k", "is out of range");
    require(attributes.groups >= 1 && attributes.align >= 1, "the layout", "is malformed");
  }

  int64_t tokens() const { return attributes_.tokens; }
  int64_t choices() const { return attributes_.tokens * attributes_.top_k; }
  int64_t rows() const { return attributes_.rows; }

  // The placement's sizes, without its buffers.
  Placement placement_shape() const {
    const PlacementAttributes& a = attributes_;
    Layout layout{LayoutKind(a.layout), int(a.rows),    int(a.groups), int(a.align),
                  a.pad_empty,          a.zero_padding, a.must_fit};
    bool is_collective = frame_.caller().collective != CallKind::kNone;
    bool duplicates = expects_duplicates(a.top_k, layout.kind, a.groups, is_collective);
    return {layout, int(a.tokens), int(a.top_k), nullptr, nullptr, nullptr, duplicates};
  }

  Placement placement() {
    Placement placement = placement_shape();
    placement.ranks = frame_.operand<int32_t>("route", choices(), Access::kShared);
    placement.rows = frame_.operand<int32_t>("route", choices(), Access::kShared);
    placement.filled = frame_.operand<int32_t>("route", placement.layout.groups);
    frame_.refuse_by(placement.filled);
    return placement;
  }

  char* packing_room(const RowFormat& format, int field) {
    return format.codec.quantises()
               ? frame_.scratch(field, tokens() * format.codec.packed_offset(format.bytes))
               : nullptr;
  }

  // The rest of the results, and an operand for each field. One more operand may follow, which
  // gives the first result its rows where none arrive.
  Payload payload(Integers formats) {
    require(frame_.results_left() <= kMaxFields, "x", "has too many leaves");
    Payload payload{};
    for (; frame_.results_left() != 0; ++payload.count)
      payload.fields[payload.count] = field(RowFormat(formats, payload.count), payload.count);
    if (frame_.has_operands_left()) {
      const Field& field = payload.fields[0];
      size_t bytes = rows() * field.row_bytes;
      require(field.tokens + tokens() * field.row_bytes <= field.rows ||
                  field.rows + bytes <= field.tokens || tokens() == 0,
              "XLA",
              "has made the operand a part of the result: set "
              "--xla_gpu_enable_dynamic_slice_fusion=false");
      copy_unless_same(field.rows, frame_.operand<char>("output", bytes), bytes,
                       frame_.caller().stream);
    }
    return payload;
  }

 private:
  Field field(const RowFormat& format, int index) {
    Field field{frame_.operand<char>("x", tokens() * format.bytes),
                nullptr,
                format.bytes,
                format.poison,
                format.codec,
                nullptr,
                nullptr};
    if (!format.stays_quantised) {
      field.rows =
          frame_.result<char>("rows", rows() * format.bytes, format.access_unless_packed());
      field.packed = packing_room(format, index);
      return field;
    }
    int64_t values = format.codec.values_in(format.bytes);
    require(frame_.caller().transport == Transport::kDirect &&
                format.codec.type == FloatType::kBfloat16 && values % kFp8Block == 0 &&
                values * rows() * tokens() != 0,
            "x", "has no kernel that leaves it quantised");
    field.rows = frame_.result<char>("rows", rows() * values, Access::kShared);
    field.scales = frame_.result<float>("the scales", rows() * values / kFp8Block, Access::kShared);
    return field;
  }

  Frame& frame_;
  PlacementAttributes attributes_;
};

}  // namespace moe

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(moe::CallAttributes, MOE_MEMBER(CallAttributes, group),
                                      MOE_MEMBER(CallAttributes, transport),
                                      MOE_MEMBER(CallAttributes, collective),
                                      MOE_MEMBER(CallAttributes, tag));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    moe::PlacementAttributes, MOE_MEMBER(PlacementAttributes, tokens),
    MOE_MEMBER(PlacementAttributes, top_k), MOE_MEMBER(PlacementAttributes, layout),
    MOE_MEMBER(PlacementAttributes, rows), MOE_MEMBER(PlacementAttributes, groups),
    MOE_MEMBER(PlacementAttributes, align), MOE_MEMBER(PlacementAttributes, pad_empty),
    MOE_MEMBER(PlacementAttributes, zero_padding), MOE_MEMBER(PlacementAttributes, must_fit));
