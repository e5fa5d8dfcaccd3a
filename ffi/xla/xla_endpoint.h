// An endpoint, with what the host does for it in each execution of an XLA program.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>

#include "algos/calls.h"
#include "runtime/endpoint.h"

namespace moe {

class XlaEndpoint : public Endpoint {
 public:
  // Given an execution's number, returns why it must not run, or nothing if it must.
  using Refusal = std::function<std::optional<std::string>(uint64_t execution)>;
  // Has every rank map one allocation of this rank's pool, given its offset and its size.
  using PoolSharer = std::function<void(size_t offset, size_t bytes)>;

  using Ranks = std::vector<const XlaEndpoint*>;

  using Endpoint::Endpoint;

  // These three set the endpoint up, while no program that uses it is running.

  // Executions are numbered from 1 again. All ranks run the same programs, so their numbers agree.
  void count_executions_anew(Refusal refusal);
  // The endpoints of the group in this process: those that this one exchanges with, itself among
  // them, and those at any position of the mesh.
  void set_local_ranks(Ranks teammates, Ranks all);
  void set_pool_sharer(PoolSharer sharer);

  // Returns how many executions have begun. Each later one first asks the Refusal.
  uint64_t pause_executions();
  // Shares the allocations that XLA has added to its pool since the last time.
  void share_pool();

  // Throws if the execution must not run. It does nothing when it is given the last `run` again.
  void begin_execution(int64_t run);

  // For a rank that has its process to itself. XLA may be recording a graph.
  void launch_alone(const Caller& caller, const AnyCall& call) { launch(caller, call); }

  // The driver may make a thread that loads a module or instantiates a graph wait for running
  // kernels, and hold up other threads' launches meanwhile. If one of those kernels is waiting for
  // such a launch, neither can go on. XLA does both in the middle of an execution: libraries load
  // their kernels in a first run, and a loop's graph is made in its second iteration. So the ranks
  // of a process wait for each other on the host, before and after each launch. No graph can do
  // that.
  void launch_together(const Caller& caller, const AnyCall& call);

  // The same, for a call that runs beside computation. XLA puts all of those on one stream, unless
  // it has been told to use several for collectives. Then this keeps them one after another.
  void launch_in_order(const Caller& caller, const AnyCall& call);

 private:
  // How far a rank has come. The high bits are the execution's number, and the low ones count the
  // rank's waits in it.
  using Progress = std::atomic<uint64_t> XlaEndpoint::*;
  static constexpr int kStepBits = 28;
  static constexpr uint64_t kLastStep = (uint64_t{1} << kStepBits) - 1;

  static constexpr int kMostMisses = 2;

  using Patience = std::function<bool(std::chrono::nanoseconds waited)>;

  const XlaEndpoint* meet(const Ranks& ranks, Progress progress, const Patience& keeps_waiting);
  const XlaEndpoint* meet_teammates();
  void meet_other_teams();

  std::mutex mutex_;  // Guards the next three.
  std::optional<int64_t> last_run_;
  uint64_t executions_ = 0;
  bool is_paused_ = false;
  Refusal refusal_;

  std::mutex pool_mutex_;  // Guards the next one.
  size_t shared_pool_bytes_ = 0;
  PoolSharer pool_sharer_;

  cudaEvent_t last_launch_ = nullptr;
  cudaStream_t last_stream_ = nullptr;

  Ranks teammates_;
  Ranks local_ranks_;
  std::atomic<uint64_t> progress_with_teammates_ = 0;
  std::atomic<uint64_t> progress_with_all_ = 0;
  int misses_ = 0;  // How many executions in a row have waited in vain in meet_other_teams().
};

// Compiled programs find their endpoint by one of these, never by pointer.
struct GroupKeys {
  int64_t own;
  int64_t abstract;  // That of a group with the same arguments on an AbstractMesh.
};

// This makes an endpoint the first time that it is asked for. It lives as long as the process.
XlaEndpoint& obtain_endpoint(GroupKeys keys, const EndpointOptions& options);
// The group's open endpoint on the current GPU. Where ranks share it, it is the one whose pool
// holds `buffer`. Throws if there is none.
XlaEndpoint& find_endpoint(int64_t group, const void* buffer);

}  // namespace moe
