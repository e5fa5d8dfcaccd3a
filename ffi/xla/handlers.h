// What the XLA FFI handlers have in common. jax_moe_comm/_transports/cuda/ emits calls to them.
#pragma once

#include <map>

#include "base/common.h"
#include "xla/ffi/api/ffi.h"

namespace moe {

namespace ffi = xla::ffi;

using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// The calls between ranks. Each has moe_begin_execution as its `initialize` stage.
Handlers call_handlers();
extern "C" XLA_FFI_Handler moe_begin_execution;
// Only the main module has these, and it serves `nvshmem` with them too.
Handlers local_handlers();
Handlers expert_handlers();

constexpr auto kCapturable = ffi::Traits::kCmdBufferCompatible;
inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

inline void require(bool condition, const char* subject, const char* problem) {
  if (!condition) throw std::runtime_error(std::string(subject) + " " + problem);
}

template <class Body>
ffi::Error reporting_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                      std::string("jax_moe_comm: ") + error.what());
  }
}

// An operand that is declared to alias a result may still be another buffer, if one of XLA's passes
// has rewritten the call.
inline void copy_unless_same(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (to == from || bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream), "copying an operand");
}

}  // namespace moe

// Names a member of a struct of attributes to XLA.
#define MOE_MEMBER(type, name) xla::ffi::StructMember<decltype(moe::type::name)>(#name)
