// The workspace is memory on each rank that all peers can write to, with its mailboxes, FIFOs
// and cells.
//
// A flag is a 64-bit word that only grows, mostly to an epoch: the number of a call, counted alike
// on all ranks. So flags are never cleared, and waits compare them with >=. Each lies in its
// reader's memory, so polling crosses no link. No rank ends a call before all have begun it, so a
// peer is at most one call ahead. What it could overwrite exists twice, for each parity of epoch.
// Small values, such as counts, travel together with their flag, in a FlaggedWord.
#pragma once

#include "base/constants.h"

namespace moe {

constexpr int kMaxBlocks = 256;
constexpr int kMaxPhases = 4;
constexpr int kMaxSharedBuffers = kMaxFields + 3;
// A count for each expert and each rank, and a line for the rest.
constexpr int kMaxCounts = kMaxExperts + kMaxRanks + 32;

// Higher values name the collectives that are built on these calls: see runtime/error_message.h.
enum class CallKind : uint8_t {
  kNone,
  kDispatch,
  kRedispatch,
  kWeightedRedispatch,
  kCombine,
  kLending
};
enum class Cause : uint8_t {
  kNone,
  kMissing,
  kStalled,
  kMismatch,
  kWrongMesh,
  kClosed,
  kRefused,
  kOverflow
};

// Why a group failed, in one word so that it can be published atomically. Zero means healthy.
struct Status {
  uint64_t word;

  MOE_HOST_DEVICE static Status of(uint64_t epoch, CallKind call, Cause cause, int culprit) {
    return {epoch << 16 | uint64_t(culprit) << 8 | uint64_t(call) << 4 | uint64_t(cause)};
  }
  MOE_HOST_DEVICE uint64_t epoch() const { return word >> 16; }
  MOE_HOST_DEVICE int culprit() const { return word >> 8 & 0xff; }
  MOE_HOST_DEVICE CallKind call() const { return CallKind(word >> 4 & 0xf); }
  MOE_HOST_DEVICE Cause cause() const { return Cause(word & 0xf); }
};

// Eight bytes that carry their own flag, like a line of NCCL's LL protocol. A link is only sure to
// keep 8 bytes whole, so each half of the word has four bytes of the value and a tag of its own.
//
// Tags wrap, so they are compared for equality. That is safe because no writer gets ahead of a
// word's reader. The two tags together stand for all 64 bits of the flag.
struct alignas(16) FlaggedWord {
  uint32_t low;
  uint32_t low_tag;
  uint32_t high;
  uint32_t high_tag;

  MOE_HOST_DEVICE static FlaggedWord of(uint64_t value, uint64_t flag) {
    // Flags start near 2^32, and the first ones must not have the tags of cleared memory.
    uint32_t tag = uint32_t(flag) ^ 0x80000000;
    return {uint32_t(value), tag, uint32_t(value >> 32), tag + uint32_t(flag >> 32)};
  }
  MOE_HOST_DEVICE bool has(uint64_t flag) const {
    FlaggedWord due = of(0, flag);
    return low_tag == due.low_tag && high_tag == due.high_tag;
  }
  MOE_HOST_DEVICE uint64_t value() const { return uint64_t{high} << 32 | low; }
};

// What a rank tells each peer as it enters a call.
struct HandshakeMessage {
  // The call's signature, and then each shared buffer's offset from the start of XLA's pool.
  FlaggedWord words[1 + kMaxSharedBuffers];
  FlaggedWord token_count;  // In a PerRank dispatch: the writer's tokens for the reader.
  // In a dispatch: the writer's choices of each expert, in pairs. In a low-latency call: its
  // header.
  FlaggedWord body[kMaxBodyWords];

  MOE_HOST_DEVICE FlaggedWord& signature() { return words[0]; }
};

// What one rank, the writer, has told another, the reader.
struct alignas(128) Mailbox {
  uint64_t handshake_flags[2];  // Only over a network, which may tear a FlaggedWord.
  uint64_t write_intent;  // The last epoch in which the writer meant to write to peers' buffers.
  uint64_t aborted;       // The writer's Status, once it has stopped touching peers' buffers.
  uint64_t heartbeat;
  HandshakeMessage handshakes[2];
  // The barrier flag of each work item of each phase. An item's phases may run on different blocks,
  // whose stores to one word would have no order.
  alignas(128) uint64_t progress[kMaxPhases][kMaxBlocks];
  // What each work item tells the same item of the reader. The writer needs the reader's handshake
  // first, so it cannot be a call ahead.
  FlaggedWord steps_produced[kMaxBlocks];  // See comm/steps.cuh.
  FlaggedWord item_tokens[kMaxBlocks];  // How many of its tokens a dispatch by expert sends there.
};

// A message is cut into lines that each end with a flag, as in NCCL's LL128.
constexpr int kLineBytes = 128;
constexpr int kMaxMessageBytes = 2048;
constexpr int kEntryBytes = 18 * kLineBytes;
constexpr int kFifoDepth = 3;
// Over a network the messages of this many steps go in one put, a burst, which takes one entry.
constexpr int kBurstSteps = 16;
constexpr int kBurstBytes = kBurstSteps * kEntryBytes;
// A warp that uses FIFOs gives each peer a lane, so it serves a window of at most this many ranks.
constexpr int kWindowRanks = 32;

// What a rank says about a batch of up to 32 of its choices, before their rows move.
struct BatchHeader {
  FlaggedWord signature;
  FlaggedWord choices[32];       // Low half: a row on the reader or -1. High: a weight or an id.
  FlaggedWord upper_halves[32];  // Of float64 weights.
  uint64_t flag;                 // Only over a network.
};

// What one warp of the writer has sent to the same warp of the reader. First indices are parities.
struct alignas(kLineBytes) Fifo {
  char entries[2][kFifoDepth][kEntryBytes];
  BatchHeader headers[2][2];
  uint64_t heads[2][kFifoDepth];  // Set after a whole message on fenced links, like NCCL's tail.
  uint64_t credit;  // The last step that the writer received from the reader, like NCCL's head.
};

// Over a network, each Fifo is followed by its entries for bursts.
MOE_HOST_DEVICE constexpr size_t fifo_bytes(bool networked) {
  return sizeof(Fifo) + networked * 2 * kFifoDepth * kBurstBytes;
}

// A rank's memory, at the addresses under which this device sees it.
struct alignas(16) Peer {
  Mailbox* workspace;  // Over a network, this rank's own mirror stands in for every other's.
  union {
    char* pool;  // The start of XLA's memory pool, from which shared buffers' offsets count.
    int pe;      // NVSHMEM's number for the rank.
  };
};

// That leaves 48 bits for the epoch, which last for decades of calls back to back.
constexpr int kTicketBits = 16;
// Epochs and steps start here, so that every test would meet a counter that wraps at 32 bits.
constexpr uint64_t kFirstCount = (uint64_t{1} << 32) - 64;

// For how long any of a rank's threads have waited for one peer: see comm/wait_totals.cuh.
struct WaitTotal {
  uint64_t ns;
  uint64_t counted_until;  // By the GPU's clock.
};

// The part of a rank's state that outlives its workspace: a replayed graph finds the rest here.
struct Control {
  uint64_t tickets;  // The epoch, above the number of work items that its kernel has drawn.
  alignas(128) uint64_t status;
  uint64_t heartbeat;   // The last that was sent.
  uint64_t steps;       // How many steps of every FIFO earlier calls have used up.
  uint64_t timeout_ns;  // A copy of the host's, which waits renew now and then.
  Peer peers[kMaxRanks];
  // The tasks that warps have drawn, by parity and field. A call clears the next one's counters.
  alignas(128) int32_t tasks_drawn[2][kMaxFields];
  alignas(128) WaitTotal waits[kMaxRanks];
};

// What kernels and the host tell each other. It lies in pinned memory, so the host needs no help
// from the driver to reach it, and can do so while a kernel is stuck or after a trap.
struct HostReport {
  uint64_t status;
  uint64_t has_trapped;
  uint64_t has_test_pattern;  // The answer of the last test of a link.
  uint64_t next_epoch;        // That of the first call that has not ended.
  uint64_t waited_ns[kMaxRanks];
  // The host writes these two. Waits for a rank's own kernels must outlast any wait for a peer that
  // those may be in, so they go by the longest timeout that the group has had.
  alignas(128) uint64_t timeout_ns;
  uint64_t longest_timeout_ns;
};

struct InjectedDelays {
  uint32_t points;  // A bit for each DelayPoint.
  uint32_t random_ns;
  uint64_t fixed_ns;
};

// One direction of a rank's link, in a benchmark's model of it: see comm/pacing.cuh.
struct alignas(128) PacedLink {
  uint64_t free_from;  // In ticks.
  uint64_t bytes;      // All that it has carried.
};

constexpr int kTicksPerNs = 8;  // With more, the GPU's clock would overflow 64 bits.

struct Pacing {
  PacedLink* links;  // [ranks, 2], for what goes out and what comes in. Null for no pacing.
  float ticks_per_byte;
};

// A kernel's non-owning view of its rank. Graphs record it, so it never changes.
struct RankView {
  Control* control;
  HostReport* report;
  char* pool;
  int rank;
  int size;
  int sms;  // The rank's share of its GPU, which may be more than `max_blocks`.
  int max_blocks;
  int fifo_blocks;     // How many blocks have FIFOs.
  int block_channels;  // How many channels each of them has.
  int window;          // kWindowRanks, unless a test asks for less.
  int cells_bytes;     // The room for one call's low-latency messages, which may be none.
  int shared_bytes;    // The most dynamic shared memory that a block may take.
  uint32_t position;   // The rank's flat index in the whole mesh.
  bool fenced;         // Whether a link may tear a 128-byte store.
  bool networked;
  bool is_sm90_or_later;  // Then launches overlap, and memory has synchronization domains.
  bool all_have_wgmma;    // Whether all ranks have the matmuls that an exchange can run beside.
  LowLatency low_latency;
  InjectedDelays delays;
  Pacing pacing;

  MOE_HOST_DEVICE int windows() const { return (size + window - 1) / window; }

  // A workspace is a mailbox per rank, a row of counts per work item, a FIFO per channel and rank,
  // and cells for each parity. Over a network a mirror of it follows, where a rank puts together
  // what it sends.
  MOE_HOST_DEVICE size_t counts_offset() const { return size * sizeof(Mailbox); }
  MOE_HOST_DEVICE size_t fifos_offset() const {
    return counts_offset() + max_blocks * kMaxCounts * sizeof(int32_t);
  }
  MOE_HOST_DEVICE size_t cells_offset() const {
    return fifos_offset() + fifo_blocks * block_channels * size * fifo_bytes(networked);
  }
  MOE_HOST_DEVICE size_t mirror_offset() const { return cells_offset() + 2 * cells_bytes; }
  size_t workspace_bytes() const { return mirror_offset() * (1 + networked); }
};

static_assert(kMaxCounts * sizeof(int32_t) % alignof(Fifo) == 0);

}  // namespace moe
