// The FIFO pipeline, behind the `stream` and `nvshmem` transports. No rank touches another's XLA
// buffers: each warp moves its tokens through a Channel, in step with the same warp of every rank.
//
// Tokens go in batches of one choice per lane. A batch starts with a header from each rank to all
// others, and then comes a step for each chunk of each token. A work item's warps wait only for the
// same item of other ranks, and items start in order, so a call completes however few blocks are
// resident. Past 32 ranks a channel has a warp for each window of ranks, which sees only the
// choices and the peers in that window.
#pragma once

#include "algos/call_builder.cuh"
#include "comm/channel.cuh"
#include "route/choices.cuh"

namespace moe::stream {

// How a block's work is cut up; the same on all ranks.
struct PipelineShape {
  int chunks;   // How many messages a row is cut into.
  int spans;    // How many channels share a token's chunks.
  int groups;   // How many such sets of channels share the block's tokens.
  int windows;  // The warps of each channel.
  int buffers;  // How many messages fit each warp's shared memory.
};

// The fast path also leaves out fences and windows, so a module that always fences has none.
inline bool links_suit_fast_path(const RankView& self) {
  return !self.fenced && self.windows() == 1;
}
constexpr bool kHasFastPath = !Channel::kAlwaysFenced;

// Chooses the number of blocks. `padded_bytes` is what the call may have to zero.
inline CallBuilder start_call(const Caller& caller, CallKind kind, const Placement& placement,
                              int64_t padded_bytes) {
  constexpr int64_t kPaddingPerBlock = 128 * 1024;
  CallBuilder builder(caller, kind, placement);
  int most = caller.self.fifo_blocks;
  if (most == 0) throw std::runtime_error("the group was made without the stream transport");
  int64_t wanted = std::max<int64_t>(
      placement.tokens, placement.layout.zero_padding ? padded_bytes / kPaddingPerBlock : 0);
  builder.blocks = std::clamp<int64_t>(wanted, 1, most);
  return builder;
}

// Divides up the shared memory that the block has left. Each warp keeps `table_bytes` for each
// choice of each source's batch, beside its row.
inline PipelineShape add_channels(CallBuilder& builder, const Placement& placement, int chunks,
                                  int table_bytes, bool whole_rows) {
  constexpr int kFewestBuffers = 2, kMostBuffers = 9;
  const RankView& self = builder.comm.self;
  int ranks = std::min(self.size, self.window);
  int room = self.shared_bytes - builder.warp_memory_offset();
  int tables = ranks * 32 * (sizeof(int) + table_bytes);
  int warps = std::min(kWarps, room / (tables + Channel::memory_bytes(kFewestBuffers)));
  int channels = warps / self.windows();
  if (channels < 1) throw std::runtime_error("the GPU has too little shared memory for this call");
  int tokens = std::max(1, ceil_div(placement.tokens, builder.blocks));
  int spans = whole_rows ? 1 : std::clamp(channels / tokens, 1, std::max(chunks, 1));
  PipelineShape shape{chunks, spans, std::min(tokens, channels / spans), self.windows()};
  builder.warps_with_memory = shape.groups * shape.spans * shape.windows;
  int spare = room / builder.warps_with_memory - tables - Channel::memory_bytes(0);
  shape.buffers = std::min({spare / kEntryBytes, ranks + 1, kMostBuffers});
  builder.comm.warp_memory_bytes = tables + Channel::memory_bytes(shape.buffers);
  // A batch may take one more step for run()'s answer(), and its header needs a step's flag.
  int warp_tokens = ceil_div(tokens, shape.groups);
  builder.comm.steps =
      warp_tokens * ceil_div(chunks, shape.spans) + ceil_div(warp_tokens, 32 / placement.top_k);
  builder.sign({shape.spans, shape.groups, self.window, self.fenced});
  return shape;
}

// A step moves one chunk of one token. All ranks are at the same chunk and token of their own.
struct Step {
  int number;
  int token;
  int chunk;
  bool starts_span;
  unsigned lanes;  // Those that hold the token's choices.
};

// `Extra` is what a header carries beside each choice: a weight or an id.
template <class Extra>
class Pipeline {
 public:
  // `extras` may be null, for ones. `is_fast_path` promises links_suit_fast_path().
  __device__ Pipeline(const Comm& comm, const Placement& placement, const PipelineShape& shape,
                      const void* extras, Range block_tokens, int item, bool is_fast_path)
      : comm_(comm),
        placement_(placement),
        shape_(shape),
        extras_(static_cast<const Extra*>(extras)),
        batch_(placement.top_k),
        windows_(is_fast_path ? 1 : shape.windows),
        index_(is_fast_path ? warp_id() : small_quotient(warp_id(), windows_)),
        tokens_(own_tokens(block_tokens)),
        chunks_(Range{0, shape.chunks}.part(span(), shape.spans)),
        // One channel is always active: its header checks the signature and keeps ranks in step.
        active_(tokens_.size() > 0 || (item == 0 && index_ == 0)),
        channel(comm, item * comm.self().block_channels + index_,
                is_fast_path ? Window{0, comm.size()} : own_window(), shape.buffers, active_,
                !is_fast_path && comm.self().fenced) {}

  // The index of this warp's channel in the block, and that of its window in the channel.
  __device__ int index() const { return index_; }
  __device__ int window() const { return warp_id() - index_ * windows_; }
  __device__ int windows() const { return windows_; }
  // Of the channels that share a token, the one with its first span does what is done once for it.
  __device__ bool has_first_span() const { return span() == 0; }
  // How many choices each rank has in the current batch.
  __device__ int choices() const { return batch_tokens() * placement_.top_k; }

  // This lane's choice in this rank's current batch.
  __device__ Extra own_extra() const { return extra_; }
  __device__ int own_index() const { return first_token_ * placement_.top_k + lane_id(); }
  __device__ unsigned lanes_going_to(int rank) const {
    return __ballot_sync(kAllLanes, destination_ == rank);
  }

  // The ranks that this rank's choices in `lanes` go to, and the ranks whose choices come here.
  __device__ unsigned destinations(unsigned lanes) const {
    return __reduce_or_sync(kAllLanes, among(lanes) && destination_ >= 0 ? 1u << destination_ : 0);
  }
  __device__ unsigned sources(unsigned lanes) const {
    return __ballot_sync(kAllLanes, announced_ & lanes);
  }

  // In lane s: which of `lanes` hold choices of rank s that come here.
  __device__ unsigned arriving(unsigned lanes) const { return arriving_ & lanes; }
  // A value for each choice of each source's batch: its row here or -1, its extra, and one spare.
  __device__ int* rows(int source) const {
    return reinterpret_cast<int*>(channel.buffer(0) + Channel::memory_bytes(shape_.buffers)) +
           source * 32;
  }
  __device__ Extra* extras(int source) const {
    return reinterpret_cast<Extra*>(rows(channel.peers())) + source * 32;
  }
  __device__ Extra* spares(int source) const { return extras(channel.peers() + source); }

  __device__ Arrival<Extra> arrival(int source, const Step& step) const {
    unsigned duplicates = __shfl_sync(kAllLanes, arriving(step.lanes), source);
    int row = rows(source)[lane_id()];
    return {source, step.token, duplicates, own_index(), row, extras(source)[lane_id()]};
  }

  // Gives this lane's choice of `source` another row, or -1 to drop it. A dropped token is still
  // received, because the sender must not get a credit for an entry that it is still writing.
  __device__ void set_row(int source, int row) {
    rows(source)[lane_id()] = row;
    unsigned lanes = __ballot_sync(kAllLanes, row >= 0);
    if (lane_id() == source) arriving_ = lanes;
  }

  // Runs all steps, and returns whether they succeeded. Every warp of the block calls it.
  //   prepare()                  once, by the whole block, before any header is read; may fail
  //   on_headers()               for each batch, once its headers are in rows() and extras()
  //   send(step), receive(step)  for each step; sending stays one burst of steps ahead
  //   answer(step number)        after each batch, if `answers`, in a step of its own
  // If `kPushes`, what a rank sends depends on its own choices alone, so its first message leaves
  // before it waits for the headers.
  template <bool kPushes, class Prepare, class OnHeaders, class Send, class Receive,
            class Answer = DoNothing>
  MOE_INLINE bool run(Prepare prepare, OnHeaders on_headers, Send send, Receive receive,
                      bool answers = false, Answer answer = {}) {
    static_assert(kFifoDepth >= 2);
    constexpr int kBurst = Channel::kStepsPerBurst;
    int first = 0, batch = 0;
    do {
      int steps = batch_tokens() * chunks_.size();
      int lead = max(1, min(kBurst, steps));
      auto ends_burst = [&](int index) { return (index + 1) % kBurst == 0 || index + 1 == steps; };
      auto send_step = [&](int index) {
        send(step(first, index));
        if (ends_burst(index)) channel.finish_sending();
      };
      if (active_) send_header(batch);
#pragma unroll 1
      for (int turn = 0; turn < max(steps, 1) + lead; ++turn) {
        if (kPushes && turn < steps && !channel.failed()) send_step(turn);
        if (turn == (kPushes ? 1 : 0)) {
          if (batch == 0 && !prepare()) channel.fail();
          if (active_) receive_headers(batch);
          if (active_ && !channel.failed()) on_headers();
          __syncwarp();
        }
        if (!kPushes && turn < steps && !channel.failed()) send_step(turn);
        if (turn >= lead && turn - lead < steps && !channel.failed()) {
          receive(step(first, turn - lead));
          if (ends_burst(turn - lead)) channel.finish_receiving();
        }
      }
      first += steps;
      if (answers && active_ && !channel.failed()) answer(first++);
      first_token_ += batch_.tokens;
      ++batch;
    } while (first_token_ < tokens_.end && !channel.failed());
    channel.close();
    return !channel.failed();
  }

 private:
  __device__ int group() const { return small_quotient(index_, shape_.spans); }
  __device__ int span() const { return index_ - group() * shape_.spans; }

  __device__ Range own_tokens(Range block_tokens) const {
    return group() < shape_.groups ? block_tokens.part(group(), shape_.groups) : Range{0, 0};
  }

  __device__ Window own_window() const {
    int width = comm_.self().window, first = window() * width;
    return {first, min(width, comm_.size() - first)};
  }

  __device__ int batch_tokens() const { return min(batch_.tokens, tokens_.end - first_token_); }

  __device__ Step step(int first_step, int index) const {
    int token = quotient(index, chunks_.size()), chunk = index - token * chunks_.size();
    return {first_step + index, first_token_ + token, chunks_.begin + chunk, chunk == 0,
            TokenBatch::lanes_of(token, placement_.top_k)};
  }

  MOE_INLINE void send_header(int batch) {
    Choice choice;
    extra_ = 1;
    if (lane_id() < choices()) {
      choice = {placement_.ranks[own_index()], placement_.rows[own_index()]};
      if (extras_) extra_ = extras_[own_index()];
    }
    destination_ = choice.moves(placement_, comm_.size()) ? channel.lane_of(choice.rank) : -1;
    channel.send_header(batch, choices(), destination_, choice.row, extra_);
  }

  MOE_INLINE void receive_headers(int batch) {
    arriving_ = 0;
    channel.receive_headers<Extra>(batch, choices(), [&](int source, uint32_t row, Extra extra) {
      extras(source)[lane_id()] = extra;
      set_row(source, row < placement_.layout.rows ? int(row) : -1);
    });
    announced_ = arriving_;
    __syncwarp();
  }

  const Comm& comm_;
  const Placement& placement_;
  const PipelineShape& shape_;
  const Extra* extras_;
  TokenBatch batch_;
  int windows_;
  int index_;
  Range tokens_;
  Range chunks_;
  bool active_;
  int first_token_ = tokens_.begin;
  int destination_;  // The lane of the peer that this lane's choice goes to, or -1.
  Extra extra_;
  unsigned announced_;  // As arriving() was before any set_row() dropped a choice.
  unsigned arriving_;

 public:
  Channel channel;
};

}  // namespace moe::stream
