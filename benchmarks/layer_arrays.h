// What the layer's benchmark does to arrays beside the library's kernels. All pointers are on the
// device. The functions that take a stream stand for XLA's small fusions in routed_experts.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace moe::bench {

struct Bytes {
  char* data;
  int64_t count;
};

// Fills an array of bf16 with values that are about normal.
void draw(char* values, int64_t count, float deviation, uint64_t seed);
bool have_same_bits(const void* first, const void* second, int64_t bytes);
bool are_finite(const char* values, int64_t count);

// The rank of each choice that is its token's first there, or else -1.
void find_leading_ranks(const int32_t* slot_ids, int tokens, int top_k, int slots, int32_t* ranks,
                        cudaStream_t stream);
// The slots of this rank that the first `*used` arrivals have chosen, counted from `first_slot`.
void find_own_slots(const int32_t* slot_ids, int arrivals, int top_k, const int32_t* used,
                    int first_slot, int32_t* own, cudaStream_t stream);
// Value i is the sum of `parts` values at `indices[i]`, each `stride` after the last, or 0.
void gather_sums(const float* from, const int32_t* indices, int count, int parts, int stride,
                 float* values, cudaStream_t stream);

}  // namespace moe::bench
