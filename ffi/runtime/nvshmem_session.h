// NVSHMEM in this process. It is started once, and never ended, since that would wait for all.
#pragma once

#include <nvshmem_host.h>

#include <cstring>

#include "base/driver.h"
#include "comm/nvshmem.h"
#include "comm/workspace.h"

namespace moe {

// Every process of the session calls the constructor, allocate() and release() together.
class Session {
 public:
  static std::vector<uint8_t> make_id() {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    check_nvshmem(nvshmemx_get_uniqueid(&id), "opening NVSHMEM's bootstrap socket");
    auto* bytes = reinterpret_cast<const uint8_t*>(&id);
    return {bytes, bytes + sizeof(id)};
  }

  // NVSHMEM ends the process if its heap cannot grow, so this comes before all that may grow it.
  static void require_room(int device, size_t bytes) {
    constexpr size_t kHeapStep = size_t{512} << 20;  // Unless NVSHMEM_CUMEM_GRANULARITY is set.
    DeviceScope scope(device);
    size_t free, total;
    check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
    if (free >= bytes + kHeapStep) return;
    throw std::runtime_error("allocating a workspace of " + std::to_string(bytes) +
                             " bytes in NVSHMEM's heap needs " + std::to_string(bytes + kHeapStep) +
                             " bytes outside XLA's pool, but " + std::to_string(free) +
                             " are free");
  }

  Session(int device, const std::vector<uint8_t>& id, int pe, int size) : device_(device) {
    DeviceScope scope(device);
    nvshmemx_uniqueid_t unique_id;
    if (id.size() != sizeof(unique_id)) throw std::runtime_error("NVSHMEM's id is malformed");
    std::memcpy(&unique_id, id.data(), sizeof(unique_id));
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    check_nvshmem(nvshmemx_set_attr_uniqueid_args(pe, size, &unique_id, &attributes),
                  "starting NVSHMEM");
    // This is what nvshmemx_init_attr calls, but that ends the process if it fails.
    int threading;
    check_nvshmem(nvshmemi_init_thread(NVSHMEM_THREAD_SERIALIZED, &threading,
                                       NVSHMEMX_INIT_WITH_UNIQUEID, &attributes,
                                       {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                                        NVSHMEM_VENDOR_PATCH_VERSION}),
                  "starting NVSHMEM");
    if (nvshmem_my_pe() != pe || nvshmem_n_pes() != size)
      throw std::runtime_error("another library has started NVSHMEM among other processes");
  }

  uintptr_t allocate(size_t bytes) const {
    DeviceScope scope(device_);
    if (void* memory = nvshmem_align(alignof(Fifo), bytes))
      return reinterpret_cast<uintptr_t>(memory);
    throw std::runtime_error("allocating a workspace of " + std::to_string(bytes) +
                             " bytes in NVSHMEM's heap, outside XLA's pool, failed");
  }

  void release(uintptr_t memory) const {
    DeviceScope scope(device_);
    nvshmem_free(reinterpret_cast<void*>(memory));
  }

  // Waits until all that this process's kernels have sent has arrived.
  void flush() const {
    DeviceScope scope(device_);
    nvshmem::launch_quiet(cudaStreamPerThread);
    check(cudaStreamSynchronize(cudaStreamPerThread), "completing NVSHMEM's puts");
  }

 private:
  static void check_nvshmem(int status, const char* action) {
    if (status == 0) return;
    throw std::runtime_error(std::string(action) + " failed with status " + std::to_string(status) +
                             "; NVSHMEM_DEBUG=INFO shows why");
  }

  int device_;
};

}  // namespace moe
