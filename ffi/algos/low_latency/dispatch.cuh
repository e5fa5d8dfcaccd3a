// The low-latency dispatch, for small batches. It takes one trip over the links, and has one phase:
//
//   1. Item 0 sends this rank's ids to every rank. Each item sends its part of the tokens, once to
//      each of their ranks, into cells of the receivers' workspaces (comm/cells.cuh).
//   2. Each block waits for all ranks' ids, and routes them.
//   3. Each item moves what the same item of every rank sent from the cells to its rows.
//
// No rank touches another's XLA buffers, so there is no handshake before and no barrier after.
#pragma once

#include "algos/low_latency/messages.cuh"
#include "route/group_router.cuh"
#include "rows/padding.cuh"

namespace moe::low_latency {

// A work item's part of the messages of one field. They are numbered by token, then by offset.
template <int kWords>
struct FieldMessages {
  static constexpr int kBytes = Message<kWords>::kBytes;
  const Field& field;
  int first;  // The number of the field's first message.
  int per_row;
  Range own;

  __device__ int token(int number) const { return small_quotient(number - first, per_row); }
  __device__ int offset(int number) const {
    return (number - first - token(number) * per_row) * kBytes;
  }

  template <class Use>
  MOE_INLINE static void for_each(const Dispatch& dispatch, int item, Use use) {
#pragma unroll 1
    for (int index = 0, first = 0; index < dispatch.payload.count; ++index) {
      const Field& field = dispatch.payload.fields[index];
      int per_row = ceil_div<unsigned>(field.row_bytes, kBytes);
      int end = first + dispatch.placement.tokens * per_row;
      use(FieldMessages{field, first, per_row, Range{first, end}.part(item, work_items())});
      first = end;
    }
  }
};

template <int kWords, class Router>
MOE_INLINE void send_tokens(const Comm& comm, const Router& router,
                            const FieldMessages<kWords>& messages) {
  const Field& field = messages.field;
  int row_bytes = field.row_bytes;
  // A warp stores to one rank after another, so spare warps share a message's ranks among them.
  int shift = max(__clz(messages.own.size() - 1) - __clz(kWarps - 1), 0);
  int last_part = (1 << shift) - 1;
  // The first warps are busy with the ids.
#pragma unroll 1
  for (int i = kWarps - 1 - warp_id(); i < messages.own.size() << shift; i += kWarps) {
    int number = messages.own.begin + (i >> shift);
    int token = messages.token(number), offset = messages.offset(number);
    MessageChunk<kWords> message;
    message.load(field.tokens + token * row_bytes + offset, row_bytes - offset, Caching::kOrdinary,
                 row_bytes % 16 == 0);
    int rank = router.ranks_of(token);
    for_each_lane(
        __ballot_sync(kAllLanes, rank >= 0 && ((rank ^ i) & last_part) == 0), [&](int lane) {
          message.send(comm, __shfl_sync(kAllLanes, rank, lane), number, row_bytes - offset);
        });
  }
}

template <int kWords, class Router>
MOE_INLINE bool receive_tokens(const Comm& comm, const Router& router,
                               const FieldMessages<kWords>& messages) {
  const Field& field = messages.field;
  int row_bytes = field.row_bytes;
  auto expected = [&](int source, int number) -> ExpectedMessage {
    if (!router.arrives(source, messages.token(number))) return {};
    return {Message<kWords>::cell(comm, number, source), row_bytes - messages.offset(number)};
  };
  WarpMessages of_warp(comm, messages.own);
  auto by_index = [&](int index) { return expected(of_warp[index].peer, of_warp[index].number); };
  if (!Message<kWords>::wait_for(comm, of_warp.count(), by_index)) return false;
  of_warp.for_each([&](int source, int number) {
    ExpectedMessage arrived = expected(source, number);
    if (arrived.bytes == 0) return;
    MessageChunk<kWords> message;
    message.receive(comm, arrived);
    int row = router.rows_of(source, messages.token(number)), offset = messages.offset(number);
    for_each_lane(__ballot_sync(kAllLanes, row >= 0), [&](int lane) {
      message.store(field.rows + __shfl_sync(kAllLanes, row, lane) * field.row_bytes + offset,
                    arrived.bytes, row_bytes % 16 == 0);
    });
  });
  return true;
}

// The whole block does a work item. The router's counters must have been cleared, and its own ids
// loaded, before the block's first item, at which `has_routed` is false.
template <int kWords, class Router>
MOE_INLINE void dispatch_item(Comm& comm, const Router& router, const Dispatch& dispatch, int item,
                              bool& has_routed) {
  using Messages = FieldMessages<kWords>;
  inject_delay(comm.self(), DelayPoint::kBeforeSignal);
  if (item == 0) router.send_ids();
  inject_delay(comm.self(), DelayPoint::kAfterHandshake);
  Messages::for_each(dispatch, item,
                     [&](const Messages& messages) { send_tokens(comm, router, messages); });
  if (!has_routed && !router.route_all(comm)) return;
  has_routed = true;
  router.write_route(item);
  bool ok = true;
  Messages::for_each(dispatch, item, [&](const Messages& messages) {
    ok = ok && receive_tokens(comm, router, messages);
  });
  zero_padding(dispatch.placement.layout, dispatch.payload, item,
               [&](int group) { return router.rows_for_group(group); });
  comm.sync_ok(ok);
}

inline bool is_per_rank(const Dispatch& dispatch) {
  return dispatch.placement.layout.kind == LayoutKind::kPerRank;
}

inline RouterShape shape_for(const Dispatch& dispatch, int ranks) {
  return is_per_rank(dispatch) ? GroupRouter<true>::shape_for(dispatch, ranks)
                               : GroupRouter<false>::shape_for(dispatch, ranks);
}

template <int kWords>
int64_t count_messages(const Dispatch& dispatch) {
  int64_t messages = 0;
  for (const Field& field : dispatch.payload) messages += row_messages<kWords>(field.row_bytes);
  return messages * dispatch.placement.tokens;
}

template <int kWords>
CallBuilder dispatch_builder(const Caller& caller, const Dispatch& dispatch) {
  CallBuilder builder(caller, CallKind::kDispatch, dispatch.placement);
  builder.add_router(dispatch, shape_for(dispatch, caller.self.size).shared_bytes);
  for (const Field& field : dispatch.payload) builder.sign_rows(field.row_bytes, field.codec);
  builder.sign({kWords});
  builder.blocks = blocks_for(caller, count_messages<kWords>(dispatch));
  return builder;
}

}  // namespace moe::low_latency
