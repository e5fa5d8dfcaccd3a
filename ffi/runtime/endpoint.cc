#include "runtime/endpoint.h"

#include <algorithm>
#include <memory>

#include "algos/calls.h"
#include "base/driver.h"
#include "base/kernels.h"
#include "runtime/error_message.h"

namespace moe {
namespace {

uint64_t load_shared(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void store_shared(uint64_t& word, uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
}

}  // namespace

Endpoint::Endpoint(const EndpointOptions& options) : options_(options) {
  constexpr int kFifoBlocks = 32;
  int fifos = options.networked ? 512 : 4096;  // About 117 and 75 MiB.
  DeviceScope scope(options.device);
  const PreparedDevice& device = prepare_current_device();
  view_.shared_bytes = device.exchange_shared_bytes;
  // Only code that was compiled for sm_90 or later waits for the kernel before it.
  view_.is_sm90_or_later = device.is_sm90_or_later;
  check(cudaMalloc(reinterpret_cast<void**>(&view_.control), sizeof(Control)),
        "allocating a control block");
  check(cudaHostAlloc(reinterpret_cast<void**>(&view_.report), sizeof(HostReport),
                      cudaHostAllocMapped),
        "allocating pinned memory");
  *view_.report = {};
  view_.pool = options.pool.pointer();
  view_.rank = options.rank;
  view_.size = options.size;
  view_.sms = options.sms;
  view_.max_blocks = std::min(options.max_blocks, kMaxBlocks);
  view_.window = kWindowRanks;
  view_.block_channels = kWarps / view_.windows();
  view_.fifo_blocks =
      options.has_fifos
          ? std::min({view_.max_blocks, kFifoBlocks, fifos / (view_.block_channels * options.size)})
          : 0;
  view_.position = options.position;
  view_.fenced = options.fenced || options.networked;
  view_.networked = options.networked;
  view_.all_have_wgmma = options.all_have_wgmma;
  view_.cells_bytes = options.networked ? 0 : kCellsBytes;
}

SharedHandle Endpoint::allocate_workspace(bool for_fabric) {
  close();
  DeviceScope scope(options_.device);
  workspaces_.push_back(Mapping::allocate(options_.device, view_.workspace_bytes(), for_fabric));
  return export_allocation(workspaces_.front().region(), for_fabric);
}

void Endpoint::connect(const std::vector<PeerMemory>& peers) {
  DeviceScope scope(options_.device);
  Region own_workspace = workspaces_.at(0).region();
  peers_.clear();
  for (int rank = 0; rank < view_.size; ++rank) {
    const PeerMemory& peer = peers.at(rank);
    Region workspace = own_workspace, pool = peer.pool;
    if (rank != view_.rank) {
      Mapping& mapping = workspaces_.emplace_back(options_.device, own_workspace.bytes);
      mapping.import(peer.workspace, 0, own_workspace.bytes);
      workspace = mapping.region();
    }
    if (pool.bytes != 0 && !peer.is_in_this_process)
      pool = imported_pools_.try_emplace(rank, options_.device, pool.bytes).first->second.region();
    peers_.push_back({reinterpret_cast<Mailbox*>(workspace.address), {pool.pointer()}});
  }
  workspace_ = own_workspace.pointer();
  reset();
  open_ = true;
}

void Endpoint::map_pool(int rank, SharedHandle handle, size_t offset, size_t bytes) {
  DeviceScope scope(options_.device);
  if (auto imported = imported_pools_.find(rank); imported != imported_pools_.end()) {
    imported->second.import(handle, offset, bytes);
  } else {
    open_to_device({reinterpret_cast<uintptr_t>(peers_.at(rank).pool) + offset, bytes},
                   options_.device);
  }
}

void Endpoint::connect_over_network(char* workspace, const std::vector<int>& pes) {
  workspace_ = workspace;
  peers_.assign(view_.size, {});
  for (int rank = 0; rank < view_.size; ++rank) {
    peers_[rank].workspace =
        reinterpret_cast<Mailbox*>(workspace + (rank == view_.rank ? 0 : view_.mirror_offset()));
    peers_[rank].pe = pes.at(rank);
  }
  reset();
  open_ = true;
}

void Endpoint::reset() {
  DeviceScope scope(options_.device);
  check(cudaMemsetAsync(workspace_, 0, view_.workspace_bytes(), cudaStreamPerThread),
        "clearing the workspace");
  auto control = std::make_unique<Control>();
  control->tickets = kFirstCount << kTicketBits;
  control->steps = kFirstCount;
  control->timeout_ns = load_shared(view_.report->timeout_ns);
  std::copy(peers_.begin(), peers_.end(), control->peers);
  check(cudaMemcpyAsync(view_.control, control.get(), sizeof(Control), cudaMemcpyHostToDevice,
                        cudaStreamPerThread),
        "writing a control block");
  check(cudaStreamSynchronize(cudaStreamPerThread), "writing a control block");
  HostReport& report = *view_.report;
  store_shared(report.next_epoch, kFirstCount);
  store_shared(report.status, 0);
  store_shared(report.has_trapped, 0);
  for (int rank = 0; rank < view_.size; ++rank) {
    store_shared(report.waited_ns[rank], 0);
    waited_on_host_ns_[rank] = 0;
  }
}

void Endpoint::set_timeout(double seconds) {
  // About 30 years, which keeps sums of deadlines far from overflow.
  constexpr double kLongestTimeoutNs = 1e18;
  HostReport& report = *view_.report;
  uint64_t ns = std::min(seconds * 1e9, kLongestTimeoutNs);
  store_shared(report.longest_timeout_ns, std::max(ns, load_shared(report.longest_timeout_ns)));
  store_shared(report.timeout_ns, ns);
}

void Endpoint::close() {
  // A group that has failed has told its peers, and may have trapped.
  if (open_.exchange(false) && !error_message()) {
    DeviceScope scope(options_.device);
    launch_close(view_, cudaStreamPerThread);
    check(cudaStreamSynchronize(cudaStreamPerThread), "closing a group");
  }
  workspaces_.clear();
  imported_pools_.clear();
}

void Endpoint::inject_faults(const InjectedDelays& delays, int window, LowLatency low_latency) {
#ifdef MOE_NO_FAULT_INJECTION
  if (delays.points != 0) throw std::runtime_error("this build has no hooks for injected delays");
#endif
  view_.delays = delays;
  view_.window = window;
  view_.low_latency = low_latency;
}

double Endpoint::timeout_seconds() const { return load_shared(view_.report->timeout_ns) / 1e9; }

EndpointStats Endpoint::stats() const {
  uint64_t next_epoch = load_shared(view_.report->next_epoch);
  // One block may end a call well that has failed in another.
  if (Status failure = status(); failure.word != 0)
    next_epoch = std::min(next_epoch, failure.epoch());
  EndpointStats stats{next_epoch - kFirstCount, std::vector<double>(view_.size)};
  for (int rank = 0; rank < view_.size; ++rank) {
    if (rank != view_.rank)
      stats.waited[rank] =
          (load_shared(view_.report->waited_ns[rank]) + waited_on_host_ns_[rank]) / 1e9;
  }
  return stats;
}

Status Endpoint::status() const { return {load_shared(view_.report->status)}; }

std::optional<std::string> Endpoint::error_message() const {
  Status failure = status();
  if (failure.word == 0) return std::nullopt;
  return explain(failure, view_.rank, timeout_seconds());
}

bool Endpoint::has_trapped() const { return load_shared(view_.report->has_trapped) != 0; }

}  // namespace moe
