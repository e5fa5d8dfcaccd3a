// Takes a warp through its tokens, in step with the same channel of every rank. A channel is a warp
// for each window of ranks, and each of those sees only the choices and the peers in its window.
//
// Tokens go in batches of one choice per lane. A batch starts with a manifest, in which each rank
// sends all others its choices, so that both ends of every FIFO know what follows. Then comes a
// step for each piece of each token. A share's warps all wait only for the same share of other
// ranks, and shares start in order, so a call completes however few blocks are resident.
#pragma once

#include <cuda/std/bit>

#include "device/channel.cuh"
#include "kernels/call_builder.cuh"
#include "kernels/choices.cuh"

namespace moe::stream {

// How a block's work is cut up; the same on all ranks.
struct StreamShape {
  int pieces;   // Of a row.
  int spans;    // How many channels share a token's pieces.
  int groups;   // How many such sets of channels share the block's tokens.
  int windows;  // The warps of each channel.
  int buffers;  // Of each warp.
};

// Kernels for common rows also leave out fences and windows.
inline bool has_common_links(const RankView& self) { return !self.fenced && self.windows() == 1; }
// A network always takes fences, so its module has no such kernels.
constexpr bool kHasCommon = !kOverNetwork;

// `padded_bytes` is what the call may zero.
inline void choose_blocks(CallBuilder& builder, const Plan& plan, int64_t padded_bytes) {
  constexpr int64_t kPaddingPerBlock = 128 * 1024;
  int most = builder.call.self.stream_blocks;
  if (most == 0) throw std::runtime_error("the group was made without the stream transport");
  int64_t wanted = std::max<int64_t>(
      plan.tokens, plan.layout.zero_padding ? padded_bytes / kPaddingPerBlock : 0);
  builder.blocks = std::clamp<int64_t>(wanted, 1, most);
}

// Deals out the shared memory that the block has left. Each warp keeps `table_bytes` for each
// choice of each source's batch, beside its row.
inline StreamShape add_channels(CallBuilder& builder, const Plan& plan, int pieces, int table_bytes,
                                bool whole_rows) {
  constexpr int kFewestBuffers = 2;
  constexpr int kMostBuffers = 9;
  const RankView& self = builder.call.self;
  int ranks = std::min(self.size, self.window);
  int room = self.shared_bytes - builder.warp_memory_offset();
  int tables = ranks * 32 * (sizeof(int) + table_bytes);
  int warps = std::min(kWarps, room / (tables + Channel::memory_bytes(kFewestBuffers)));
  int channels = warps / self.windows();
  if (channels < 1) throw std::runtime_error("the GPU has too little shared memory for this call");
  int tokens = std::max(1, ceil_div(plan.tokens, builder.blocks));
  StreamShape shape{pieces, whole_rows ? 1 : std::clamp(channels / tokens, 1, std::max(pieces, 1))};
  shape.groups = std::min(tokens, channels / shape.spans);
  shape.windows = self.windows();
  builder.warps_with_memory = shape.groups * shape.spans * shape.windows;
  int spare = room / builder.warps_with_memory - tables - Channel::memory_bytes(0);
  shape.buffers = std::min({spare / kEntryBytes, ranks + 1, kMostBuffers});
  builder.call.warp_memory_bytes = tables + Channel::memory_bytes(shape.buffers);
  // A batch may take a step for its answers, and its manifest takes a flag.
  int warp_tokens = ceil_div(tokens, shape.groups);
  builder.call.steps =
      warp_tokens * ceil_div(pieces, shape.spans) + ceil_div(warp_tokens, 32 / plan.top_k);
  builder.sign({shape.spans, shape.groups, self.window, self.fenced});
  return shape;
}

// A piece of a token, and the step in which it travels.
struct Unit {
  int step;
  int token;
  int piece;
  bool starts_span;
  unsigned lanes;  // Those that hold the token's choices.
};

// `Extra` is what a manifest carries beside each choice: a weight or an id.
template <class Extra>
class Conveyor {
 public:
  // `extras` may be null, for ones. `is_common` promises has_common_links().
  __device__ Conveyor(const Exchange& exchange, const Plan& plan, const StreamShape& shape,
                      const void* extras, Range block_tokens, int share, bool is_common)
      : exchange_(exchange),
        plan_(plan),
        shape_(shape),
        extras_(static_cast<const Extra*>(extras)),
        batch_(plan.top_k),
        windows_(is_common ? 1 : shape.windows),
        index_(is_common ? warp_id() : small_quotient(warp_id(), windows_)),
        tokens_(own_tokens(block_tokens)),
        pieces_(Range{0, shape.pieces}.part(span(), shape.spans)),
        // One channel is always active: its manifest checks the signature and keeps ranks in step.
        active_(tokens_.size() > 0 || (share == 0 && index_ == 0)),
        channel(exchange, share * exchange.call().self.block_channels + index_,
                is_common ? Window{0, exchange.size()} : own_window(), shape.buffers, active_,
                !is_common && exchange.call().self.fenced) {}

  // Of this warp's channel in the block, and of its window in the channel.
  __device__ int index() const { return index_; }
  __device__ int window() const { return warp_id() - index_ * windows_; }
  __device__ int windows() const { return windows_; }
  // Whether this channel is the one, of those that share its tokens, that speaks for them.
  __device__ bool has_first_span() const { return span() == 0; }
  // Of each rank, in the current batch.
  __device__ int choices() const { return batch_tokens() * plan_.top_k; }

  // This lane's choice in this rank's current batch.
  __device__ Extra own_extra() const { return extra_; }
  __device__ int own_index() const { return first_token_ * plan_.top_k + lane_id(); }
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

  __device__ Arrival<Extra> arrival(int source, const Unit& unit) const {
    unsigned siblings = __shfl_sync(kAllLanes, arriving(unit.lanes), source);
    return {source,
            unit.token,
            siblings,
            own_index(),
            rows(source)[lane_id()],
            extras(source)[lane_id()]};
  }

  // Gives this lane's choice of `source` another row, or -1 for none. Its token is still received:
  // an entry must not be credited while it is being written.
  __device__ void set_row(int source, int row) {
    rows(source)[lane_id()] = row;
    unsigned lanes = __ballot_sync(kAllLanes, row >= 0);
    if (lane_id() == source) arriving_ = lanes;
  }

  // Runs all steps, and returns whether they succeeded. Every warp of the block calls it.
  //   prepare()                   once, by the whole block, before any manifest is read; may fail
  //   open()                      for each batch, once its manifests are in the tables
  //   send(unit), receive(unit)   for each unit; sending stays one ahead
  //   answer(step)                after each batch, if `answers`
  // If `kPushes`, what a rank sends depends on its own choices alone, so it waits for no manifest.
  template <bool kPushes, class Prepare, class Open, class Send, class Receive, class Answer>
  __device__ __forceinline__ bool run(Prepare prepare, Open open, Send send, Receive receive,
                                      bool answers, Answer answer) {
    static_assert(kFifoDepth >= 2);
    int step = 0, batch = 0;
    do {
      int units = this->units();
      if (active_) send_manifest(batch);
#pragma unroll 1
      for (int turn = 0; turn <= max(units, 1); ++turn) {
        if (kPushes && turn < units && !channel.failed()) send(unit(step, turn));
        if (turn == (kPushes ? 1 : 0)) {
          if (batch == 0 && !prepare()) channel.fail();
          if (active_) read_manifests(batch);
          if (active_ && !channel.failed()) open();
          __syncwarp();
        }
        if (!kPushes && turn < units && !channel.failed()) send(unit(step, turn));
        if (turn > 0 && turn <= units && !channel.failed()) receive(unit(step, turn - 1));
      }
      step += units;
      if (answers && active_ && !channel.failed()) answer(step++);
      first_token_ += batch_.tokens;
      ++batch;
    } while (first_token_ < tokens_.end && !channel.failed());
    channel.close();
    return !channel.failed();
  }

 private:
  static constexpr bool kWideExtra = sizeof(Extra) == 8;
  static constexpr int kManifestsInFlight = kWideExtra ? 2 : 8;
  using ExtraBits = std::conditional_t<kWideExtra, uint64_t, uint32_t>;

  __device__ int group() const { return small_quotient(index_, shape_.spans); }
  __device__ int span() const { return index_ - group() * shape_.spans; }

  __device__ Range own_tokens(Range block_tokens) const {
    return group() < shape_.groups ? block_tokens.part(group(), shape_.groups) : Range{0, 0};
  }

  __device__ Window own_window() const {
    int width = exchange_.call().self.window, first = window() * width;
    return {first, min(width, exchange_.size() - first)};
  }

  __device__ int batch_tokens() const { return min(batch_.tokens, tokens_.end - first_token_); }
  __device__ int units() const { return batch_tokens() * pieces_.size(); }

  __device__ Unit unit(int first_step, int index) const {
    int token = quotient(index, pieces_.size()), piece = index - token * pieces_.size();
    return {first_step + index, first_token_ + token, pieces_.begin + piece, piece == 0,
            TokenBatch::lanes_of(token, plan_.top_k)};
  }

  // Two take turns. A rank that sends one has read everyone's last, so all are done with the other.
  __device__ Manifest& manifest(Fifo* fifo, int batch) const {
    return fifo->manifests[exchange_.parity()][batch % 2];
  }

  __device__ __forceinline__ void send_manifest(int batch) {
    bool holds_choice = lane_id() < choices();
    Choice choice;
    extra_ = 1;
    if (holds_choice) {
      choice = {plan_.ranks[own_index()], plan_.rows[own_index()]};
      if (extras_) extra_ = extras_[own_index()];
    }
    uint64_t flag = channel.flag(batch);
    Manifest* own_peer = &manifest(channel.outbox(), batch);
    if (channel.has_peer()) store_note(own_peer->signature, exchange_.call().signature, flag);
    destination_ = choice.moves(plan_, exchange_.size()) ? channel.lane_of(choice.rank) : -1;
    uint64_t bits = cuda::std::bit_cast<ExtraBits>(extra_);
#pragma unroll 2
    for (int peer = 0; peer < channel.peers(); ++peer) {
      Manifest* to = shuffle_pointer(own_peer, peer);
      uint32_t row = peer == destination_ ? choice.row : -1;
      if (holds_choice) store_note(to->choices[lane_id()], bits << 32 | row, flag);
      if (holds_choice && kWideExtra) store_note(to->upper_halves[lane_id()], bits >> 32, flag);
      if constexpr (kOverNetwork) {
        int bytes = kWideExtra ? offsetof(Manifest, head) : offsetof(Manifest, upper_halves);
        exchange_.ship<Fifo>(channel.rank_of(peer), to, bytes, to->head, flag);
      }
    }
  }

  __device__ __forceinline__ void read_manifests(int batch) {
    uint64_t flag = channel.flag(batch);
    Cause if_absent = batch == 0 ? Cause::kMissing : Cause::kStalled;
    if (kOverNetwork && !channel.failed()) {
      channel.await(__ballot_sync(kAllLanes, channel.has_peer()),
                    manifest(channel.inbox(), batch).head, flag, if_absent);
    }
    // A late rank fails even if all its rows came before its peers gave up.
    int peer = channel.rank_of(channel.has_peer() ? lane_id() : 0);
    uint64_t quit = batch == 0 ? load_relaxed(exchange_.from(peer).quit) : 0;
    Stopwatch watch;
    unsigned misses = 0;
    arriving_ = 0;
    // A channel's FIFOs lie side by side, in order of source.
    auto* first_manifest =
        reinterpret_cast<const char*>(shuffle_pointer(&manifest(channel.inbox(), batch), 0));
#pragma unroll 1
    for (int first = 0; first < channel.peers() && !channel.failed();) {
      int count = min(kManifestsInFlight, channel.peers() - first);
      Note notes[kManifestsInFlight], upper[kManifestsInFlight];
      Note signature = load_note(manifest(channel.inbox(), batch).signature);
#pragma unroll
      for (int i = 0; i < kManifestsInFlight; ++i) {
        auto* from = reinterpret_cast<const Manifest*>(first_manifest + (first + i) * sizeof(Fifo));
        bool is_due = i < count && lane_id() < choices();
        notes[i] = is_due ? load_note(from->choices[lane_id()]) : Note{~uint32_t{0}, flag};
        upper[i] = is_due && kWideExtra ? load_note(from->upper_halves[lane_id()]) : Note{0, flag};
      }
      // A rank that disagrees on the call may send fewer choices, or none, but never no signature.
      bool whole = signature.flag >= flag,
           differs = whole && signature.value != exchange_.call().signature;
      unsigned absent = __ballot_sync(kAllLanes, !whole);
      int late = first;
#pragma unroll
      for (int i = 0; i < kManifestsInFlight; ++i) {
        if (notes[i].flag < flag || upper[i].flag < flag) whole = false, late = first + i;
      }
      if (__any_sync(kAllLanes, !whole || differs)) {
        if (differs && channel.has_peer())
          exchange_.fail(Cause::kMismatch, channel.rank_of(lane_id()));
        channel.note_miss(
            misses, watch,
            channel.rank_of(absent ? first_lane(absent) : __reduce_max_sync(kAllLanes, late)),
            absent ? if_absent : Cause::kStalled);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kManifestsInFlight; ++i) {
        if (i >= count) break;
        extras(first + i)[lane_id()] =
            cuda::std::bit_cast<Extra>(ExtraBits(upper[i].value << 32 | notes[i].value >> 32));
        uint32_t row = notes[i].value;
        set_row(first + i, row < plan_.layout.rows ? int(row) : -1);
      }
      first += count;
    }
    if (__any_sync(kAllLanes, quit != 0 && exchange_.adopt_quit(peer))) channel.fail();
    announced_ = arriving_;
    __syncwarp();
  }

  const Exchange& exchange_;
  const Plan& plan_;
  const StreamShape& shape_;
  const Extra* extras_;
  TokenBatch batch_;
  int windows_;
  int index_;
  Range tokens_;
  Range pieces_;
  bool active_;
  int first_token_ = tokens_.begin;
  int destination_;
  Extra extra_;
  unsigned announced_;
  unsigned arriving_;

 public:
  Channel channel;
};

}  // namespace moe::stream
