// The CUDA driver, found at run time so that the library loads on a machine without one.
#pragma once

#include <cuda.h>

#include "base/common.h"

// Looks a driver function up once, for example MOE_DRIVER(cuMemMap)(...).
#define MOE_DRIVER(name)                                                                          \
  ([] {                                                                                           \
    static auto function = reinterpret_cast<decltype(&name)>(::moe::find_driver_function(#name)); \
    return function;                                                                              \
  }())

namespace moe {

inline void* find_driver_function(const char* name) {
  // The version whose signatures the calls are written against.
  constexpr unsigned kInterfaceVersion = 12080;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault),
        "loading the CUDA driver");
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return function;
}

inline void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  const char* description = nullptr;
  MOE_DRIVER(cuGetErrorString)(status, &description);
  throw std::runtime_error(std::string(action) +
                           " failed: " + (description ? description : "unknown error"));
}

// Makes a device's primary context, which XLA uses too, current while it lives. Going back with
// cudaSetDevice would create a context on a GPU that this process may not use.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    CUcontext context;
    check(MOE_DRIVER(cuDevicePrimaryCtxRetain)(&context, device),
          "opening GPU " + std::to_string(device));
    check(MOE_DRIVER(cuCtxPushCurrent)(context), "selecting GPU " + std::to_string(device));
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    CUcontext context;
    MOE_DRIVER(cuCtxPopCurrent)(&context);
    MOE_DRIVER(cuDevicePrimaryCtxRelease)(device_);
  }

 private:
  int device_;
};

}  // namespace moe
