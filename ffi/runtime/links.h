// What CUDA says of the link between two GPUs of a host.
#pragma once

#include <string>

#include "base/common.h"

namespace moe {

// NVLink carries atomics, but so does PCIe under some settings, so Python asks NVML too.
inline std::string link_between(int device, int peer) {
  if (peer == device) return "self";
  auto has = [&](cudaDeviceP2PAttr attribute) {
    int value;
    check(cudaDeviceGetP2PAttribute(&value, attribute, device, peer), "describing a link");
    return value != 0;
  };
  if (!has(cudaDevP2PAttrAccessSupported)) return "none";
  return has(cudaDevP2PAttrNativeAtomicSupported) ? "nvlink" : "pcie";
}

}  // namespace moe
