// The module of the direct and stream transports, which also tells what connects the GPUs.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include <map>
#include <string>
#include <tuple>

#include "base/driver.h"
#include "base/kernels.h"
#include "runtime/links.h"
#include "xla/bindings.h"

namespace moe {
namespace {

// A GPU's identity across the processes of a host.
std::string bus_id(int device) {
  char name[32];
  check(cudaDeviceGetPCIBusId(name, sizeof(name), device), "describing a GPU");
  return name;
}

// The GPU's identity, its number of SMs, and its link to each GPU that this process can see.
std::tuple<std::string, int, std::map<std::string, std::string>> describe_device(int device) {
  int sms, devices;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device), "describing a GPU");
  check(cudaGetDeviceCount(&devices), "counting GPUs");
  std::map<std::string, std::string> links;
  for (int peer = 0; peer < devices; ++peer) links[bus_id(peer)] = link_between(device, peer);
  return {bus_id(device), sms, links};
}

// Gives a function that needs a current context the device as a first argument.
template <class Result, class... Arguments>
auto on_device(Result (*function)(Arguments...)) {
  return [function](int device, Arguments... arguments) {
    DeviceScope scope(device);
    return function(arguments...);
  };
}

}  // namespace
}  // namespace moe

NB_MODULE(_jax_moe_comm_cuda, module) {
  using namespace moe;
  module.def("describe_device", describe_device, ReleasesGil());

  // Returns whether those with wgmma are among them.
  module.def("prepare_kernels",
             on_device(+[] { return prepare_current_device().has_hopper_kernels; }), ReleasesGil());

  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.def("local_handlers", [] {
    nb::dict handlers;
    for (const Handlers& some : {local_handlers(), expert_handlers()}) {
      for (const auto& [name, handler] : some)
        handlers[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return handlers;
  });

  nb::class_<Region>(module, "Region")
      .def(nb::init<uintptr_t, size_t>())
      .def_ro("address", &Region::address)
      .def_ro("bytes", &Region::bytes);
  module.def("reservation_around", on_device(reservation_around), ReleasesGil());
  module.def("allocation_around", on_device(allocation_around), ReleasesGil());
  module.def("export_allocation", on_device(export_allocation), nb::arg("device"),
             nb::arg("region"), nb::arg("to_fabric") = false, ReleasesGil());

  nb::class_<PeerMemory>(module, "PeerMemory").def(nb::init<SharedHandle, Region, bool>());
  bind_endpoints(module, /*networked=*/false)
      .def("allocate_workspace", &XlaEndpoint::allocate_workspace, nb::arg("for_fabric") = false,
           ReleasesGil())
      .def("connect", &XlaEndpoint::connect, ReleasesGil())
      .def("map_pool", &XlaEndpoint::map_pool, ReleasesGil())
      .def("set_local_ranks", &XlaEndpoint::set_local_ranks)
      .def("set_pool_sharer", &XlaEndpoint::set_pool_sharer, nb::arg().none())
      .def("share_pool", &XlaEndpoint::share_pool, ReleasesGil())
      .def("write_test_pattern", &XlaEndpoint::write_test_pattern, ReleasesGil())
      .def("has_test_pattern", &XlaEndpoint::has_test_pattern, ReleasesGil());
}
