// Turns XLA's buffers into checked launch parameters. Nothing here allocates or waits for a GPU,
// but a handler may wait on the host for other ranks: see xla_endpoint.h.
#include "xla/handlers.h"

#include "algos/calls.h"
#include "runtime/error_message.h"
#include "xla/xla_endpoint.h"

namespace moe {

// What every call says about itself.
struct CallAttributes {
  int64_t group;
  int64_t transport;
  std::string_view reported_as;
  int64_t tag;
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

}  // namespace moe

#define MOE_MEMBER(name) xla::ffi::StructMember<decltype(moe::CallAttributes::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(moe::CallAttributes, MOE_MEMBER(group), MOE_MEMBER(transport),
                                      MOE_MEMBER(reported_as), MOE_MEMBER(tag), MOE_MEMBER(tokens),
                                      MOE_MEMBER(top_k), MOE_MEMBER(layout), MOE_MEMBER(rows),
                                      MOE_MEMBER(groups), MOE_MEMBER(align), MOE_MEMBER(pad_empty),
                                      MOE_MEMBER(zero_padding), MOE_MEMBER(must_fit));

namespace moe {
namespace {

using Integers = ffi::Span<const int64_t>;

enum class Access { kPrivate, kShared };

constexpr char kOutsidePool[] =
    "is outside XLA's memory pool, where peers cannot reach it. A donated DLPack array is one such "
    "buffer: pass a copy of it, or use transport='stream'";

// How cuda.py describes an array of rows.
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
  Frame(cudaStream_t stream, const CallAttributes& attributes, ffi::RemainingArgs operands,
        ffi::RemainingRets results)
      : attributes_(attributes), operands_(operands), results_(results) {
    ffi::AnyBuffer scratch = next_result();
    scratch_ = static_cast<char*>(scratch.untyped_data());
    scratch_left_ = scratch.size_bytes();
    endpoint_ = &find_endpoint(attributes.group, scratch_);
    caller_ = {endpoint_->view(),
               nullptr,
               uint64_t(attributes.tag),
               stream,
               Transport(attributes.transport),
               call_named(attributes.reported_as)};
    caller_.position = static_cast<const uint32_t*>(next_operand().untyped_data());
    require(attributes.top_k >= 1 && attributes.top_k <= kMaxTopK, "top_k", "is out of range");
    require(attributes.groups >= 1 && attributes.align >= 1, "the layout", "is malformed");
  }

  XlaEndpoint& endpoint() const { return *endpoint_; }
  const Caller& caller() const { return caller_; }
  int ranks() const { return caller_.self.size; }
  int64_t tokens() const { return attributes_.tokens; }
  int64_t choices() const { return attributes_.tokens * attributes_.top_k; }
  int64_t rows() const { return attributes_.rows; }

  // Constants and DLPack arrays lie outside the pool, so peers get a copy of them instead.
  template <class T>
  T* operand(const char* name, int64_t count, Access access = Access::kPrivate) {
    size_t bytes = count * sizeof(T);
    void* data = checked(next_operand(), name, bytes);
    if (is_reachable(data, bytes, access)) return static_cast<T*>(data);
    require(bytes <= scratch_left_, name,
            "is a large constant or DLPack array, which peers cannot reach: pass a copy made with "
            "jnp.array(..., copy=True) as an argument of the jitted function");
    char* copy = scratch(bytes);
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

  // Shared memory for the length of the call, which only `direct` has any use for.
  char* scratch(size_t bytes) {
    if (caller_.transport != Transport::kDirect) return nullptr;
    require(is_reachable(scratch_, bytes, Access::kShared), "the scratch buffer", kOutsidePool);
    bytes = round_up(bytes, kScratchAlignment);
    require(bytes <= scratch_left_, "the scratch buffer", "is too small");
    scratch_left_ -= bytes;
    scratch_ += bytes;
    return scratch_ - bytes;
  }

  // The plan's sizes, without its buffers.
  Plan plan_shape() const {
    const CallAttributes& a = attributes_;
    Layout layout{LayoutKind(a.layout), int(a.rows),    int(a.groups), int(a.align),
                  a.pad_empty,          a.zero_padding, a.must_fit};
    bool is_collective = caller_.collective != CallKind::kNone;
    bool duplicates = expects_duplicates(a.top_k, layout.kind, a.groups, is_collective);
    return {layout, int(a.tokens), int(a.top_k), nullptr, nullptr, nullptr, duplicates};
  }

  Plan plan() {
    Plan plan = plan_shape();
    plan.ranks = operand<int32_t>("route", choices(), Access::kShared);
    plan.rows = operand<int32_t>("route", choices(), Access::kShared);
    plan.filled = operand<int32_t>("route", plan.layout.groups);
    caller_.refusal = plan.filled;
    return plan;
  }

  char* packing_room(const RowFormat& format) {
    return format.codec.quantises() ? scratch(tokens() * format.codec.packed_offset(format.bytes))
                                    : nullptr;
  }

  // The rest of the results, and an operand for each field. One more operand may follow, which
  // gives the first result its rows where none arrive.
  Payload payload(Integers formats) {
    require(results_.size() - results_taken_ <= kMaxFields, "x", "has too many leaves");
    Payload payload{};
    for (; results_taken_ < results_.size(); ++payload.count)
      payload.fields[payload.count] = field(RowFormat(formats, payload.count));
    if (operands_taken_ < operands_.size()) {
      const Field& field = payload.fields[0];
      size_t bytes = rows() * field.row_bytes;
      require(field.tokens + tokens() * field.row_bytes <= field.rows ||
                  field.rows + bytes <= field.tokens || tokens() == 0,
              "XLA",
              "has made the operand a part of the result: set "
              "--xla_gpu_enable_dynamic_slice_fusion=false");
      copy_unless_same(field.rows, operand<char>("output", bytes), bytes, caller_.stream);
    }
    return payload;
  }

 private:
  Field field(const RowFormat& format) {
    Field field{operand<char>("x", tokens() * format.bytes),
                nullptr,
                format.bytes,
                format.poison,
                format.codec,
                nullptr,
                nullptr};
    if (!format.stays_quantised) {
      field.rows = result<char>("rows", rows() * format.bytes, format.access_unless_packed());
      field.packed = packing_room(format);
      return field;
    }
    int64_t values = format.codec.values_in(format.bytes);
    require(caller_.transport == Transport::kDirect && format.codec.type == FloatType::kBfloat16 &&
                values % kFp8Block == 0 && values * rows() * tokens() != 0,
            "x", "has no kernel that leaves it quantised");
    field.rows = result<char>("rows", rows() * values, Access::kShared);
    field.scales = result<float>("the scales", rows() * values / kFp8Block, Access::kShared);
    return field;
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

  CallAttributes attributes_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
  char* scratch_;
  size_t scratch_left_;
  XlaEndpoint* endpoint_;
  Caller caller_;
};

Dispatch describe_dispatch(Frame& frame, Integers formats, int64_t experts, bool by_splits) {
  require(experts >= 1 && experts <= kMaxExperts, "num_experts", "is out of range");
  int64_t local_experts = ceil_div<int64_t>(experts, frame.ranks());
  Dispatch call{};
  call.plan = frame.plan_shape();
  call.experts = experts;
  if (by_splits) {
    require(experts % frame.ranks() == 0 && call.plan.top_k == 1 &&
                call.plan.layout.kind == LayoutKind::kRagged,
            "splits", "is malformed");
    call.splits = frame.operand<int32_t>("splits", experts);
    call.ids = frame.result<int32_t>("the rows' experts", frame.choices());
    call.received_splits = frame.result<int32_t>("received.splits", experts);
  } else {
    call.ids = frame.operand<int32_t>("expert_ids", frame.choices());
  }
  call.plan.ranks = frame.result<int32_t>("route", frame.choices(), Access::kShared);
  call.plan.rows = frame.result<int32_t>("route", frame.choices(), Access::kShared);
  RouteStatistics& route = call.route;
  route.group_sizes = frame.result<int32_t>("route.group_sizes", local_experts);
  route.expert_counts = frame.result<int32_t>("route.expert_counts", local_experts);
  route.expert_load = frame.result<int32_t>("route.expert_load", experts);
  route.send_counts = frame.result<int32_t>("route.send_counts", frame.ranks());
  route.recv_counts = frame.result<int32_t>("route.recv_counts", frame.ranks());
  route.kept = frame.result<bool>("route.kept", frame.choices());
  route.dropped = frame.result<int32_t>("route.dropped", 1);
  route.invalid = frame.result<int32_t>("route.invalid", 1);
  bool per_rank = call.plan.layout.kind == LayoutKind::kPerRank;
  if (per_rank) {
    route.expert_ids =
        frame.result<int32_t>("route.expert_ids", frame.ranks() * frame.choices(), Access::kShared);
  }
  call.plan.filled = per_rank ? route.recv_counts : route.expert_counts;
  call.payload = frame.payload(formats);
  return call;
}

Redispatch describe_redispatch(Frame& frame, Integers formats) {
  Redispatch call{frame.plan(), frame.payload(formats)};
  for (const Field& field : call.payload)
    require(!field.scales, "x", "can stay quantised only in a dispatch");
  return call;
}

Scale describe_scale(Frame& frame, Integers formats, bool scales, bool dots) {
  RowFormat format(formats, 0);
  int64_t row_bytes = format.bytes;
  Scale call{};
  call.plan = frame.plan();
  call.codec = format.codec;
  call.row_bytes = row_bytes;
  call.packed = frame.packing_room(format);
  call.x = frame.operand<char>("x", frame.tokens() * row_bytes, format.access_unless_packed());
  int64_t per_choice_bytes = frame.choices() * format.codec.weight_bytes();
  if (scales) {
    call.weights = frame.operand<char>("weights", per_choice_bytes, Access::kShared);
    call.scaled = frame.result<char>("rows", frame.rows() * row_bytes);
  }
  if (dots) {
    call.y = frame.operand<char>("y", frame.rows() * row_bytes);
    call.dots = frame.result<char>("the weights' gradient", per_choice_bytes, Access::kShared);
  }
  call.scales = scales;
  call.takes_dots = dots;
  return call;
}

Combine describe_combine(Frame& frame, Integers formats, bool weighted, bool verbatim,
                         ffi::Span<const float> narrow) {
  RowFormat format(formats, 0);
  int64_t row_bytes = format.bytes;
  require(narrow.size() == 4, "narrow_format", "is malformed");
  Combine call{};
  call.plan = frame.plan();
  call.codec = format.codec;
  call.rounding = {narrow[0], narrow[1], narrow[2], narrow[3], verbatim};
  call.poison = format.poison;
  call.row_bytes = row_bytes;
  call.staging = frame.scratch(call.staging_bytes(frame.ranks()));
  call.y = frame.operand<char>("y", frame.rows() * row_bytes, format.access_unless_packed());
  if (weighted) {
    call.weights = frame.operand<char>("weights", frame.choices() * format.codec.weight_bytes(),
                                       Access::kShared);
  }
  call.out = frame.result<char>("out", frame.tokens() * row_bytes);
  return call;
}

// The call's tokens are this rank's experts, and its rows the spare slots.
Lending describe_lending(Frame& frame, Integers formats, bool adds_gradients) {
  RowFormat format(formats, 0);
  require(frame.ranks() * (frame.tokens() + frame.rows()) <= kMaxExperts, "the group",
          "has too many slots");
  int64_t own_bytes = frame.tokens() * format.bytes, spare_bytes = frame.rows() * format.bytes;
  Lending call{};
  call.spare_experts = frame.operand<int32_t>("spare_experts", frame.ranks() * frame.rows());
  call.local_experts = frame.tokens();
  call.spare_slots = frame.rows();
  call.expert_bytes = format.bytes;
  call.type = format.codec.type;
  call.adds_gradients = adds_gradients;
  if (adds_gradients) {
    call.spare = frame.operand<char>("the copies' gradients", spare_bytes, Access::kShared);
    call.own = frame.result<char>("the gradients", own_bytes);
    copy_unless_same(call.own, frame.operand<char>("the gradients", own_bytes), own_bytes,
                     frame.caller().stream);
  } else {
    call.own = frame.operand<char>("weights", own_bytes);
    call.spare = frame.result<char>("the borrowed weights", spare_bytes, Access::kShared);
  }
  return call;
}

// XLA runs this stage for each call before each execution of a program, also where it replays the
// calls from a graph. So a loop stops once its group has failed, at no cost to the device.
ffi::Error begin_execution(ffi::RunId run, ffi::RemainingArgs, ffi::RemainingRets results,
                           ffi::Dictionary attributes) {
  return reporting_errors([&] {
    auto call = attributes.get<ffi::Dictionary>("call");  // Decoding it all would delay the launch.
    auto scratch = results.get<ffi::AnyBuffer>(0);
    require(call.has_value() && scratch.has_value(), "the call", "is malformed");
    auto group = call->get<int64_t>("group");
    require(group.has_value(), "the group", "is missing");
    find_endpoint(*group, (*scratch)->untyped_data()).begin_execution(run.run_id);
  });
}

// Makes a handler of a function that describes a call, given its frame and its own attributes.
template <auto kLaunch, class Description, class... Attributes>
auto launching(Description (*describe)(Frame&, Attributes...)) {
  return [describe](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    CallAttributes common, Attributes... attributes) {
    return reporting_errors([&] {
      Frame frame(stream, common, operands, results);
      Description call = describe(frame, attributes...);
      (frame.endpoint().*kLaunch)(frame.caller(), call);
    });
  };
}

auto binding() {
  return bind_stream().RemainingArgs().RemainingRets().Attr<CallAttributes>("call").Attr<Integers>(
      "formats");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_begin_execution, begin_execution,
    ffi::Ffi::BindInitialize().Ctx<ffi::RunId>().RemainingArgs().RemainingRets().Attrs(),
    {kCapturable});

// Each call has three handlers, of which XLA may record only the last in a graph. The first is for
// ranks that may share a process, and must wait for each other on the host. The second is for
// groups that overlap, since nothing would run beside a call in a graph.
#define MOE_DEFINE_HANDLERS(name, describe, bound)                                                \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, launching<&XlaEndpoint::launch_together>(describe), bound); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name##_async, launching<&XlaEndpoint::launch_in_order>(describe), \
                                bound);                                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                  \
      name##_capturable, launching<&XlaEndpoint::launch_alone>(describe), bound, {kCapturable})

MOE_DEFINE_HANDLERS(moe_dispatch, describe_dispatch,
                    binding().Attr<int64_t>("experts").Attr<bool>("by_splits"));
MOE_DEFINE_HANDLERS(moe_redispatch, describe_redispatch, binding());
MOE_DEFINE_HANDLERS(moe_scale, describe_scale, binding().Attr<bool>("scales").Attr<bool>("dots"));
MOE_DEFINE_HANDLERS(moe_lend, describe_lending, binding().Attr<bool>("adds_gradients"));
MOE_DEFINE_HANDLERS(moe_combine, describe_combine,
                    binding()
                        .Attr<bool>("weighted")
                        .Attr<bool>("verbatim")
                        .Attr<ffi::Span<const float>>("narrow_format"));

#define MOE_NAMED_HANDLERS(name)                               \
  {#name, moe_##name}, {#name "_async", moe_##name##_async}, { \
    #name "_capturable", moe_##name##_capturable               \
  }

Handlers call_handlers() {
  return {MOE_NAMED_HANDLERS(dispatch), MOE_NAMED_HANDLERS(redispatch), MOE_NAMED_HANDLERS(scale),
          MOE_NAMED_HANDLERS(combine), MOE_NAMED_HANDLERS(lend)};
}

}  // namespace moe
