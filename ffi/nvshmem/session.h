// NVSHMEM in this process. It is started once, and never ended, since that would wait for all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory/driver.h"

namespace moe {

// Every process of the session calls the constructor, allocate() and release() together.
class Session {
 public:
  static std::vector<uint8_t> make_id();
  // NVSHMEM ends the process if its heap cannot grow, so this comes before all that may grow it.
  static void require_room(int device, size_t bytes);
  Session(int device, const std::vector<uint8_t>& id, int address, int size);

  uintptr_t allocate(size_t bytes) const;
  void release(uintptr_t memory) const;
  // Waits until all that this process's kernels have sent has arrived.
  void flush() const;

 private:
  int device_;
};

}  // namespace moe
