#include "xla/xla_endpoint.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <shared_mutex>
#include <thread>

#include "base/driver.h"

namespace moe {
namespace {

using namespace std::chrono_literals;

// Each GPU's thread searches for every call of every execution.
std::shared_mutex endpoints_mutex;
// Never destroyed: at exit the driver may be gone, and peers must not be waited for.
auto& endpoints = *new std::multimap<int64_t, XlaEndpoint*>;

template <class Matches>
std::vector<XlaEndpoint*> search(int64_t group, Matches matches) {
  std::shared_lock lock(endpoints_mutex);
  std::vector<XlaEndpoint*> found;
  auto [first, last] = endpoints.equal_range(group);
  for (auto entry = first; entry != last; ++entry) {
    if (matches(*entry->second)) found.push_back(entry->second);
  }
  return found;
}

}  // namespace

XlaEndpoint& obtain_endpoint(GroupKeys keys, const EndpointOptions& options) {
  auto found = search(keys.own, [&](const XlaEndpoint& known) {
    return known.options().position == options.position &&
           known.options().pool.address == options.pool.address;
  });
  if (!found.empty()) return *found.front();
  // Outside the lock, since loading kernels can wait for calls that are in flight.
  auto* endpoint = new XlaEndpoint(options);
  std::lock_guard lock(endpoints_mutex);
  endpoints.insert({{keys.own, endpoint}, {keys.abstract, endpoint}});
  return *endpoint;
}

XlaEndpoint& find_endpoint(int64_t group, const void* buffer) {
  auto found = search(
      group, [&](const XlaEndpoint& known) { return known.options().pool.holds(buffer, 1); });
  if (found.empty()) {
    int device;
    check(cudaGetDevice(&device), "finding the current GPU");
    found =
        search(group, [&](const XlaEndpoint& known) { return known.options().device == device; });
  }
  if (found.empty())
    throw std::runtime_error("this process has not made the group, or this GPU is not in it");
  auto is_open = [](const XlaEndpoint* endpoint) { return endpoint->is_open(); };
  auto open = std::find_if(found.begin(), found.end(), is_open);
  if (open == found.end()) throw std::runtime_error("the group is closed");
  if (std::any_of(open + 1, found.end(), is_open)) {
    throw std::runtime_error(
        "several open groups on this GPU differ only in their devices, and a program that was "
        "traced on an AbstractMesh cannot tell them apart: close all but one, or give them "
        "different timeouts");
  }
  return **open;
}

void XlaEndpoint::count_executions_anew(Refusal refusal) {
  std::lock_guard lock(mutex_);
  last_run_.reset();
  executions_ = 0;
  is_paused_ = false;
  refusal_ = std::move(refusal);
  progress_with_teammates_ = progress_with_all_ = 0;
  misses_ = 0;
}

void XlaEndpoint::set_local_ranks(Ranks teammates, Ranks all) {
  teammates_ = std::move(teammates);
  local_ranks_ = std::move(all);
}

void XlaEndpoint::set_pool_sharer(PoolSharer sharer) {
  pool_sharer_ = std::move(sharer);
  shared_pool_bytes_ = 0;
}

uint64_t XlaEndpoint::pause_executions() {
  std::lock_guard lock(mutex_);
  is_paused_ = true;
  return executions_;
}

// XLA grows its pool by mapping another allocation right after the last one.
void XlaEndpoint::share_pool() {
  std::lock_guard lock(pool_mutex_);
  const Region& pool = options().pool;
  if (!pool_sharer_ || shared_pool_bytes_ == pool.bytes) return;
  DeviceScope scope(options().device);
  while (shared_pool_bytes_ < pool.bytes) {
    std::optional<Region> next = allocation_around(pool.address + shared_pool_bytes_);
    if (!next) break;
    pool_sharer_(shared_pool_bytes_, next->bytes);
    shared_pool_bytes_ += next->bytes;
  }
}

void XlaEndpoint::begin_execution(int64_t run) {
  std::unique_lock lock(mutex_);
  if (last_run_ == run) return;
  if (is_paused_ || error_message()) {
    is_paused_ = true;
    uint64_t execution = executions_ + 1;
    lock.unlock();  // The refusal takes Python's lock, and calls pause_executions().
    if (auto reason = refusal_(execution)) throw std::runtime_error(*reason);
    lock.lock();
  }
  last_run_ = run;
  if ((progress_with_all_ & kLastStep) != kLastStep && misses_ < kMostMisses) misses_ = 0;
  ++executions_;
  progress_with_teammates_ = executions_ << kStepBits;
  progress_with_all_ = executions_ << kStepBits | (misses_ < kMostMisses ? 0 : kLastStep);
  lock.unlock();
  share_pool();  // XLA has allocated all of the execution's buffers by now.
}

void XlaEndpoint::launch_together(const Caller& caller, const AnyCall& call) {
  Caller informed = caller;
  if (const XlaEndpoint* absent = meet_teammates()) informed.absent_rank = absent->options().rank;
  meet_other_teams();
  launch(informed, call);
  meet_teammates();
  meet_other_teams();
}

void XlaEndpoint::launch_in_order(const Caller& caller, const AnyCall& call) {
  if (!last_launch_)
    check(cudaEventCreateWithFlags(&last_launch_, cudaEventDisableTiming), "making an event");
  else if (caller.stream != last_stream_)
    check(cudaStreamWaitEvent(caller.stream, last_launch_), "waiting for the last call");
  launch_together(caller, call);
  check(cudaEventRecord(last_launch_, caller.stream), "recording an event");
  last_stream_ = caller.stream;
}

const XlaEndpoint* XlaEndpoint::meet_teammates() {
  Progress progress = &XlaEndpoint::progress_with_teammates_;
  std::chrono::nanoseconds counted{};
  return meet(teammates_, progress, [&](std::chrono::nanoseconds waited) {
    for (const XlaEndpoint* rank : teammates_) {
      if (rank->*progress < this->*progress)
        count_wait_on_host(rank->options().rank, (waited - counted).count());
    }
    counted = waited;
    return waited.count() / 1e9 <= timeout_seconds();
  });
}

// Ranks at other positions of the mesh can hold up this team's launches too. But one of them may
// never come, and that is no fault: it has left a loop sooner, or taken another branch.
void XlaEndpoint::meet_other_teams() {
  constexpr double kLongestSeconds = 5;
  if (local_ranks_.size() == teammates_.size()) return;
  double seconds = std::min(timeout_seconds() / 4, kLongestSeconds);
  const XlaEndpoint* absent =
      meet(local_ranks_, &XlaEndpoint::progress_with_all_,
           [&](std::chrono::nanoseconds waited) { return waited.count() / 1e9 <= seconds; });
  if (!absent) return;
  ++misses_;
  std::fprintf(stderr,
               "jax_moe_comm: the device at position %u of the mesh waited %g s for that at "
               "position %u to make the same call. Until %s, it waits only for the ranks that it "
               "exchanges with, so a call may time out if other devices load kernels meanwhile. "
               "One process for each GPU avoids that.\n",
               options().position, seconds, absent->options().position,
               misses_ < kMostMisses ? "this execution ends" : "the group is reset");
}

// Takes a step, and waits until all of `ranks` have come as far, for as long as `keeps_waiting`
// says. Returns one that has not come by then. This rank then waits for them no more in this
// execution, and none of them waits for it.
const XlaEndpoint* XlaEndpoint::meet(const Ranks& ranks, Progress progress,
                                     const Patience& keeps_waiting) {
  auto& own = this->*progress;
  if ((own & kLastStep) == kLastStep) return nullptr;
  ++own;
  auto start = std::chrono::steady_clock::now();
  auto has_ended = [](const XlaEndpoint* rank) {
    return !rank->is_open() || rank->error_message();
  };
  for (const XlaEndpoint* rank : ranks) {
    while (rank->*progress < own) {
      // The kernels of a group that has failed or closed wait for nobody.
      bool group_has_ended = std::any_of(ranks.begin(), ranks.end(), has_ended);
      auto waited = std::chrono::steady_clock::now() - start;
      if (group_has_ended || !keeps_waiting(waited)) {
        own |= kLastStep;
        return group_has_ended ? nullptr : rank;
      }
      waited < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
    }
  }
  return nullptr;
}

}  // namespace moe
