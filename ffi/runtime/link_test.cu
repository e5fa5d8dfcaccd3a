// The test of a link that endpoint.h describes.
#include "base/driver.h"
#include "runtime/endpoint.h"

namespace moe {
namespace {

constexpr int kVectors = sizeof(Mailbox) / sizeof(uint4);

__device__ uint4 pattern(int owner, int writer, int index) {
  uint32_t word = uint32_t((owner * kMaxRanks + writer) * kVectors + index + 1) * 0x9e3779b1;
  return {word, ~word, word * 3, word * 5};
}

__global__ void write_pattern(uint4* mailbox, int owner, int writer) {
  for (int i = threadIdx.x; i < kVectors; i += kThreads) mailbox[i] = pattern(owner, writer, i);
}

__global__ void compare_pattern(const uint4* mailbox, int owner, int writer, HostReport* report) {
  bool matches = true;
  for (int i = threadIdx.x; i < kVectors; i += kThreads) {
    uint4 found = __ldcv(mailbox + i), wanted = pattern(owner, writer, i);
    matches &=
        found.x == wanted.x && found.y == wanted.y && found.z == wanted.z && found.w == wanted.w;
  }
  matches = __syncthreads_and(matches);
  if (threadIdx.x == 0) report->has_test_pattern = matches;
}

void finish() {
  check(cudaGetLastError(), "testing a link");
  check(cudaStreamSynchronize(cudaStreamPerThread), "testing a link");
}

}  // namespace

void Endpoint::write_test_pattern(int owner) const {
  DeviceScope scope(options_.device);
  auto* mailbox = reinterpret_cast<uint4*>(peers_.at(owner).workspace + view_.rank);
  write_pattern<<<1, kThreads, 0, cudaStreamPerThread>>>(mailbox, owner, view_.rank);
  finish();
}

bool Endpoint::has_test_pattern(int owner, int writer) const {
  DeviceScope scope(options_.device);
  auto* mailbox = reinterpret_cast<uint4*>(peers_.at(owner).workspace + writer);
  compare_pattern<<<1, kThreads, 0, cudaStreamPerThread>>>(mailbox, owner, writer, view_.report);
  finish();
  return view_.report->has_test_pattern != 0;
}

}  // namespace moe
