// The host's half of a call: its signature, its shared buffers, its shared memory and its launch.
#pragma once

#include <initializer_list>

#include "algos/calls.h"
#include "base/kernels.h"
#include "sched/scheduler.cuh"

// A kernel reads its parameters where they are, even through a reference, instead of from a copy.
#define MOE_PARAM const __grid_constant__
#define MOE_KERNEL __global__ void __launch_bounds__(kThreads, 1)

namespace moe {

class CallBuilder {
 public:
  CallBuilder(const Caller& caller, CallKind kind) : stream_(caller.stream) {
    comm.self = caller.self;
    comm.position = caller.position;
    comm.refusal = caller.refusal;
    comm.absent_rank = caller.absent_rank;
    comm.signature = caller.tag;
    comm.kind = caller.collective == CallKind::kNone ? kind : caller.collective;
    sign({int(kind), int(comm.kind), int(caller.transport)});
  }

  CallBuilder(const Caller& caller, CallKind kind, const Placement& placement)
      : CallBuilder(caller, kind) {
    const Layout& layout = placement.layout;
    sign({placement.tokens, placement.top_k, int(layout.kind), layout.rows, layout.groups,
          layout.align, layout.pad_empty});
  }

  // Adds to what the ranks must agree on. The call fails if their signatures differ.
  void sign(std::initializer_list<int64_t> values) {
    for (int64_t value : values) {
      comm.signature = (comm.signature ^ value) * 0x9e3779b97f4a7c15;
      comm.signature ^= comm.signature >> 29;
    }
  }

  void sign_rows(int64_t row_bytes, Codec codec) {
    sign({row_bytes, int(codec.type), int(codec.wire)});
  }

  // Lets peers reach the buffer at `start` as Rank::peer_buffer(buffer, this rank).
  void share(int buffer, const void* start) {
    comm.offsets[buffer] =
        reinterpret_cast<uint64_t>(start) - reinterpret_cast<uint64_t>(comm.self.pool);
    comm.shared_buffers = std::max(comm.shared_buffers, buffer + 1);
  }

  void add_router(const Routing& routing, int shared_bytes) {
    block_memory_bytes = shared_bytes;
    sign({routing.experts, routing.splits != nullptr});
    comm.handshake_bytes =
        offsetof(HandshakeMessage, body) + ceil_div(routing.experts, 2) * sizeof(FlaggedWord);
  }

  // Where the warps' shared memory starts, after the tables and the block's own.
  int warp_memory_offset() const {
    return round_up<int>(comm.table_bytes() + block_memory_bytes, kLineBytes);
  }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, const Arguments&... arguments) {
    sign({blocks});
    comm.warp_memory_offset = warp_memory_offset();
    // A fence waits for the stores of all kernels in its domain. In the remote one, where NCCL also
    // runs, ours do not wait for a matmul's, nor the matmul's for those that are crossing a link.
    // The second attribute lets launches overlap, which saves a round trip about 2 us.
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeMemSyncDomain},
                                        {cudaLaunchAttributeProgrammaticStreamSerialization}};
    attributes[0].val.memSyncDomain =
        shares_flags_with_matmul ? cudaLaunchMemSyncDomainDefault : cudaLaunchMemSyncDomainRemote;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.attrs = attributes;
    config.numAttrs = comm.self.is_sm90_or_later ? std::size(attributes) : 0;
    config.gridDim = blocks;
    config.blockDim = kThreads;
    config.dynamicSmemBytes = comm.warp_memory_offset + warps_with_memory * comm.warp_memory_bytes;
    if (config.dynamicSmemBytes > size_t(comm.self.shared_bytes))
      throw std::runtime_error(
          "this GPU has too little shared memory for so many experts and ranks");
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, Call{phases, comm}, arguments...),
          "launching a kernel");
  }

  Phases phases;
  CommParams comm{};
  int blocks = 1;
  int block_memory_bytes = 0;
  int warps_with_memory = kWarps;
  // Fences of the device's scope order nothing between domains, so it then stays in the matmul's.
  bool shares_flags_with_matmul = false;

 private:
  cudaStream_t stream_;
};

}  // namespace moe
