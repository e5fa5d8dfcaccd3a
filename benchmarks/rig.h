// Ranks that each have a GPU, or some SMs of one, and how their steps are timed.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <functional>
#include <memory>
#include <vector>

#include "algos/calls.h"
#include "base/driver.h"
#include "base/kernels.h"
#include "runtime/endpoint.h"
#include "runtime/links.h"

namespace moe::bench {

// Device arrays that are freed together.
class Arrays {
 public:
  template <class T>
  T* make(size_t count) {
    void* array;
    size_t bytes = std::max<size_t>(count, 1) * sizeof(T);
    check(cudaMalloc(&array, bytes), "allocating an array");
    arrays_.emplace_back(array, cudaFree);
    bytes_ += bytes;
    check(cudaMemset(array, 0xff, bytes), "poisoning an array");
    return static_cast<T*>(array);
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* array = make<T>(values.size());
    check(cudaMemcpy(array, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
          "uploading");
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
  std::vector<std::unique_ptr<void, decltype(&cudaFree)>> arrays_;
};

template <class T>
std::vector<T> download(const T* array, size_t count) {
  std::vector<T> values(count);
  check(cudaMemcpy(values.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost), "downloading");
  return values;
}

// Microseconds from before `queue()` puts work on `stream` until that work is done.
inline double elapsed_us(cudaStream_t stream, const std::function<void()>& queue) {
  cudaEvent_t before, after;
  check(cudaEventCreate(&before), "creating an event");
  check(cudaEventCreate(&after), "creating an event");
  check(cudaEventRecord(before, stream), "recording an event");
  queue();
  check(cudaEventRecord(after, stream), "recording an event");
  check(cudaEventSynchronize(after), "running the timed work");
  float ms;
  check(cudaEventElapsedTime(&ms, before, after), "reading the time");
  cudaEventDestroy(before);
  cudaEventDestroy(after);
  return 1e3 * ms;
}

// What the whole GPU reads plus writes in a microsecond of a large copy.
inline double copy_bytes_per_us() {
  constexpr size_t kBytes = size_t{2} << 30;
  constexpr int kCopies = 4;
  Arrays arrays;
  char *source = arrays.make<char>(kBytes), *target = arrays.make<char>(kBytes);
  auto copy = [&] {
    check(cudaMemcpyAsync(target, source, kBytes, cudaMemcpyDeviceToDevice), "copying");
  };
  copy();
  return 2.0 * kBytes * kCopies / elapsed_us(nullptr, [&] {
           for (int i = 0; i < kCopies; ++i) copy();
         });
}

// Touching so much other memory leaves nothing in the L2 cache.
inline size_t cache_flush_bytes() {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, 0), "reading the size of the cache");
  return size_t{4} * bytes;
}

// Launches the calls of one step for one rank. It is given the step's index.
using Step = std::function<void(const Caller&, int)>;

class Rig {
 public:
  // `sms` of 0 gives each rank an even share of the SMs.
  Rig(int ranks, bool has_gpu_each, int sms, Transport transport, bool fenced,
      double timeout_seconds)
      : gpus_(has_gpu_each ? ranks : 1) {
    if (has_gpu_each) fenced |= !open_links();
    std::vector<cudaStream_t> streams = has_gpu_each ? take_gpus(sms) : divide_gpu(ranks, sms);
    std::vector<PeerMemory> peers;
    for (int rank = 0; rank < ranks; ++rank) {
      select(rank);
      // With an empty pool, a buffer's offset is its address.
      EndpointOptions options{rank % gpus_,
                              rank,
                              ranks,
                              uint32_t(rank),
                              gpu_sms_ * gpus_ / ranks,
                              sms_,
                              {},
                              /*has_fifos=*/transport == Transport::kStream,
                              fenced,
                              /*networked=*/false,
                              prepare_current_device().has_hopper_kernels};
      auto& endpoint = endpoints_.emplace_back(std::make_unique<Endpoint>(options));
      endpoint->set_timeout(timeout_seconds);
      peers.push_back({endpoint->allocate_workspace(), {}, /*is_in_this_process=*/true});
      callers_.push_back({endpoint->view(),
                          arrays_.upload(std::vector{options.position}),
                          0,
                          streams[rank],
                          transport,
                          {}});
    }
    for (auto& endpoint : endpoints_) endpoint->connect(peers);
    for (const PeerMemory& peer : peers) close(std::get<int>(peer.workspace));
  }

  int ranks() const { return callers_.size(); }
  int gpus() const { return gpus_; }
  int sms() const { return sms_; }
  double link_rate() const { return link_rate_; }
  // What the busiest link carried in one direction during a step that was last timed, over its
  // rate.
  double link_us() const { return link_us_; }
  size_t workspace_bytes() const { return callers_[0].self.workspace_bytes(); }

  // Makes the rank's GPU the one on which arrays are made, filled and checked.
  void select(int rank) const { check(cudaSetDevice(rank % gpus_), "selecting a GPU"); }

  // Applies to the steps that are timed from now on.
  void configure(uint64_t link_delay_ns, double link_rate, LowLatency algorithm) {
#ifdef MOE_NO_FAULT_INJECTION
    if (link_rate != 0) throw std::runtime_error("this build has no hooks that pace links");
#endif
    link_rate_ = link_rate;
    links_ = link_rate != 0 ? arrays_.upload(std::vector<PacedLink>(2 * ranks())) : nullptr;
    uint32_t points = link_delay_ns ? 1 << int(DelayPoint::kBeforeSignal) : 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      endpoints_[rank]->inject_faults({points, 0, link_delay_ns}, kWindowRanks, algorithm);
      callers_[rank].self = endpoints_[rank]->view();
      if (links_) callers_[rank].self.pacing = {links_, float(kTicksPerNs / link_rate)};
    }
  }

  // The median time of a step, with every rank replaying a graph of `steps` of them.
  double time_us(int steps, const Step& step, bool flushes_cache = false, int replays = 7) const {
    if (links_) check(cudaMemset(links_, 0, 2 * ranks() * sizeof(PacedLink)), "clearing the links");
    std::vector<cudaGraphExec_t> graphs;
    for (const Caller& caller : callers_) graphs.push_back(record(caller, steps, step));
    auto replay = [&](int rank) {
      select(rank);
      check(cudaGraphLaunch(graphs[rank], callers_[rank].stream), "replaying");
    };
    Arrays arrays;
    std::vector<char*> other_memory;
    for (int gpu = 0; flushes_cache && gpu < gpus_; ++gpu) {
      select(gpu);
      other_memory.push_back(arrays.make<char>(cache_flush_bytes()));
    }
    std::vector<double> times;
    for (int i = 0; i < replays; ++i) {
      for (int gpu = 0; flushes_cache && gpu < gpus_; ++gpu) {
        select(gpu);
        check(cudaMemset(other_memory[gpu], i, cache_flush_bytes()), "flushing the cache");
      }
      synchronize();
      // No rank can start before the last one does, so the last one's time is everyone's.
      for (int rank = 0; rank < ranks() - 1; ++rank) replay(rank);
      select(ranks() - 1);
      times.push_back(elapsed_us(callers_.back().stream, [&] { replay(ranks() - 1); }) / steps);
      synchronize();
    }
    for (cudaGraphExec_t graph : graphs) cudaGraphExecDestroy(graph);
    link_us_ = 0;
    for (const PacedLink& link : links_ ? download(links_, 2 * ranks()) : std::vector<PacedLink>{})
      link_us_ = std::max(link_us_, link.bytes / link_rate_ / 1e3 / steps / replays);
    std::sort(times.begin(), times.end());
    return times[replays / 2];
  }

 private:
  // Lets each GPU reach the others' arrays. Returns whether all links keep 128-byte stores whole.
  bool open_links() const {
    int visible;
    check(cudaGetDeviceCount(&visible), "counting GPUs");
    if (visible < gpus_) {
      throw std::runtime_error("--devices needs a GPU for each of " + std::to_string(gpus_) +
                               " ranks, but CUDA has " + std::to_string(visible));
    }
    bool keep_lines_whole = true;
    for (int gpu = 0; gpu < gpus_; ++gpu) {
      select(gpu);
      for (int peer = 0; peer < gpus_; ++peer) {
        if (peer == gpu) continue;
        check(cudaDeviceEnablePeerAccess(peer, 0),
              "giving GPU " + std::to_string(gpu) + " access to GPU " + std::to_string(peer));
        keep_lines_whole &= link_between(gpu, peer) == "nvlink";
      }
    }
    return keep_lines_whole;
  }

  std::vector<cudaStream_t> take_gpus(int sms) {
    std::vector<cudaStream_t> streams(gpus_);
    for (int gpu = 0; gpu < gpus_; ++gpu) {
      select(gpu);
      gpu_sms_ = std::min(gpu_sms_, prepare_current_device().sms);
      check(cudaStreamCreateWithFlags(&streams[gpu], cudaStreamNonBlocking), "creating a stream");
    }
    sms_ = sms ? std::min(sms, gpu_sms_) : gpu_sms_;
    return streams;
  }

  // Green contexts keep a rank that waits from taking the SMs of the rank that it waits for.
  std::vector<cudaStream_t> divide_gpu(int ranks, int sms) {
    CUdevResource gpu;
    check(MOE_DRIVER(cuDeviceGetDevResource)(0, &gpu, CU_DEV_RESOURCE_TYPE_SM), "counting SMs");
    gpu_sms_ = gpu.sm.smCount;
    if (sms == 0) sms = gpu_sms_ / ranks / 2 * 2;
    std::vector<CUdevResource> slices(ranks);
    unsigned made = ranks;
    check(MOE_DRIVER(cuDevSmResourceSplitByCount)(slices.data(), &made, &gpu, nullptr,
                                                  CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING,
                                                  sms),
          "dividing the SMs");
    if (int(made) != ranks) throw std::runtime_error("the GPU has too few SMs for so many ranks");
    sms_ = slices[0].sm.smCount;
    std::vector<cudaStream_t> streams;
    for (CUdevResource& slice : slices) {
      CUdevResourceDesc description;
      CUgreenCtx context;
      check(MOE_DRIVER(cuDevResourceGenerateDesc)(&description, &slice, 1),
            "describing a slice of SMs");
      check(MOE_DRIVER(cuGreenCtxCreate)(&context, description, 0, CU_GREEN_CTX_DEFAULT_STREAM),
            "creating a green context");
      check(MOE_DRIVER(cuGreenCtxStreamCreate)(&streams.emplace_back(), context,
                                               CU_STREAM_NON_BLOCKING, 0),
            "creating a stream");
    }
    return streams;
  }

  cudaGraphExec_t record(const Caller& caller, int steps, const Step& step) const {
    select(caller.self.rank);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    check(cudaStreamBeginCapture(caller.stream, cudaStreamCaptureModeRelaxed),
          "starting a capture");
    for (int i = 0; i < steps; ++i) step(caller, i);
    check(cudaStreamEndCapture(caller.stream, &graph), "ending a capture");
    check(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
    check(cudaGraphUpload(executable, caller.stream), "uploading a graph");
    cudaGraphDestroy(graph);
    return executable;
  }

  void synchronize() const {
    for (int gpu = 0; gpu < gpus_; ++gpu) {
      select(gpu);
      check(cudaDeviceSynchronize(), "waiting for a GPU");
    }
    for (const Caller& caller : callers_)
      check(cudaStreamSynchronize(caller.stream), "waiting for a rank");
    for (const auto& endpoint : endpoints_) {
      if (auto message = endpoint->error_message()) throw std::runtime_error(*message);
    }
  }

  int gpus_;
  int gpu_sms_ = INT_MAX;
  int sms_;
  double link_rate_ = 0;
  PacedLink* links_ = nullptr;
  mutable double link_us_ = 0;
  Arrays arrays_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  std::vector<Caller> callers_;
};

}  // namespace moe::bench
