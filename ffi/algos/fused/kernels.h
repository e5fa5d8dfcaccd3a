// The kernels of a fused call's exchange. Each may run beside the matmul: see fused.cu.
#pragma once

#include "algos/calls.h"

namespace moe::fused {

// It counts the rows of each window once their tokens have arrived, or once the call has failed. So
// many `blocks` pull tokens, and if there is room, as many others lend weights.
void launch_fetch(const Caller& caller, const Fetch& fetch, const RowWindows& arrived, int blocks);

// The matmul that is still storing the terms. It has no counts if that one has ended.
struct StoredRows {
  RowWindows windows;
  const int32_t* group_sizes;
  int groups;
};

void launch_send_sums(const Caller& caller, const SendSums& sums, const StoredRows& stored,
                      int blocks);

}  // namespace moe::fused
