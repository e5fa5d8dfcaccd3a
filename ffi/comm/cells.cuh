// The messages of the low-latency algorithm. They go to fixed places in the receiver's workspace
// and carry their own flags, so a rank may send them as its kernel starts, with no handshake and no
// fence. A peer that is a call ahead uses the other parity's places.
//
// A header goes to every rank, as flagged words. Rows go to cells, as 128-byte lines that each end
// with the epoch, like those of NCCL's LL128. On a fenced link, a fence parts the rest from the
// flags.
#pragma once

#include <cuda/std/bit>

#include "comm/comm.cuh"

namespace moe {

// The whole block sends every rank the call's signature, and `word(peer, index)` for each index.
template <class Word>
MOE_INLINE void send_headers(const Comm& comm, int words, Word word) {
#pragma unroll 1
  for (int i = threadIdx.x; i < (1 + words) * comm.size(); i += kThreads) {
    int peer = small_quotient(i, 1 + words), index = i - peer * (1 + words);
    HandshakeMessage& message = comm.handshake_to(peer);
    comm.send_word(index < words ? message.body[index] : message.signature(),
                   index < words ? word(peer, index) : comm.params().signature);
  }
}

// The whole block waits for every rank's signature and for `words` of its header, and calls
// `use(source, index, word)` with each of those. It ends in a block barrier, and returns whether
// the call can go on. The words mean nothing if it cannot.
template <class Use>
MOE_INLINE bool wait_for_headers(Comm& comm, Range words, Use use) {
  // A late rank must fail too, even if all of its rows came before its peers aborted.
  static_assert(kMaxRanks <= kThreads);
  int peer = kMaxRanks - 1 - threadIdx.x;
  bool has_peer = unsigned(peer) < comm.size();
  uint64_t aborted = has_peer ? load_relaxed(comm.inbox(peer).aborted) : 0;
  bool ok = true;
#pragma unroll 1
  for (int i = threadIdx.x; ok && i < (1 + words.size()) * comm.size(); i += kThreads) {
    // Signatures come first, since a rank that disagrees on the call may never send the words.
    int position = small_quotient(i, comm.size()), source = i - position * comm.size();
    int index = words.begin + position - 1;
    HandshakeMessage& message = comm.handshake_from(source);
    const FlaggedWord& from = position == 0 ? message.signature() : message.body[index];
    FlaggedWord word;
    auto has_come = [&] { return (word = load_relaxed(from)).has(Comm::epoch()); };
    ok = comm.poll(has_come, [&] { return source; }, Cause::kMissing);
    if (position != 0) {
      use(source, index, word.value());
    } else if (ok && word.value() != comm.params().signature) {
      ok = comm.fail(Cause::kMismatch, source);
    }
  }
  ok = comm.sync_ok(ok && !(aborted != 0 && comm.has_aborted(peer)));
  // Any earlier, the next kernel could take the SMs that a peer on the same GPU still needs.
  allow_next_launch();
  return ok;
}

// A message that this rank waits for, and the cell that it comes to.
struct ExpectedMessage {
  int cell = 0;
  int bytes = 0;  // What is left of the row, which may be more than a message holds. 0 for none.
};

// One message as a warp holds it: `kWords` words of 16 bytes in each lane. Eight lanes make a line,
// and the last of them holds its flag. Only the lines with some of the message's `bytes` travel.
template <int kWords>
struct Message {
  static constexpr int kLanesPerLine = kLineBytes / sizeof(uint4);
  static constexpr int kLinesPerWord = 32 / kLanesPerLine;
  static constexpr int kLineDataBytes = kLineBytes - sizeof(uint4);
  static constexpr int kBytes = kWords * kLinesPerWord * kLineDataBytes;
  static constexpr int kCellBytes = kWords * kLinesPerWord * kLineBytes;
  uint4 words[kWords];

  __device__ static bool is_flag_lane() { return lane_id() % kLanesPerLine == kLanesPerLine - 1; }
  __device__ static int line_offset(int word) {
    return (word * kLinesPerWord + lane_id() / kLanesPerLine) * kLineDataBytes;
  }
  // Where this lane's word lies among the message's bytes, unless it is a flag.
  __device__ static int offset(int word) {
    return line_offset(word) + lane_id() % kLanesPerLine * 16;
  }

  // Each source has a cell of each `number` on every rank.
  __device__ static int cell(const Comm& comm, int number, int source) {
    return number * comm.size() + source;
  }

  // The whole warp makes the rest of the calls.

  MOE_INLINE void send(const Comm& comm, int peer, int number, int bytes) const {
    uint4* to = first_word(comm, peer, cell(comm, number, comm.rank()));
    pace(comm.self(), Direction::kOut, peer,
         (lane_id() == 0) * ceil_div(min(bytes, kBytes), kLineDataBytes) * kLineBytes);
    bool is_fenced = comm.self().fenced;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint4 word = words[i];
      if (is_flag_lane()) word = flag_word();
      store_lines(comm.self(), to + i * 32, word,
                  line_offset(i) < bytes && !(is_fenced && is_flag_lane()));
    }
    if (!is_fenced) return;
    __syncwarp();
    fence_release();
#pragma unroll 1
    for (int i = 0; i < kWords; ++i) {
      if (is_flag_lane() && line_offset(i) < bytes) store_relaxed(to[i * 32], flag_word());
    }
  }

  // Waits for the flags of so many messages, several at a time: a lane polls kWords lines of one.
  // Lanes call `expected(index)` with different indices, so it must not use warp collectives.
  template <class Describe>
  MOE_INLINE static bool wait_for(const Comm& comm, int messages, Describe expected) {
#pragma unroll 1
    for (int first = 0; first < messages; first += 32 / kLinesPerWord) {
      int index = first + lane_id() / kLinesPerWord;
      ExpectedMessage own = index < messages ? expected(index) : ExpectedMessage{};
      char* lines = comm.cells(comm.rank()) + own.cell * kCellBytes;
      auto has_come = [&] {
        uint64_t oldest = Comm::epoch();
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          int line = i * kLinesPerWord + lane_id() % kLinesPerWord;
          auto* end = reinterpret_cast<uint64_t*>(lines + (line + 1) * kLineBytes);
          if (line * kLineDataBytes < own.bytes) oldest = min(oldest, load_relaxed(end[-1]));
        }
        return oldest == Comm::epoch();
      };
      if (!comm.poll_together(has_come, [&] { return own.cell % comm.size(); })) return false;
    }
    if (comm.self().fenced) fence_acquire();
    __syncwarp();  // As in NCCL's LL128, only this orders the lanes' next loads after the flags.
    return true;
  }

  // Only after wait_for: nothing promises that one load reads a line's data no sooner than its
  // flag.
  MOE_INLINE void receive(const Comm& comm, ExpectedMessage message) {
    const uint4* from = first_word(comm, comm.rank(), message.cell);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = line_offset(i) < message.bytes ? load_relaxed(from[i * 32]) : uint4{};
  }

 private:
  __device__ static uint4 flag_word() {
    return cuda::std::bit_cast<uint4>(ulonglong2{0, Comm::epoch()});
  }
  __device__ static uint4* first_word(const Comm& comm, int owner, int cell) {
    return reinterpret_cast<uint4*>(comm.cells(owner) + cell * kCellBytes) + lane_id();
  }
};

}  // namespace moe
