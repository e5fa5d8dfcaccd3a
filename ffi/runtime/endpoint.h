// One rank's end of a group: it owns the memory behind the RankView that kernels get.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "comm/workspace.h"
#include "runtime/mapping.h"

namespace moe {

struct EndpointOptions {
  int device;
  int rank;
  int size;
  uint32_t position;
  int sms;  // The rank's share of its GPU. All ranks must give the same, and the same `max_blocks`.
  int max_blocks;
  Region pool;  // The addresses of XLA's memory, or empty if they are not one range.
  bool has_fifos;
  bool fenced;  // Whether a link may tear a 128-byte store.
  bool networked;
  bool all_have_wgmma;  // Of all ranks' GPUs and installs.
};

// How to reach a rank's memory.
struct PeerMemory {
  SharedHandle workspace;
  Region pool;  // At its addresses in the rank's own process.
  bool is_in_this_process;
};

// Both count from the last reset.
struct EndpointStats {
  uint64_t calls;              // Those that have ended before any failure.
  std::vector<double> waited;  // Seconds, by rank.
};

// Only map_pool(), set_timeout() and the const methods may run while the rank has calls in flight.
class Endpoint {
 public:
  // The control block is never freed, because a graph that was recorded with it can be replayed at
  // any time. Keep an endpoint and open it again instead of making another.
  explicit Endpoint(const EndpointOptions& options);

  // Allocates the workspace and returns a handle for it.
  SharedHandle allocate_workspace(bool for_fabric = false);
  // Maps the workspaces of all ranks, in rank order, and reserves addresses for their pools.
  void connect(const std::vector<PeerMemory>& peers);
  // Makes one allocation of a rank's pool reachable. A pool that grows has several.
  void map_pool(int rank, SharedHandle handle, size_t offset, size_t bytes);
  // Instead of those three: uses NVSHMEM's symmetric memory, which the caller owns.
  void connect_over_network(char* workspace, const std::vector<int>& pes);
  // Forgets all calls and failures. Calls may start once every rank has reset.
  void reset();
  // Waits for no peer.
  void close();
  // For waits that are under way too. A reset keeps it.
  void set_timeout(double seconds);
  // For tests, alike on all ranks and before any call is recorded.
  void inject_faults(const InjectedDelays& delays, int window,
                     LowLatency low_latency = LowLatency::kBySize);

  // Many hosts report peer access over PCIe, and then lose stores or return junk to loads. These
  // two test a link with a kernel's accesses, because cudaMemcpy may go through the host instead.
  // They wait for no other rank, and the workspaces must be reset afterwards. Writes a pattern that
  // depends on both ranks to this rank's mailbox in the workspace of `owner`.
  void write_test_pattern(int owner) const;
  // Whether this rank can read the pattern that `writer` wrote to the workspace of `owner`.
  bool has_test_pattern(int owner, int writer) const;

  const EndpointOptions& options() const { return options_; }
  const RankView& view() const { return view_; }
  bool is_open() const { return open_; }
  double timeout_seconds() const;
  EndpointStats stats() const;
  // Why the group has failed, if it has.
  std::optional<std::string> error_message() const;
  // The rank that the message blames.
  int culprit() const { return status().culprit(); }
  // Whether a kernel has ended the CUDA context. error_message() then says why.
  bool has_trapped() const;

 protected:
  // For the time that the host holds a launch back until `rank` is ready for its own.
  void count_wait_on_host(int rank, uint64_t ns) { waited_on_host_ns_[rank] += ns; }

 private:
  Status status() const;

  EndpointOptions options_;
  RankView view_{};
  char* workspace_ = nullptr;
  std::vector<Mapping> workspaces_;        // This rank's comes first.
  std::map<int, Mapping> imported_pools_;  // By rank, for those in other processes.
  std::vector<Peer> peers_;
  std::atomic<bool> open_ = false;
  std::atomic<uint64_t> waited_on_host_ns_[kMaxRanks] = {};
};

}  // namespace moe
