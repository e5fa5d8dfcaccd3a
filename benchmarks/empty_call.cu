// An FFI call that launches an empty kernel: the least that any call costs inside XLA.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

__global__ void do_nothing() {}

ffi::Error launch(cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets) {
  do_nothing<<<1, 1, 0, stream>>>();
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    empty_call, launch,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets(),
    {ffi::Traits::kCmdBufferCompatible});
