#include <vector>

#include "kernels/launch.h"
#include "memory/check.h"

namespace moe {
namespace {

std::vector<const void*>& kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace

bool register_kernel(const void* kernel) {
  kernels().push_back(kernel);
  return true;
}

bool load_kernels(int shared_bytes) {
  for (const void* kernel : kernels()) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "loading a kernel");
  }
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernels().front()), "loading a kernel");
  return attributes.ptxVersion >= 90;
}

}  // namespace moe
