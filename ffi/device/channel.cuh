// A warp's FIFOs to and from a window of ranks, each of which has the same channel. Lane r looks
// after the window's rank r.
//
// All ranks count the same steps. In each step a rank sends at most one message to each peer, and
// both sides know whether it does and how long the message is. The step picks the FIFO's entry,
// and its number since the group began is the flag, so one copy in shared memory serves all peers.
//
// The flag starts each 128-byte line (LL128), so a reader needs no fence where lines arrive whole.
// On other links it first waits for the entry's head, which the writer releases after the message.
//
// A lone warp is slow at loops, so whatever is done for each peer is spread over the lanes.
#pragma once

#include "device/copier.cuh"
#include "device/copy.cuh"
#include "device/exchange.cuh"

namespace moe {

// Consecutive ranks, at most as many as a warp has lanes.
struct Window {
  int first;
  int size;
};

// The whole warp makes every call. After a failure none of them waits, sends or receives.
class Channel {
 public:
  // Its shared memory: `buffers` entries, and a line for the copier's barrier.
  MOE_HOST_DEVICE static int memory_bytes(int buffers) {
    return buffers * kEntryBytes + kLineBytes;
  }

  // A channel that is not `active` has no memory, and does nothing.
  __device__ Channel(const Exchange& exchange, int index, Window window, int buffers, bool active,
                     bool fenced)
      : exchange_(exchange),
        memory_(exchange.warp_memory()),
        window_(window),
        buffers_(buffers),
        active_(active),
        fenced_(fenced) {
    int peer = rank_of(has_peer() ? lane_id() : 0);
    inbox_ = &exchange.fifo_from(index, peer);
    outbox_ = &exchange.fifo_to(index, peer);
    if (active) copier_.start(reinterpret_cast<uint64_t*>(buffer(buffers)));
  }

  __device__ Copier& copier() { return copier_; }
  __device__ char* buffer(int slot) const { return memory_ + slot * kEntryBytes; }
  __device__ Fifo* inbox() const { return inbox_; }
  __device__ Fifo* outbox() const { return outbox_; }
  __device__ uint64_t flag(int step) const { return exchange_.earlier_steps() + step + 1; }
  __device__ int peers() const { return window_.size; }
  __device__ bool has_peer() const { return lane_id() < peers(); }
  __device__ int rank_of(int lane) const { return window_.first + lane; }
  // Returns -1 for a rank outside the window.
  __device__ int lane_of(int rank) const {
    return unsigned(rank - window_.first) < unsigned(peers()) ? rank - window_.first : -1;
  }
  __device__ unsigned self() const {
    int lane = lane_of(exchange_.rank());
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
      Copier::await_buffers();
      taken_ = 0;
    }
    taken_ += count;
    return taken_ - count;
  }

  // Calls `use(group, slot)` for groups of `ranks` that each fit the buffers from `slot` on.
  template <class Use>
  __device__ __forceinline__ void in_groups(unsigned ranks, Use use) {
#pragma unroll 1
    while (ranks != 0 && !failed_) {
      unsigned group = __ballot_sync(kAllLanes, among(ranks) && lanes_before(ranks) < buffers_);
      use(group, take_buffers(__popc(group)));
      ranks &= ~group;
    }
  }

  // Sends the message in buffer `slot` to all of `peers`, or if `each`, a buffer from there to
  // each.
  __device__ __forceinline__ void send(unsigned peers, int slot, bool each, int bytes, int step) {
    Lines lines(bytes);
    __syncwarp();
    uint64_t own_flag = flag(step);
    auto* words = reinterpret_cast<uint64_t*>(buffer(slot));
#pragma unroll 1
    for (int left = each ? __popc(peers) : 1; left > 0; --left, words += kEntryWords) {
      if (lines.displaces) words[lines.displaced_word] = words[lines.flag_word];
      if (lines.has_flag) words[lines.flag_word] = own_flag;
    }
    Copier::hand_over();
    exchange_.pause(Moment::kInStep);
    if constexpr (kOverNetwork) return ship(peers, slot, each, lines.bytes, step);
    // A call starts with empty FIFOs, since the call before it used the other parity.
    if (step >= kFifoDepth) await(peers, inbox_->credit, own_flag - kFifoDepth);
    if (failed_) return;
    Copier::store(peers, entry(outbox_, step), buffer(slot + (each ? lanes_before(peers) : 0)),
                  lines.bytes);
    if (fenced_) {
      Copier::await_stores();
      if (among(peers)) store_release(head(outbox_, step), own_flag);
    }
  }

  // Calls `use(group, slot)` with the messages of groups of `sources` in the buffers from `slot`
  // on, in order of rank. Every step is received once. If `own` is not null, this rank did not send
  // to itself, and its message is read from there.
  template <class Use>
  __device__ __forceinline__ void receive_groups(unsigned sources, const char* own, int bytes,
                                                 int step, Use use) {
    in_groups(sources, [&](unsigned group, int slot) {
      fetch(group, own, slot, bytes, step);
      if (!failed_) use(group, slot);
    });
    // Over a network a credit costs a message, so only the ranks that sent something get one.
    bool is_owed = kOverNetwork ? among(sources) : has_peer();
    if (step + kFifoDepth >= exchange_.call().steps || failed_ || !is_owed) return;
    // Without a release, the entries were still read first: their contents decided on this store.
    fenced_ ? exchange_.raise<Fifo>(rank_of(lane_id()), outbox_->credit, flag(step))
            : store_relaxed(outbox_->credit, flag(step));
  }

  template <class Use>
  __device__ __forceinline__ void receive(unsigned sources, const char* own, int bytes, int step,
                                          Use use) {
    receive_groups(sources, own, bytes, step, [&](unsigned group, int slot) {
      for_each_lane(group, [&](int source) { use(source, buffer(slot++)); });
    });
  }

  // Counts a failed look for something from `peer`, and fails the channel when it is time to.
  __device__ void note_miss(unsigned& misses, Stopwatch& watch, int peer, Cause if_late) {
    constexpr unsigned kMissesPerCheck = 128;
    if (++misses % kMissesPerCheck != 0) return;
    failed_ = !__all_sync(kAllLanes, exchange_.has_patience(watch, peer, if_late));
  }

  // Each of `lanes` waits for a word from its peer.
  __device__ __forceinline__ void await(unsigned lanes, uint64_t& word, uint64_t target,
                                        Cause if_late = Cause::kStalled) {
    bool ok = !among(lanes) || exchange_.await_peer(word, target, rank_of(lane_id()), if_late);
    failed_ |= !__all_sync(kAllLanes, ok);
  }

 private:
  static constexpr int kLineWords = kLineBytes / 8;
  static constexpr int kEntryWords = kEntryBytes / 8;

  // A message lies in its lines as it is, but for the words that the flags displace, which follow
  // it. Lane i looks after line i.
  struct Lines {
    int bytes;
    bool has_flag;
    bool displaces;
    int flag_word;
    int displaced_word;

    __device__ explicit Lines(unsigned message_bytes) {
      auto word_after_flags = [](unsigned index) { return index + index / (kLineWords - 1) + 1; };
      unsigned words = (message_bytes + 7) / 8, displaced = (words + kLineWords - 1) / kLineWords;
      unsigned last_word = word_after_flags(words - 1);
      bytes = (last_word / kLineWords + 1) * kLineBytes;
      flag_word = lane_id() * kLineWords;
      has_flag = flag_word < last_word;
      displaces = lane_id() < displaced;
      displaced_word = word_after_flags(words - displaced + lane_id());
    }
  };

  __device__ char* entry(Fifo* fifo, int step) const {
    return fifo->entries[exchange_.parity()][unsigned(step) % kFifoDepth];
  }

  __device__ uint64_t& head(Fifo* fifo, int step) const {
    return fifo->heads[exchange_.parity()][unsigned(step) % kFifoDepth];
  }

  // The mirror's head names the last message in an entry, whose credit frees it on both sides.
  __device__ __forceinline__ void ship(unsigned peers, int slot, bool each, int bytes, int step) {
    uint64_t last = head(outbox_, step);
    await(__ballot_sync(kAllLanes, among(peers) && last > exchange_.earlier_steps()),
          inbox_->credit, last);
    for_each_lane(failed_ ? 0 : peers, [&](int lane) {
      Fifo* fifo = shuffle_pointer(outbox_, lane);
      copy_to_each(buffer(slot), entry(fifo, step), 1, bytes, kLineBytes);
      exchange_.ship<Fifo>(rank_of(lane), entry(fifo, step), bytes, head(fifo, step), flag(step));
      slot += each;
    });
  }

  // Polls one word of each entry, which takes little bandwidth, and copies them in once that has
  // come. Lines can overtake each other, so the copy may have to be made again.
  __device__ __forceinline__ void fetch(unsigned group, const char* own, int slot, int bytes,
                                        int step) {
    Lines lines(bytes);
    char* to = buffer(slot + lanes_before(group));
    unsigned local = own ? group & self() : 0, remote = group & ~local;
    copier_.load(local, to, own, bytes);
    char* from = entry(inbox_, step);
    uint64_t wanted = flag(step);
    uint64_t& last_flag = *reinterpret_cast<uint64_t*>(from + lines.bytes - kLineBytes);
    await(remote, fenced_ ? head(inbox_, step) : last_flag, wanted);
    Copier::acquire_global();
    Stopwatch watch;
    unsigned misses = 0;
#pragma unroll 1
    do {
      copier_.load(failed_ ? 0 : remote, to, from, lines.bytes);
      copier_.await_loads();
      bool whole = true;
      auto* words = reinterpret_cast<uint64_t*>(buffer(slot));
#pragma unroll 1
      for (unsigned left = group; left != 0; left &= left - 1, words += kEntryWords) {
        if ((left & -left) == local) continue;
        uint64_t displaced = lines.displaces ? words[lines.displaced_word] : 0;
        whole &= !lines.has_flag || words[lines.flag_word] >= wanted;
        if (lines.displaces) words[lines.flag_word] = displaced;
      }
      Copier::hand_over();
      if (__all_sync(kAllLanes, whole)) return;
      note_miss(misses, watch, rank_of(first_lane(remote)), Cause::kStalled);
    } while (!failed_);
  }

  const Exchange& exchange_;
  Copier copier_;
  char* memory_;
  Fifo* inbox_;
  Fifo* outbox_;
  Window window_;
  int buffers_;
  int taken_ = 0;
  bool active_;
  bool fenced_;
  bool failed_ = false;
};

}  // namespace moe
