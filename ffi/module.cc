// The module of the direct and stream transports, which also tells what connects the GPUs.
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include <map>
#include <string>
#include <tuple>

#include "bindings.h"
#include "memory/driver.h"

namespace moe {
namespace {

// A GPU's identity across the processes of a host.
std::string bus_id(int device) {
  char name[32];
  check(cudaDeviceGetPCIBusId(name, sizeof(name), device), "describing a GPU");
  return name;
}

// NVLink shows in that it carries atomics.
std::string link_between(int device, int peer) {
  if (peer == device) return "self";
  auto has = [&](cudaDeviceP2PAttr attribute) {
    int value;
    check(cudaDeviceGetP2PAttribute(&value, attribute, device, peer), "describing a link");
    return value != 0;
  };
  if (!has(cudaDevP2PAttrAccessSupported)) return "none";
  return has(cudaDevP2PAttrNativeAtomicSupported) ? "nvlink" : "pcie";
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

}  // namespace
}  // namespace moe

NB_MODULE(_jax_moe_comm_cuda, module) {
  using namespace moe;
  module.def("describe_device", describe_device, ReleasesGil());

  nb::class_<Region>(module, "Region")
      .def(nb::init<uintptr_t, size_t>())
      .def_ro("address", &Region::address)
      .def_ro("bytes", &Region::bytes);
  module.def(
      "allocation_around",
      [](int device, uintptr_t address) {
        DeviceScope scope(device);
        return allocation_around(address);
      },
      ReleasesGil());
  module.def(
      "export_allocation",
      [](int device, Region region) {
        DeviceScope scope(device);
        return export_allocation(region);
      },
      ReleasesGil());

  nb::class_<PeerMemory>(module, "PeerMemory").def(nb::init<int, int, Region>());
  bind_endpoints(module, /*networked=*/false)
      .def("allocate_workspace", &Endpoint::allocate_workspace, ReleasesGil())
      .def("connect", &Endpoint::connect, ReleasesGil());
}
