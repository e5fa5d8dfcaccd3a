// Turns XLA's buffers into checked launch parameters. Nothing here allocates or waits for a GPU,
// but a handler may wait on the host for other ranks: see xla_endpoint.h.
#include "xla/handlers.h"

#include "xla/frame.h"
#include "xla/fused_frame.h"
#include "xla/pass_frame.h"

namespace moe {
namespace {

Dispatch dispatch_shape(const PlacementFrame& along, int64_t experts) {
  require(experts >= 1 && experts <= kMaxExperts, "num_experts", "is out of range");
  Dispatch call{};
  call.placement = along.placement_shape();
  call.experts = experts;
  return call;
}

// Takes the next results as the call's route.
void take_route(Frame& frame, Dispatch& call) {
  int64_t experts = call.experts, local_experts = ceil_div<int64_t>(experts, frame.ranks());
  int64_t choices = int64_t{call.placement.tokens} * call.placement.top_k;
  call.placement.ranks = frame.result<int32_t>("route", choices, Access::kShared);
  call.placement.rows = frame.result<int32_t>("route", choices, Access::kShared);
  RouteStatistics& route = call.route;
  route.group_sizes = frame.result<int32_t>("route.group_sizes", local_experts);
  route.expert_counts = frame.result<int32_t>("route.expert_counts", local_experts);
  route.expert_load = frame.result<int32_t>("route.expert_load", experts);
  route.send_counts = frame.result<int32_t>("route.send_counts", frame.ranks());
  route.recv_counts = frame.result<int32_t>("route.recv_counts", frame.ranks());
  route.kept = frame.result<bool>("route.kept", choices);
  route.dropped = frame.result<int32_t>("route.dropped", 1);
  route.invalid = frame.result<int32_t>("route.invalid", 1);
  bool per_rank = call.placement.layout.kind == LayoutKind::kPerRank;
  if (per_rank) {
    route.expert_ids =
        frame.result<int32_t>("route.expert_ids", frame.ranks() * choices, Access::kShared);
  }
  call.placement.filled = per_rank ? route.recv_counts : route.expert_counts;
}

Dispatch describe_dispatch(Frame& frame, Integers formats, PlacementAttributes attributes,
                           int64_t experts, bool by_splits) {
  PlacementFrame along(frame, attributes);
  Dispatch call = dispatch_shape(along, experts);
  if (by_splits) {
    require(experts % frame.ranks() == 0 && call.placement.top_k == 1 &&
                call.placement.layout.kind == LayoutKind::kRagged,
            "splits", "is malformed");
    call.splits = frame.operand<int32_t>("splits", experts);
    call.ids = frame.result<int32_t>("the rows' experts", along.choices());
    call.received_splits = frame.result<int32_t>("received.splits", experts);
  } else {
    call.ids = frame.operand<int32_t>("expert_ids", along.choices());
  }
  take_route(frame, call);
  call.payload = along.payload(formats);
  return call;
}

Redispatch describe_redispatch(Frame& frame, Integers formats, PlacementAttributes attributes) {
  PlacementFrame along(frame, attributes);
  Redispatch call{along.placement(), along.payload(formats)};
  for (const Field& field : call.payload)
    require(!field.scales, "x", "can stay quantised only in a dispatch");
  return call;
}

WeightedRedispatch describe_weighted_redispatch(Frame& frame, Integers formats,
                                                PlacementAttributes attributes, bool gives_rows,
                                                bool gives_dots) {
  PlacementFrame along(frame, attributes);
  RowFormat format(formats, 0);
  int64_t row_bytes = format.bytes;
  WeightedRedispatch call{};
  call.placement = along.placement();
  call.codec = format.codec;
  call.row_bytes = row_bytes;
  call.packed = along.packing_room(format, 0);
  call.x = frame.operand<char>("x", along.tokens() * row_bytes, format.access_unless_packed());
  int64_t per_choice_bytes = along.choices() * format.codec.weight_bytes();
  if (gives_rows) {
    call.weights = frame.operand<char>("weights", per_choice_bytes, Access::kShared);
    call.rows = frame.result<char>("rows", along.rows() * row_bytes);
  }
  if (gives_dots) {
    call.y = frame.operand<char>("y", along.rows() * row_bytes);
    call.dots = frame.result<char>("the weights' gradient", per_choice_bytes, Access::kShared);
  }
  call.gives_rows = gives_rows;
  call.gives_dots = gives_dots;
  return call;
}

Combine describe_combine(Frame& frame, Integers formats, PlacementAttributes attributes,
                         bool weighted, bool verbatim, ffi::Span<const float> narrow) {
  PlacementFrame along(frame, attributes);
  RowFormat format(formats, 0);
  int64_t row_bytes = format.bytes;
  require(narrow.size() == 4, "narrow_format", "is malformed");
  Combine call{};
  call.placement = along.placement();
  call.codec = format.codec;
  call.rounding = {narrow[0], narrow[1], narrow[2], narrow[3], verbatim};
  call.poison = format.poison;
  call.row_bytes = row_bytes;
  call.staging = frame.scratch(0, call.staging_bytes(frame.ranks()));
  call.y = frame.operand<char>("y", along.rows() * row_bytes, format.access_unless_packed());
  if (weighted) {
    call.weights = frame.operand<char>("weights", along.choices() * format.codec.weight_bytes(),
                                       Access::kShared);
  }
  call.out = frame.result<char>("out", along.tokens() * row_bytes);
  return call;
}

// The route's arrays are the first results. All other buffers are found by their roles.
SmallDispatch describe_small_dispatch(Frame& frame, Integers, PlacementAttributes attributes,
                                      int64_t experts, RoleTable roles, RoleTable places,
                                      RouterAttributes router) {
  PlacementFrame along(frame, attributes);
  PassBuffers buffers(frame.all_operands(), frame.all_results(), roles, places);
  SmallDispatch call{describe_preparation(buffers, router), dispatch_shape(along, experts)};
  Dispatch& dispatch = call.dispatch;
  take_route(frame, dispatch);
  dispatch.ids = checked<int32_t>(buffers.at(PassRole::kSlotIds), ffi::S32,
                                  {attributes.tokens, attributes.top_k});
  require(buffers.count(PassRole::kPayload) <= kMaxFields, "x", "has too many leaves");
  for (int& i = dispatch.payload.count; size_t(i) < buffers.count(PassRole::kPayload); ++i) {
    const ffi::AnyBuffer &sent = buffers.at(PassRole::kPayload, i),
                         &arrived = buffers.at(PassRole::kArrivedPayload, i);
    int64_t width = dimension(sent, 1);
    ffi::DataType type = sent.element_type();
    Field& field = dispatch.payload.fields[i];
    field.tokens = static_cast<char*>(checked<void>(sent, type, {along.tokens(), width}));
    field.rows = static_cast<char*>(checked<void>(arrived, type, {along.rows(), width}));
    field.row_bytes = width * ffi::ByteWidth(type);
    field.poison = ~uint64_t{0};
  }
  return call;
}

// The placement's arrays are the first operands, and the tokens' sums are the first result.
SmallCombine describe_small_combine(Frame& frame, Integers formats, PlacementAttributes attributes,
                                    RoleTable roles, RoleTable places) {
  PlacementFrame along(frame, attributes);
  RowFormat format(formats, 0);
  SmallCombine call{describe_sums({frame.all_operands(), frame.all_results(), roles, places}), {}};
  require(call.sums.tokens == along.rows() && call.sums.top_k == attributes.top_k &&
              call.sums.type == format.codec.type &&
              call.sums.width == format.codec.values_in(format.bytes),
          "the sums", "are not the rows of the combine");
  call.combine.placement = along.placement();
  call.combine.codec = format.codec;
  call.combine.poison = format.poison;
  call.combine.row_bytes = format.bytes;
  call.combine.out = frame.result<char>("out", along.tokens() * format.bytes);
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
// Each kLaunch ends in launch() of algos/select.cc.
template <auto kLaunch, class Description, class... Attributes>
auto launching(Description (*describe)(Frame&, Attributes...)) {
  return [describe](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    CallAttributes common, Integers scratch_areas, Attributes... attributes) {
    return reporting_errors([&] {
      Frame frame(stream, common, scratch_areas, operands, results);
      Description call = describe(frame, attributes...);
      (frame.endpoint().*kLaunch)(frame.caller(), call);
    });
  };
}

auto binding() {
  return bind_stream()
      .RemainingArgs()
      .RemainingRets()
      .Attr<CallAttributes>("call")
      .Attr<Integers>("scratch_areas")
      .Attr<Integers>("formats");
}

auto binding_with_placement() { return binding().Attr<PlacementAttributes>("placement"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_begin_execution, begin_execution,
    ffi::Ffi::BindInitialize().Ctx<ffi::RunId>().RemainingArgs().RemainingRets().Attrs(),
    {kCapturable});

// Each call has three handlers, of which XLA may record only the last in a graph. The first is for
// ranks that may share a process, and must wait for each other on the host. The second is for
// groups that overlap, since nothing would run beside a call in a graph.
//
// XLA records each call in a child graph, across which launches cannot overlap. The FFI's `record`
// stage would avoid that, but jaxlib 0.11.2 never calls it, and 0.10.2 cannot load a library that
// was built with its headers.
#define MOE_DEFINE_HANDLERS(name, describe, bound)                                                \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, launching<&XlaEndpoint::launch_together>(describe), bound); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name##_async, launching<&XlaEndpoint::launch_in_order>(describe), \
                                bound);                                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                  \
      name##_capturable, launching<&XlaEndpoint::launch_alone>(describe), bound, {kCapturable})

MOE_DEFINE_HANDLERS(moe_dispatch, describe_dispatch,
                    binding_with_placement().Attr<int64_t>("experts").Attr<bool>("by_splits"));
MOE_DEFINE_HANDLERS(moe_redispatch, describe_redispatch, binding_with_placement());
MOE_DEFINE_HANDLERS(moe_weighted_redispatch, describe_weighted_redispatch,
                    binding_with_placement().Attr<bool>("gives_rows").Attr<bool>("gives_dots"));
MOE_DEFINE_HANDLERS(moe_lend, describe_lending, binding().Attr<LendingAttributes>("lending"));
MOE_DEFINE_HANDLERS(moe_fused, describe_fused,
                    binding()
                        .Attr<LendingAttributes>("lending")
                        .Attr<FusedAttributes>("fused")
                        .Attr<RoleTable>("roles")
                        .Attr<RoleTable>("places")
                        .Attr<MatmulAttributes>("matmul"));
MOE_DEFINE_HANDLERS(moe_combine, describe_combine,
                    binding_with_placement()
                        .Attr<bool>("weighted")
                        .Attr<bool>("verbatim")
                        .Attr<ffi::Span<const float>>("narrow_format"));
MOE_DEFINE_HANDLERS(moe_small_dispatch, describe_small_dispatch,
                    binding_with_placement()
                        .Attr<int64_t>("experts")
                        .Attr<RoleTable>("roles")
                        .Attr<RoleTable>("places")
                        .Attr<RouterAttributes>("router"));
MOE_DEFINE_HANDLERS(moe_small_combine, describe_small_combine,
                    binding_with_placement().Attr<RoleTable>("roles").Attr<RoleTable>("places"));

#define MOE_NAMED_HANDLERS(name)                               \
  {#name, moe_##name}, {#name "_async", moe_##name##_async}, { \
    #name "_capturable", moe_##name##_capturable               \
  }

Handlers call_handlers() {
  return {MOE_NAMED_HANDLERS(dispatch),
          MOE_NAMED_HANDLERS(redispatch),
          MOE_NAMED_HANDLERS(weighted_redispatch),
          MOE_NAMED_HANDLERS(combine),
          MOE_NAMED_HANDLERS(lend),
          MOE_NAMED_HANDLERS(fused),
          MOE_NAMED_HANDLERS(small_dispatch),
          MOE_NAMED_HANDLERS(small_combine)};
}

}  // namespace moe
