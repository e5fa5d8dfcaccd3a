#include "runtime/mapping.h"

#include <utility>

#include "base/driver.h"

namespace moe {
namespace {

CUmemAllocationHandleType handle_type(bool is_fabric) {
  return is_fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

CUmemLocation location_of(int device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return location;
}

}  // namespace

Region reservation_around(uintptr_t address) {
  Region region;
  auto query = MOE_DRIVER(cuPointerGetAttribute);
  check(query(&region.address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address),
        "finding XLA's memory pool");
  check(query(&region.bytes, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address),
        "finding XLA's memory pool");
  return region;
}

std::optional<Region> allocation_around(uintptr_t address) {
  CUdeviceptr start;
  size_t bytes;
  if (MOE_DRIVER(cuMemGetAddressRange)(&start, &bytes, address) != CUDA_SUCCESS)
    return std::nullopt;
  return Region{start, bytes};
}

SharedHandle export_allocation(Region region, bool to_fabric) {
  CUmemGenericAllocationHandle handle;
  check(MOE_DRIVER(cuMemRetainAllocationHandle)(&handle, region.pointer()),
        "getting a memory handle");
  int descriptor = -1;
  FabricHandle fabric{};
  void* shareable = to_fabric ? static_cast<void*>(fabric.data()) : &descriptor;
  CUresult status =
      MOE_DRIVER(cuMemExportToShareableHandle)(shareable, handle, handle_type(to_fabric), 0);
  MOE_DRIVER(cuMemRelease)(handle);
  check(status, "exporting a memory handle");
  return to_fabric ? SharedHandle(fabric) : SharedHandle(descriptor);
}

void open_to_device(Region region, int device) {
  CUmemAccessDesc access{location_of(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  unsigned long long granted = 0;
  check(MOE_DRIVER(cuMemGetAccess)(&granted, &access.location, region.address),
        "reading access rights");
  if (granted == access.flags) return;
  check(MOE_DRIVER(cuMemSetAccess)(region.address, region.bytes, &access, 1),
        "giving GPU " + std::to_string(device) + " access to a peer's memory");
}

Mapping Mapping::allocate(int device, size_t bytes, bool for_fabric) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = handle_type(for_fabric);
  properties.location = location_of(device);
  size_t page;
  check(MOE_DRIVER(cuMemGetAllocationGranularity)(&page, &properties,
                                                  CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "reading the page size");
  bytes = (bytes + page - 1) / page * page;
  Mapping mapping(device, bytes);
  CUmemGenericAllocationHandle handle;
  check(MOE_DRIVER(cuMemCreate)(&handle, bytes, &properties, 0),
        "allocating a workspace of " + std::to_string(bytes) + " bytes outside XLA's pool");
  mapping.map(handle, 0, bytes);
  return mapping;
}

void Mapping::import(SharedHandle shared, size_t offset, size_t bytes) {
  if (!region_.holds(region_.pointer() + offset, bytes))
    throw std::runtime_error("a peer's memory does not fit the addresses reserved for it");
  CUmemGenericAllocationHandle handle;
  // The driver takes a fabric handle by address, and a descriptor by value.
  auto* fabric = std::get_if<FabricHandle>(&shared);
  void* shareable =
      fabric ? fabric->data() : reinterpret_cast<void*>(intptr_t{std::get<int>(shared)});
  check(MOE_DRIVER(cuMemImportFromShareableHandle)(&handle, shareable, handle_type(fabric)),
        "importing a peer's memory");
  map(handle, offset, bytes);
}

void Mapping::map(CUmemGenericAllocationHandle handle, size_t offset, size_t bytes) {
  Region region{region_.address + offset, bytes};
  allocations_.push_back({handle, region});
  check(MOE_DRIVER(cuMemMap)(region.address, bytes, 0, handle, 0), "mapping memory");
  open_to_device(region, device_);
}

Mapping::Mapping(int device, size_t bytes) : device_(device) {
  CUdeviceptr address;
  check(MOE_DRIVER(cuMemAddressReserve)(&address, bytes, 0, 0, 0), "reserving addresses");
  region_ = {address, bytes};
}

Mapping::Mapping(Mapping&& other) noexcept
    : device_(other.device_),
      region_(std::exchange(other.region_, {})),
      allocations_(std::exchange(other.allocations_, {})) {}

// Errors are ignored: after a trap every call fails, and the driver has dropped the memory anyway.
Mapping::~Mapping() {
  for (const Allocation& allocation : allocations_) {
    MOE_DRIVER(cuMemUnmap)(allocation.region.address, allocation.region.bytes);
    MOE_DRIVER(cuMemRelease)(allocation.handle);
  }
  if (region_.bytes != 0) MOE_DRIVER(cuMemAddressFree)(region_.address, region_.bytes);
}

}  // namespace moe
