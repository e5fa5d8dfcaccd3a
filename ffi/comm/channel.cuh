// A channel is a warp's FIFOs to and from the same warp of other ranks (in NCCL it is a block's).
// Lane r handles rank r of a window of ranks, so a set of peers is a mask of lanes. Messages pass
// through buffers in the warp's shared memory, which are numbered by `buffer_id`.
//
// All ranks count the same steps. In each step a rank sends at most one message to each peer, and
// both sides know whether it does and how long the message is. The step picks the FIFO's entry,
// and its number since the group began is the flag, so one copy in shared memory serves all peers.
//
// The flag ends each 128-byte line (LL128), so on NVLink the writer needs no fence. On other links,
// called fenced, the reader waits for the entry's head instead, which the writer releases.
//
// A network needs larger transfers. There a peer's messages of several steps are laid end to end in
// one entry, and go as one put with one signal and one credit: a burst. Bursts are numbered within
// a call, alike on all ranks, and that number picks the entry and gives its head and credit.
#pragma once

#include <cuda/std/bit>

#include "comm/bulk_copy.cuh"
#include "comm/comm.cuh"

namespace moe {

// Consecutive ranks, at most as many as a warp has lanes.
struct Window {
  int first;
  int size;
};

// The whole warp makes every call. After a failure none of them waits, sends or receives.
class Channel {
 public:
  static constexpr bool kAlwaysFenced = Backend::kIsNetwork;
  static constexpr int kStepsPerBurst = Backend::kIsNetwork ? kBurstSteps : 1;

  // Its shared memory: `buffers` entries, and a line for the copier's barrier.
  MOE_HOST_DEVICE static int memory_bytes(int buffers) {
    return buffers * kEntryBytes + kLineBytes;
  }

  // A channel that is not `active` has no memory, and does nothing.
  __device__ Channel(const Comm& comm, int index, Window window, int buffers, bool active,
                     bool fenced)
      : comm_(comm),
        memory_(comm.warp_memory()),
        window_(window),
        buffers_(buffers),
        active_(active),
        fenced_(fenced) {
    int peer = rank_of(has_peer() ? lane_id() : 0);
    inbox_ = &comm.fifo_from(index, peer);
    outbox_ = &comm.fifo_to(index, peer);
    if (active) copier_.start(reinterpret_cast<uint64_t*>(buffer(buffers)));
  }

  __device__ BulkCopier& copier() { return copier_; }
  __device__ char* buffer(int buffer_id) const { return memory_ + buffer_id * kEntryBytes; }
  __device__ int peers() const { return window_.size; }
  __device__ bool has_peer() const { return lane_id() < peers(); }
  __device__ int rank_of(int lane) const { return window_.first + lane; }
  // Returns -1 for a rank outside the window.
  __device__ int lane_of(int rank) const {
    return unsigned(rank - window_.first) < unsigned(peers()) ? rank - window_.first : -1;
  }
  // This rank as a set of peers, which is empty if it is outside the window.
  __device__ unsigned self() const {
    int lane = lane_of(comm_.rank());
    return lane < 0 ? 0 : 1u << lane;
  }
  __device__ bool failed() const { return failed_; }
  __device__ void fail() { failed_ = true; }

  __device__ void close() {
    if (active_) copier_.stop();
  }

  // Returns the first of `count` free buffers.
  __device__ int take_buffers(int count) {
    if (taken_ + count > buffers_) {
      BulkCopier::wait_for_buffers();
      taken_ = 0;
    }
    taken_ += count;
    return taken_ - count;
  }

  // Calls `use(group, buffer_id)` for groups of `ranks` that each fit the buffers from `buffer_id`
  // on.
  template <class Use>
  MOE_INLINE void in_groups(unsigned ranks, Use use) {
#pragma unroll 1
    while (ranks != 0 && !failed_) {
      unsigned group = __ballot_sync(kAllLanes, among(ranks) && lanes_before(ranks) < buffers_);
      use(group, take_buffers(__popc(group)));
      ranks &= ~group;
    }
  }

  // Sends the message in buffer `buffer_id` to all of `peers`. With `each`, every peer has a
  // message of its own, in the buffers from `buffer_id` on. It waits until the peers' FIFOs have
  // room.
  MOE_INLINE void send(unsigned peers, int buffer_id, bool each, int bytes, int step) {
    Lines lines(bytes);
    __syncwarp();
    uint64_t own_flag = flag(step);
    auto* words = reinterpret_cast<uint64_t*>(buffer(buffer_id));
#pragma unroll 1
    for (int left = each ? __popc(peers) : 1; left > 0; --left, words += kEntryWords) {
      if (lines.displaces) words[lines.displaced_word] = words[lines.flag_word];
      if (lines.has_flag) words[lines.flag_word] = own_flag;
    }
    __syncwarp();
    inject_delay(comm_.self(), DelayPoint::kInFifoStep);
    inject_delay(comm_.self(), DelayPoint::kBeforeSignal);
    if constexpr (Backend::kIsNetwork) return add_to_burst(peers, buffer_id, each, lines.bytes);
    // A call starts with empty FIFOs, since the call before it used the other parity.
    if (step >= kFifoDepth) wait(peers, inbox_->credit, own_flag - kFifoDepth);
    if (failed_) return;
    pace(comm_.self(), Direction::kOut, rank_of(lane_id()), among(peers) * lines.bytes);
    char* own_entry = entry(outbox_, step);
    for_each_lane(peers, [&](int lane) {
      auto* to = reinterpret_cast<uint4*>(shuffle_pointer(own_entry, lane)) + lane_id();
      const auto* from = reinterpret_cast<const uint4*>(buffer(buffer_id)) + lane_id();
#pragma unroll
      for (int first = 0; first < kEntryBytes / 16; first += 32) {
        bool is_due = (first + lane_id()) * 16 < lines.bytes;
        store_lines(comm_.self(), to + first, is_due ? from[first] : uint4{}, is_due);
      }
      buffer_id += each;
    });
    __syncwarp();  // So the release covers every lane's stores.
    if (fenced_ && among(peers)) store_release(head(outbox_, step), own_flag);
  }

  // Ends a burst of at most kStepsPerBurst steps. Over a network, their messages leave only now.
  MOE_INLINE void finish_sending() {
    if constexpr (Backend::kIsNetwork) {
      for_each_lane(failed_ ? 0 : __ballot_sync(kAllLanes, sent_.bytes > 0), [&](int lane) {
        Fifo* fifo = shuffle_pointer(outbox_, lane);
        comm_.put_signal<Fifo>(rank_of(lane), burst(fifo, sent_.number),
                               __shfl_sync(kAllLanes, sent_.bytes, lane), head(fifo, sent_.number),
                               flag(sent_.number));
      });
      sent_ = {sent_.number + 1, 0};
    }
  }

  // Follows the receipt of the steps that each finish_sending() ended.
  MOE_INLINE void finish_receiving() {
    if constexpr (Backend::kIsNetwork) {
      // A credit costs a message here, so only the ranks that sent something get one.
      if (received_.bytes > 0) return_credit(received_.number);
      received_ = {received_.number + 1, 0};
    }
  }

  // Calls `use(group, buffer_id)` with the messages of groups of `sources` in the buffers from
  // `buffer_id` on, in order of rank. Every step is received once. If `own` is not null, this rank
  // did not send to itself, and its message is read from there.
  template <class Use>
  MOE_INLINE void receive_groups(unsigned sources, const char* own, int bytes, int step, Use use) {
    in_groups(sources, [&](unsigned group, int buffer_id) {
      fetch(group, own, buffer_id, bytes, step);
      if (!failed_) use(group, buffer_id);
    });
    if (!Backend::kIsNetwork && has_peer()) return_credit(step);
  }

  template <class Use>
  MOE_INLINE void receive(unsigned sources, const char* own, int bytes, int step, Use use) {
    receive_groups(sources, own, bytes, step, [&](unsigned group, int buffer_id) {
      for_each_lane(group, [&](int source) { use(source, buffer(buffer_id++)); });
    });
  }

  // A batch header tells every peer which of up to 32 choices are for it, so that both ends of each
  // FIFO know what follows. Lane i < `choices` has choice i: `row` on the peer of lane
  // `destination`, and an `extra` that all peers get. Batches are numbered within a call.
  template <class Extra>
  MOE_INLINE void send_header(int batch, int choices, int destination, int row, Extra extra) const {
    constexpr bool kIsWide = sizeof(Extra) == 8;
    uint64_t own_flag = flag(batch), bits = cuda::std::bit_cast<BitsOf<Extra>>(extra);
    BatchHeader* lane_header = &header(outbox_, batch);
    inject_delay(comm_.self(), DelayPoint::kBeforeSignal);
    pace_entries(comm_.self(), Direction::kOut, rank_of(lane_id()),
                 has_peer() * (1 + (1 + kIsWide) * choices) * sizeof(FlaggedWord));
    if (has_peer())
      store_flagged_word(comm_.self(), lane_header->signature, comm_.params().signature, own_flag);
#pragma unroll 2
    for (int peer = 0; peer < peers(); ++peer) {
      BatchHeader* to = shuffle_pointer(lane_header, peer);
      uint32_t row_there = peer == destination ? row : -1;
      if (lane_id() < choices) {
        store_flagged_word(comm_.self(), to->choices[lane_id()], bits << 32 | row_there, own_flag);
        if (kIsWide)
          store_flagged_word(comm_.self(), to->upper_halves[lane_id()], bits >> 32, own_flag);
      }
      if constexpr (Backend::kIsNetwork) {
        int bytes = kIsWide ? offsetof(BatchHeader, flag) : offsetof(BatchHeader, upper_halves);
        comm_.put_signal<Fifo>(rank_of(peer), to, bytes, to->flag, own_flag);
      }
    }
  }

  // Waits for every peer's header, and calls `use(source, row, extra)` with each, a choice to a
  // lane. The row is unchecked, and all ones for a choice that is not for this rank.
  template <class Extra, class Use>
  MOE_INLINE void receive_headers(int batch, int choices, Use use) {
    constexpr bool kIsWide = sizeof(Extra) == 8;
    constexpr int kInFlight = kIsWide ? 2 : 8;
    uint64_t wanted = flag(batch);
    BatchHeader& lane_header = header(inbox_, batch);
    Cause if_absent = batch == 0 ? Cause::kMissing : Cause::kStalled;
    if (Backend::kIsNetwork && !failed_)
      wait(__ballot_sync(kAllLanes, has_peer()), lane_header.flag, wanted, if_absent);
    // A late rank must fail too, even if all of its rows came before its peers aborted.
    int peer = rank_of(has_peer() ? lane_id() : 0);
    uint64_t aborted = batch == 0 ? load_relaxed(comm_.inbox(peer).aborted) : 0;
    Stopwatch watch;
    unsigned misses = 0;
    // A channel's FIFOs lie side by side, in order of source.
    auto* first_header = reinterpret_cast<const char*>(shuffle_pointer(&lane_header, 0));
#pragma unroll 1
    for (int first = 0; first < peers() && !failed_;) {
      int count = min(kInFlight, peers() - first);
      FlaggedWord lower[kInFlight], upper[kInFlight],
          signature = load_relaxed(lane_header.signature);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        auto* from =
            reinterpret_cast<const BatchHeader*>(first_header + (first + i) * Comm::kFifoBytes);
        bool is_due = i < count && lane_id() < choices;
        lower[i] = is_due ? load_relaxed(from->choices[lane_id()]) : FlaggedWord::of(~0u, wanted);
        upper[i] = is_due && kIsWide ? load_relaxed(from->upper_halves[lane_id()])
                                     : FlaggedWord::of(0, wanted);
      }
      // A rank that disagrees on the call may send fewer choices, but always sends its signature.
      bool whole = signature.has(wanted);
      bool differs = whole && signature.value() != comm_.params().signature;
      unsigned absent = __ballot_sync(kAllLanes, !whole);
      int late = first;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!lower[i].has(wanted) || !upper[i].has(wanted)) whole = false, late = first + i;
      }
      if (__any_sync(kAllLanes, !whole || differs)) {
        if (differs && has_peer()) comm_.fail(Cause::kMismatch, rank_of(lane_id()));
        int culprit = rank_of(absent ? first_lane(absent) : __reduce_max_sync(kAllLanes, late));
        count_miss(misses, watch, culprit, absent ? if_absent : Cause::kStalled);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= count) break;
        BitsOf<Extra> bits = uint64_t{upper[i].low} << 32 | lower[i].high;
        use(first + i, lower[i].low, cuda::std::bit_cast<Extra>(bits));
      }
      first += count;
    }
    if (__any_sync(kAllLanes, aborted != 0 && comm_.has_aborted(peer))) failed_ = true;
  }

  // The warps of a block can take turns by a counter in shared memory. One whose wait succeeds sees
  // what the warp before it wrote.
  MOE_INLINE bool wait_for_turn(int& counter, int turn) {
    auto flag = atomic<cuda::thread_scope_block>(counter);
    Stopwatch watch;
    unsigned misses = 0;
    while (__any_sync(kAllLanes, flag.load(cuda::memory_order_acquire) < turn)) {
      count_miss(misses, watch, comm_.rank(), Cause::kStalled);
      if (failed_) return false;
    }
    return true;
  }

  MOE_INLINE static void end_turn(int& counter, int turn) {
    __syncwarp();
    if (lane_id() == 0)
      atomic<cuda::thread_scope_block>(counter).store(turn + 1, cuda::memory_order_release);
  }

 private:
  static constexpr int kLineWords = kLineBytes / 8;
  static constexpr int kEntryWords = kEntryBytes / 8;

  template <class Extra>
  using BitsOf = std::conditional_t<sizeof(Extra) == 8, uint64_t, uint32_t>;

  // A flag overwrites the last word of each line. The words that it displaces are appended to the
  // message, so the rest need not move. Lane i handles line i.
  struct Lines {
    int bytes;
    bool has_flag;
    bool displaces;
    int flag_word;
    int displaced_word;

    __device__ explicit Lines(unsigned message_bytes) {
      auto word_among_flags = [](unsigned index) { return index + index / (kLineWords - 1); };
      unsigned words = (message_bytes + 7) / 8, displaced = words / kLineWords;
      unsigned count = word_among_flags(words - 1) / kLineWords + 1;
      bytes = count * kLineBytes;
      flag_word = (lane_id() + 1) * kLineWords - 1;
      has_flag = lane_id() < count;
      displaces = lane_id() < displaced;
      displaced_word = word_among_flags(words - displaced + lane_id());
    }
  };

  // The burst that is under way, and how much of it has gone to this lane's peer, or come from it.
  struct Burst {
    int number = 0;
    int bytes = 0;
  };

  __device__ uint64_t flag(int step) const { return comm_.earlier_steps() + step + 1; }

  // Batches alternate between two headers. A rank sends one only when it has read everyone's last,
  // so by then all ranks are done with the one before that.
  __device__ BatchHeader& header(Fifo* fifo, int batch) const {
    return fifo->headers[comm_.parity()][batch % 2];
  }

  __device__ char* entry(Fifo* fifo, int step) const {
    return fifo->entries[comm_.parity()][unsigned(step) % kFifoDepth];
  }

  __device__ char* burst(Fifo* fifo, int number) const {
    unsigned index = comm_.parity() * kFifoDepth + unsigned(number) % kFifoDepth;
    return reinterpret_cast<char*>(fifo + 1) + index * kBurstBytes;
  }

  __device__ uint64_t& head(Fifo* fifo, int step) const {
    return fifo->heads[comm_.parity()][unsigned(step) % kFifoDepth];
  }

  // Counts a poll of the whole warp that found nothing, and now and then checks the deadline.
  __device__ void count_miss(unsigned& misses, Stopwatch& watch, int peer, Cause if_late) {
    if (++misses % Comm::kPollsPerCheck != 0) return;
    failed_ = !__all_sync(kAllLanes, comm_.keep_waiting(watch, peer, if_late));
  }

  // Each of `lanes` waits for a flag from its peer.
  MOE_INLINE void wait(unsigned lanes, uint64_t& word, uint64_t target,
                       Cause if_late = Cause::kStalled) {
    bool ok = !among(lanes) || comm_.wait(word, target, rank_of(lane_id()), if_late);
    failed_ |= !__all_sync(kAllLanes, ok);
  }

  // A credit tells the sender that its entry is free. A relaxed one cannot overtake the reads of
  // that entry, because whether this store happens depends on what they returned.
  MOE_INLINE void return_credit(int number) const {
    if (number + kFifoDepth >= comm_.params().steps || failed_) return;
    fenced_ ? comm_.raise<Fifo>(rank_of(lane_id()), outbox_->credit, flag(number))
            : store_relaxed(outbox_->credit, flag(number));
  }

  // A burst is put together in the mirror. There an entry's head still has the flag of its last
  // burst, whose credit frees the entry both in the mirror and at the peer.
  MOE_INLINE void add_to_burst(unsigned peers, int buffer_id, bool each, int bytes) {
    uint64_t last = head(outbox_, sent_.number);
    bool needs_credit = among(peers) && sent_.bytes == 0 && last > comm_.earlier_steps();
    wait(__ballot_sync(kAllLanes, needs_credit), inbox_->credit, last);
    char* own_end = burst(outbox_, sent_.number) + sent_.bytes;
    __syncwarp();
    for_each_lane(failed_ ? 0 : peers, [&](int lane) {
      auto* staged = reinterpret_cast<uint4*>(shuffle_pointer(own_end, lane));
      for (int i = lane_id(); i < bytes / 16; i += 32)
        staged[i] = reinterpret_cast<const uint4*>(buffer(buffer_id))[i];
      buffer_id += each;
    });
    if (among(peers)) sent_.bytes += bytes;
    __syncwarp();  // The buffers are free again.
  }

  // Lines can overtake each other, so the last one's flag does not vouch for the rest. This waits
  // for the flags of all lines from each of `sources`, whose lanes give their entries.
  MOE_INLINE void wait_for_lines(unsigned sources, char* entries, const Lines& lines,
                                 uint64_t wanted) {
    constexpr int kInFlight = 8;
    Stopwatch watch;
    unsigned misses = 0;
#pragma unroll 1
    while (sources != 0 && !failed_) {
      unsigned left = sources;
      uint64_t flags[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
        auto* words = reinterpret_cast<uint64_t*>(shuffle_pointer(entries, first_lane(left)));
        flags[i] = left != 0 && lines.has_flag ? load_relaxed(words[lines.flag_word]) : wanted;
      }
      // Only the sources before the first late one are done with, so that it gets the blame.
      bool has_come = true;
#pragma unroll
      for (uint64_t flag : flags) {
        has_come &= __all_sync(kAllLanes, flag >= wanted);
        if (has_come) sources &= sources - 1;
      }
      if (!has_come) count_miss(misses, watch, rank_of(first_lane(sources)), Cause::kStalled);
    }
#if __CUDA_ARCH__ >= 900
    // This is for the bulk copy. Older GPUs fetch with loads that pass the cache, as NCCL does, and
    // their fence would wait for this warp's stores to cross the links.
    fence_acquire();
#endif
    __syncwarp();
  }

  // Waits for the messages of `group`, and only then copies them in: nothing promises that a bulk
  // copy reads a line's data no sooner than its flag.
  MOE_INLINE void fetch(unsigned group, const char* own, int buffer_id, int bytes, int step) {
    Lines lines(bytes);
    char* to = buffer(buffer_id + lanes_before(group));
    unsigned local = own ? group & self() : 0, remote = group & ~local;
    copier_.load(local, to, own, bytes);
    char* from = entry(inbox_, step);
    if constexpr (Backend::kIsNetwork) {
      from = burst(inbox_, received_.number) + received_.bytes;
      wait(remote & __ballot_sync(kAllLanes, received_.bytes == 0), head(inbox_, received_.number),
           flag(received_.number));
      if (among(remote)) received_.bytes += lines.bytes;
    } else if (fenced_) {
      wait(remote, head(inbox_, step), flag(step));
    } else {
      wait_for_lines(remote, from, lines, flag(step));
    }
    BulkCopier::fence_global();
    copier_.load(failed_ ? 0 : remote, to, from, lines.bytes);
    copier_.wait_for_loads();
    auto* words = reinterpret_cast<uint64_t*>(buffer(buffer_id));
#pragma unroll 1
    for (unsigned left = group; left != 0; left &= left - 1, words += kEntryWords) {
      if ((left & -left) != local && lines.displaces)
        words[lines.flag_word] = words[lines.displaced_word];
    }
    BulkCopier::fence_shared();
  }

  const Comm& comm_;
  BulkCopier copier_;
  char* memory_;
  Fifo* inbox_;
  Fifo* outbox_;
  Window window_;
  int buffers_;
  int taken_ = 0;
  Burst sent_;
  Burst received_;
  bool active_;
  bool fenced_;
  bool failed_ = false;
};

}  // namespace moe
