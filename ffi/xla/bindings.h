// The Python bindings that both modules have. jax_moe_comm/_runtime drives them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "xla/handlers.h"
#include "xla/xla_endpoint.h"

namespace moe {

namespace nb = nanobind;

// Calls that reach the driver can block, and the threads of other ranks must keep running.
using ReleasesGil = nb::call_guard<nb::gil_scoped_release>;

// A call's handlers by stage, as jax.ffi.register_ffi_target takes them.
inline nb::dict handlers() {
  nb::dict handlers;
  for (const auto& [name, execute] : call_handlers()) {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(moe_begin_execution));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
    handlers[name.c_str()] = stages;
  }
  return handlers;
}

// Returns the class of endpoints, for the module to add its way of connecting them.
inline nb::class_<XlaEndpoint> bind_endpoints(nb::module_& module, bool networked) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // Endpoints live as long as the process.
  module.def("handlers", handlers);
#ifdef MOE_NO_FAULT_INJECTION
  module.attr("has_delay_hooks") = false;
#else
  module.attr("has_delay_hooks") = true;
#endif
  module.def(
      "obtain_endpoint",
      [networked](int64_t group, int64_t abstract_group, int device, int rank, int size,
                  uint32_t position, int sms, int max_blocks, uintptr_t pool_address,
                  size_t pool_bytes, bool has_fifos, bool fenced,
                  bool all_have_wgmma) -> XlaEndpoint& {
        Region pool{pool_address, pool_bytes};
        return obtain_endpoint({group, abstract_group},
                               {device, rank, size, position, sms, max_blocks, pool, has_fifos,
                                fenced, networked, all_have_wgmma});
      },
      "group"_a, "abstract_group"_a, "device"_a, "rank"_a, "size"_a, "position"_a, "sms"_a,
      "max_blocks"_a, "pool_address"_a, "pool_bytes"_a, "has_fifos"_a, "fenced"_a,
      "all_have_wgmma"_a, nb::rv_policy::reference, ReleasesGil());
  return nb::class_<XlaEndpoint>(module, "Endpoint")
      .def("reset", &XlaEndpoint::reset, ReleasesGil())
      .def("count_executions_anew", &XlaEndpoint::count_executions_anew)
      .def("pause_executions", &XlaEndpoint::pause_executions)
      .def("close", &XlaEndpoint::close, ReleasesGil())
      .def("error_message", &XlaEndpoint::error_message)
      .def("culprit", &XlaEndpoint::culprit)
      .def("set_timeout", &XlaEndpoint::set_timeout)
      .def("stats",
           [](const XlaEndpoint& endpoint) {
             EndpointStats stats = endpoint.stats();
             return nb::make_tuple(stats.calls, stats.waited);
           })
      .def("has_trapped", &XlaEndpoint::has_trapped)
      .def("workspace_bytes",
           [](const XlaEndpoint& endpoint) { return endpoint.view().workspace_bytes(); })
      .def("is_fenced", [](const XlaEndpoint& endpoint) { return endpoint.view().fenced; })
      .def(
          "inject_faults",
          [](XlaEndpoint& endpoint, uint32_t points, uint32_t random_ns, uint64_t fixed_ns,
             int window, int low_latency) {
            endpoint.inject_faults({points, random_ns, fixed_ns}, window, LowLatency(low_latency));
          },
          "points"_a = 0, "random_ns"_a = 0, "fixed_ns"_a = 0, "window"_a = kWindowRanks,
          "low_latency"_a = int(LowLatency::kBySize));
}

}  // namespace moe
