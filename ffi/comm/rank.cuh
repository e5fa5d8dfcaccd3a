// A block's view of its rank during one call: the epoch, the counters, and where everything lies.
#pragma once

#include "comm/backends.cuh"

namespace moe {

// What the host tells the comm layer about one call.
struct CommParams {
  RankView self;
  const uint32_t* position;  // Where the running program has this device in its mesh, or null.
  const int32_t* refusal;    // On the device, or null. The call fails if it is kFaulty.
  int absent_rank = -1;      // A rank that the host has waited for in vain.
  uint64_t signature;        // A hash of all that ranks must agree on, buffer lengths included.
  CallKind kind;
  int handshake_bytes;  // The part of a HandshakeMessage that is used.
  uint32_t steps;       // The most steps that any FIFO takes in this call.
  int warp_memory_offset;
  int warp_memory_bytes;
  int shared_buffers;  // The XLA buffers that peers may touch, each under a number.
  uint64_t offsets[kMaxSharedBuffers];

  // Dynamic shared memory starts with two tables: the peers, and their shared buffers' addresses.
  MOE_HOST_DEVICE size_t table_bytes() const {
    return (self.size * (sizeof(Peer) + shared_buffers * sizeof(char*)) + 15) & ~15;
  }
};

class Rank {
 public:
  static constexpr int64_t kFifoBytes = fifo_bytes(Backend::kIsNetwork);

  __device__ explicit Rank(const CommParams& params) : params_(params) {}

  __device__ const CommParams& params() const { return params_; }
  __device__ const RankView& self() const { return params_.self; }
  __device__ int rank() const { return self().rank; }
  __device__ int size() const { return self().size; }

  // The rest of the dynamic shared memory: for the whole block, and for this warp.
  __device__ void* block_memory() const { return tables() + params_.table_bytes(); }
  __device__ char* warp_memory() const {
    return tables() + params_.warp_memory_offset + warp_id() * params_.warp_memory_bytes;
  }

  // One warp calls it as the block starts. All that follows is valid after the next block barrier.
  // It draws the block's first ticket, since the same counter holds the epoch.
  MOE_INLINE void load_state() const {
    Control& control = *self().control;
    Peer peer = control.peers[lane_id()];  // Early, so that all loads are in flight together.
    if (lane_id() == 0) {
      uint64_t drawn = add_ticket();
      state() = {drawn >> kTicketBits,
                 load_relaxed(control.status),
                 load_relaxed(control.steps),
                 params_.position ? *params_.position : self().position,
                 ticket_of(drawn),
                 params_.refusal && *params_.refusal == kFaulty};
    }
#pragma unroll 1
    for (int rank = lane_id(); rank < size(); rank += 32)
      peers()[rank] = rank < 32 ? peer : control.peers[rank];
    __syncwarp();
  }

  __device__ static uint64_t epoch() { return state().epoch; }
  __device__ static int parity() { return epoch() % 2; }
  __device__ static uint64_t earlier_steps() { return state().steps; }

  // Tickets number a call's work items from 0. One thread draws the next for its block.
  __device__ static int ticket() { return state().ticket; }
  __device__ void draw_ticket() const {
    state().ticket = work_items() > 1 ? ticket_of(add_ticket()) : ticket() + 1;
  }
  // A counter for all warps of the rank, which starts each call at zero.
  __device__ int& task_counter(int index) const {
    return self().control->tasks_drawn[parity()][index];
  }
  // The block with the call's last ticket calls it, to set the counters up for the next call.
  __device__ void advance_epoch() const {
    Control& control = *self().control;
    if (threadIdx.x == 0) {
      control.tickets = (epoch() + 1) << kTicketBits;
      control.steps = earlier_steps() + params_.steps;
    }
    if (threadIdx.x < kMaxFields) control.tasks_drawn[1 - parity()][threadIdx.x] = 0;
  }
  // That block calls it as it ends a call that has not failed in it.
  __device__ void report_end() const {
    if (threadIdx.x == 0) store_relaxed(self().report->next_epoch, epoch() + 1);
  }

  // An inbox holds what `peer` has told this rank, and an outbox what this rank tells `peer`.
  __device__ Mailbox& inbox(int peer) const { return peers()[rank()].workspace[peer]; }
  __device__ Mailbox& outbox(int peer) const { return peers()[peer].workspace[outbox_index(peer)]; }
  __device__ auto& handshake_from(int peer) const { return inbox(peer).handshakes[parity()]; }
  __device__ auto& handshake_to(int peer) const { return outbox(peer).handshakes[parity()]; }
  __device__ Fifo& fifo_from(int channel, int peer) const { return fifo(rank(), channel, peer); }
  __device__ Fifo& fifo_to(int channel, int peer) const {
    return fifo(peer, channel, outbox_index(peer));
  }
  // The room that `owner` has for this call's low-latency messages.
  __device__ char* cells(int owner) const {
    return workspace(owner) + self().cells_offset() + parity() * self().cells_bytes;
  }
  // Room for kMaxCounts integers, in which a work item leaves its counts for the next phase.
  __device__ int* item_counts(int item) const {
    return reinterpret_cast<int*>(workspace(rank()) + self().counts_offset()) + item * kMaxCounts;
  }

  // One of the XLA buffers of `peer`, for plain loads and stores. Valid after Handshake::wait().
  template <class T = char>
  __device__ T* peer_buffer(int buffer, int peer) const {
    return reinterpret_cast<T*>(addresses()[buffer * size() + peer]);
  }
  __device__ void set_peer_buffer(int buffer, int peer, uint64_t offset) const {
    addresses()[buffer * size() + peer] = peers()[peer].pool + offset;
  }

 protected:
  struct State {
    uint64_t epoch;
    uint64_t status;  // As it was when the block started.
    uint64_t steps;
    uint32_t position;
    int ticket;
    bool is_refused;
  };

  __device__ static State& state() {
    __shared__ State state;
    return state;
  }

  // Over a network the outbox for `peer` is box `peer` of the local mirror, and it is copied to box
  // rank() of the peer's workspace, which lies mirror_offset() lower in the symmetric heap.
  template <class Box>
  __device__ Link link(int peer) const {
    constexpr int64_t kBytes = std::is_same_v<Box, Fifo> ? kFifoBytes : sizeof(Box);
    int64_t shift = (rank() - peer) * kBytes - int64_t(self().mirror_offset());
    return {peer == rank(), peers()[peer].pe, shift};
  }

 private:
  __device__ static char* tables() {
    extern __shared__ __align__(kLineBytes) char dynamic_shared_memory[];
    return dynamic_shared_memory;
  }
  __device__ static Peer* peers() { return reinterpret_cast<Peer*>(tables()); }
  __device__ char** addresses() const { return reinterpret_cast<char**>(peers() + size()); }
  __device__ static char* workspace(int owner) {
    return reinterpret_cast<char*>(peers()[owner].workspace);
  }
  __device__ int outbox_index(int peer) const { return Backend::kIsNetwork ? peer : rank(); }
  __device__ Fifo& fifo(int owner, int channel, int index) const {
    char* fifos = workspace(owner) + self().fifos_offset();
    return *reinterpret_cast<Fifo*>(fifos + (channel * size() + index) * kFifoBytes);
  }
  __device__ uint64_t add_ticket() const {
    return atomicAdd(reinterpret_cast<unsigned long long*>(&self().control->tickets), 1);
  }
  __device__ static int ticket_of(uint64_t drawn) { return drawn % (1 << kTicketBits); }

  const CommParams& params_;
};

}  // namespace moe
