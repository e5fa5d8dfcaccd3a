// The list of the library's kernels, and what each GPU needs before it can launch them.
#pragma once

#include <map>
#include <mutex>

#include "base/common.h"

namespace moe {

enum class KernelKind {
  kExchange,    // Part of a call between ranks. These all plan for one size of shared memory.
  kLocal,       // It involves no other rank.
  kHopperOnly,  // The same, but compiled for sm_90a, whose code runs on no other GPU.
};

struct Kernel {
  const void* function;
  KernelKind kind;
};

inline std::vector<Kernel>& registered_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

// Launch `preloaded<kernel>` instead of `kernel`. Naming it so registers it as the library loads.
template <auto kKernel, KernelKind kKind = KernelKind::kExchange>
const auto preloaded = (registered_kernels().push_back({(const void*)kKernel, kKind}), kKernel);

struct PreparedDevice {
  int sms;
  int shared_bytes;           // The most that a block may have, static and dynamic together.
  int exchange_shared_bytes;  // The dynamic shared memory that any kExchange kernel may take.
  bool has_hopper_kernels;
  bool is_sm90_or_later;  // Whether the code that it runs was compiled for such a GPU.
};

// Loads every kernel that the current GPU can run, the first time that it is called there, and
// lets each take all shared memory. A group calls it as it is made, since CUDA's lazy loading could
// deadlock: a load may wait for a running kernel that is waiting for this rank.
inline const PreparedDevice& prepare_current_device() {
  static std::mutex mutex;
  static std::map<int, PreparedDevice> devices;
  int device;
  check(cudaGetDevice(&device), "finding the current GPU");
  std::lock_guard lock(mutex);
  if (auto known = devices.find(device); known != devices.end()) return known->second;

  auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device), "describing a GPU");
    return value;
  };
  PreparedDevice prepared{};
  prepared.sms = attribute(cudaDevAttrMultiProcessorCount);
  prepared.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  prepared.exchange_shared_bytes = prepared.shared_bytes;
  bool is_hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  for (auto [function, kind] : registered_kernels()) {
    if (kind == KernelKind::kHopperOnly && !is_hopper) continue;
    cudaFuncAttributes attributes;  // Reading them loads the kernel.
    check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
    int dynamic_bytes = prepared.shared_bytes - attributes.sharedSizeBytes;
    check(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "giving a kernel its shared memory");
    prepared.has_hopper_kernels |= kind == KernelKind::kHopperOnly;
    if (kind != KernelKind::kExchange) continue;
    prepared.exchange_shared_bytes = std::min(prepared.exchange_shared_bytes, dynamic_bytes);
    prepared.is_sm90_or_later = attributes.ptxVersion >= 90;
  }
  return devices.emplace(device, prepared).first->second;
}

}  // namespace moe
