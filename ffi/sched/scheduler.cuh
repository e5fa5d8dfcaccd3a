// Runs a call's phases. Each phase is cut into work items, as many as the kernel has blocks, and
// ends in a barrier. A block is not tied to an item: it draws tickets from a counter, and each
// ticket stands for the next item of the earliest unfinished phase. So a block only ever waits for
// work that a running block holds, and a call completes however few of its blocks are resident.
#pragma once

#include "comm/barrier.cuh"
#include "comm/handshake.cuh"

namespace moe {

// What a phase does to the XLA buffers of other ranks.
enum PeerAccess { kReadsPeers = 1, kWritesPeers = 2, kReadsAndWritesPeers = 3 };

// The phases of one call, in order. A name is a value of the kernel's own enum. A local phase ends
// in a barrier among this rank's work items, and a global one in a barrier among those of all
// ranks. There are at most kMaxPhases in all.
struct Phases {
  uint32_t names = 0;  // Byte i is the name of phase i.
  int count = 0;
  uint32_t globals = 0;  // Bit i is set if phase i is global.
  int last_writing = kNoPhase;
  bool reads_peers = false;

  MOE_HOST_DEVICE void add_local(int name) { names |= name << 8 * count++; }
  MOE_HOST_DEVICE void add_global(int name, PeerAccess access) {
    globals |= 1 << count;
    if (access & kWritesPeers) last_writing = count;
    if (access & kReadsPeers) reads_peers = true;
    add_local(name);
  }

  // A kernel with a single phase uses these instead of the host's list, which shortens its code.
  MOE_INLINE static Phases one_local() {
    Phases phases;
    phases.add_local(0);
    return phases;
  }
  MOE_INLINE static Phases one_global(PeerAccess access) {
    Phases phases;
    phases.add_global(0, access);
    return phases;
  }
};

// The first parameter of every kernel that involves other ranks.
struct Call {
  Phases phases;
  CommParams comm;
};

// kAtStart is the quickest, and suits a kernel whose peers need to see nothing that it writes
// first. With kByKernel, the kernel calls Handshake::send() when it is ready, if it needs one.
enum class SendHandshake { kAtStart, kByKernel };

struct DoNothing {
  template <class... Arguments>
  __device__ void operator()(Arguments...) const {}
};

// All threads of a block make every call together.
class Scheduler {
 public:
  __device__ Scheduler(Comm& comm, Phases phases, SendHandshake when = SendHandshake::kByKernel)
      : handshake(comm, phases.last_writing != kNoPhase),
        comm_(comm),
        phases_(phases),
        sends_at_start_(when == SendHandshake::kAtStart) {}

  // Calls `work(phase name, item)` for each ticket that this block draws. If a wait times out or a
  // peer aborts, the remaining items are skipped, abort_call() tells the peers, and `poison()`
  // fills the results once nothing else can write to them. Later calls only call `poison()`. The
  // first kFreeThreads call `prologue()` as the block starts, which may only write shared memory.
  template <class Work, class Poison, class Prologue = DoNothing>
  MOE_INLINE void run(Work work, Poison poison, Prologue prologue = {}) {
    bool was_healthy = start(prologue);
    int phase_count = was_healthy ? phases_.count : 0;
    while (true) {
      int phase = 0, item = comm_.ticket();
#pragma unroll 1
      for (; item >= work_items(); item -= work_items()) ++phase;
      // Each block ends with a ticket past the last phase.
      bool is_over = phase == phase_count, is_last_block = is_over && item == work_items() - 1;
      if (is_last_block) comm_.advance_epoch();
      // The last block stays until all ranks have finished, since XLA reuses the buffers
      // afterwards. A block that failed stays to abort the call, because the last may not even have
      // started.
      bool has_global_phase = phases_.globals != 0;
      if (is_over && !comm_.failed() && !(is_last_block && (has_global_phase || !was_healthy))) {
        if (is_last_block) comm_.report_end();
        return;
      }
      if (phase > 0) wait_for_phase(phase - 1, is_over);
      if (is_over) break;
      inject_delay(comm_.self(), DelayPoint::kBeforeWork);
      if (!comm_.failed()) work(phases_.names >> 8 * phase & 0xff, item);
      inject_delay(comm_.self(), DelayPoint::kBeforeBarrier);
      bool only_read = phase == phases_.count - 1 && phase != phases_.last_writing;
      barrier_arrive(comm_, phase, item, is_global(phase), only_read);
      if (threadIdx.x == kThreads - 1) comm_.draw_ticket();
      __syncthreads();
    }
    if (was_healthy) {
      if (!comm_.failed()) return comm_.report_end();
      abort_call(comm_, phases_.last_writing);
    }
    poison();
  }

  Handshake handshake;
  // A kernel that runs beside the one before it clears this, and orders the two by itself.
  bool waits_for_earlier_kernels = true;

 private:
  // Returns false if an earlier call failed, after which the workspace may be gone. The state, the
  // prologue and the fence each take a trip to memory, so different warps do them side by side.
  template <class Prologue>
  MOE_INLINE bool start(Prologue prologue) {
    if (waits_for_earlier_kernels) wait_for_earlier_kernels();
    if (warp_id() == kControlWarp) {
      if (blockIdx.x != 0) inject_delay(comm_.self(), DelayPoint::kBeforeTickets);
      comm_.load_state();
    } else if (threadIdx.x < kFreeThreads) {
      prologue();
    } else if (sends_at_start_) {
      handshake.fence_for_early_send();
    }
    __syncthreads();
    if (comm_.earlier_call_failed()) return false;
    if (comm_.check_arguments() && sends_at_start_ && comm_.ticket() == 0) handshake.send_early();
    return true;
  }

  __device__ bool is_global(unsigned phase) const { return phases_.globals >> phase & 1; }

  MOE_INLINE void wait_for_phase(int phase, bool is_over) {
    bool ok = !comm_.failed();
    if (warp_id() == 0) {
      ok &= barrier_wait_for_own_rank(comm_, phase);
      // A peer that aborted does not wait for readers, so what this rank read may have been reused.
#pragma unroll 1
      for (int peer = lane_id(); is_over && phases_.reads_peers && peer < comm_.size(); peer += 32)
        ok &= !comm_.has_aborted(peer);
    } else if (is_global(phase)) {
      ok = barrier_wait_for_peers(comm_, phase);
    } else if (warp_id() == kControlWarp) {
      handshake.declare_writes_once();
    }
    comm_.sync_ok(ok);
  }

  Comm& comm_;
  const Phases phases_;
  const bool sends_at_start_;
};

}  // namespace moe
