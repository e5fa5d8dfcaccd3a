#include "nvshmem/session.h"

#include <nvshmem_host.h>

#include <cstring>
#include <string>

#include "device/workspace.h"

namespace moe {
namespace {

void check_nvshmem(int status, const char* action) {
  if (status == 0) return;
  throw std::runtime_error(std::string(action) + " failed with status " + std::to_string(status) +
                           "; NVSHMEM_DEBUG=INFO shows why");
}

}  // namespace

std::vector<uint8_t> Session::make_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check_nvshmem(nvshmemx_get_uniqueid(&id), "opening NVSHMEM's bootstrap socket");
  auto* bytes = reinterpret_cast<const uint8_t*>(&id);
  return {bytes, bytes + sizeof(id)};
}

void Session::require_room(int device, size_t bytes) {
  constexpr size_t kHeapStep = size_t{512} << 20;  // Unless NVSHMEM_CUMEM_GRANULARITY is set.
  DeviceScope scope(device);
  size_t free, total;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  if (free >= bytes + kHeapStep) return;
  throw std::runtime_error("allocating a workspace of " + std::to_string(bytes) +
                           " bytes in NVSHMEM's heap needs " + std::to_string(bytes + kHeapStep) +
                           " bytes outside XLA's pool, but " + std::to_string(free) + " are free");
}

Session::Session(int device, const std::vector<uint8_t>& id, int address, int size)
    : device_(device) {
  DeviceScope scope(device);
  nvshmemx_uniqueid_t unique_id;
  if (id.size() != sizeof(unique_id)) throw std::runtime_error("NVSHMEM's id is malformed");
  std::memcpy(&unique_id, id.data(), sizeof(unique_id));
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check_nvshmem(nvshmemx_set_attr_uniqueid_args(address, size, &unique_id, &attributes),
                "starting NVSHMEM");
  // This is what nvshmemx_init_attr calls, but that ends the process if it fails.
  int threading;
  check_nvshmem(nvshmemi_init_thread(NVSHMEM_THREAD_SERIALIZED, &threading,
                                     NVSHMEMX_INIT_WITH_UNIQUEID, &attributes,
                                     {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                                      NVSHMEM_VENDOR_PATCH_VERSION}),
                "starting NVSHMEM");
  if (nvshmem_my_pe() != address || nvshmem_n_pes() != size)
    throw std::runtime_error("another library has started NVSHMEM among other processes");
}

uintptr_t Session::allocate(size_t bytes) const {
  DeviceScope scope(device_);
  if (void* memory = nvshmem_align(alignof(Fifo), bytes))
    return reinterpret_cast<uintptr_t>(memory);
  throw std::runtime_error("allocating a workspace of " + std::to_string(bytes) +
                           " bytes in NVSHMEM's heap, outside XLA's pool, failed");
}

void Session::release(uintptr_t memory) const {
  DeviceScope scope(device_);
  nvshmem_free(reinterpret_cast<void*>(memory));
}

}  // namespace moe
