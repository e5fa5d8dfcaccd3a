// Launching a kernel that may overlap the one before it.
#pragma once

#include "base/kernels.h"

namespace moe::mma {

// With `starts_early`, the kernel may start while the one before it ends, and must wait for that
// one by itself. This is programmatic dependent launch, which needs code for sm_90 or later.
template <class Kernel, class... Arguments>
void launch_kernel(Kernel kernel, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   bool starts_early, const Arguments&... arguments) {
  cudaLaunchAttribute overlaps{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlaps.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid, block, shared_bytes, stream, &overlaps, starts_early};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace moe::mma
