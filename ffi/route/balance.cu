#include <climits>

#include "base/kernels.h"
#include "base/threads.cuh"
#include "route/placement.h"

namespace moe {
namespace {

// Who borrows what, in a block's shared memory. The slots that hold an expert form a list, which
// starts at its owner's. They take consecutive runs of the expert's choices, in the order of the
// list.
struct Slots {
  int local_experts;
  int per_rank;
  int* ends;              // [slots]: where each slot's run ends
  int* first_rows;        // [ranks * local_experts]: where an expert's rows start on its owner
  int* loads;             // [ranks]
  int16_t* next;          // [slots], or -1
  int16_t* has_borrowed;  // [ranks]

  MOE_HOST_DEVICE Slots(const Balance& balance, int* memory)
      : local_experts(ceil_div(balance.experts, balance.ranks)),
        per_rank(local_experts + balance.spare_slots),
        ends(memory),
        first_rows(ends + balance.ranks * per_rank),
        loads(first_rows + balance.ranks * local_experts),
        next(reinterpret_cast<int16_t*>(loads + balance.ranks)),
        has_borrowed(next + balance.ranks * per_rank) {}

  static size_t bytes(const Balance& balance) {
    size_t local_experts = ceil_div(balance.experts, balance.ranks);
    size_t ends_and_loads = local_experts + balance.spare_slots + 1;
    return balance.ranks *
           (ends_and_loads * (sizeof(int) + sizeof(int16_t)) + local_experts * sizeof(int));
  }

  __device__ int of_owner(int expert) const {
    return expert + quotient(expert, local_experts) * (per_rank - local_experts);
  }
};

// The whole warp finds the first index below `count` at which `value(index)` is largest.
template <class Value>
MOE_INLINE int first_largest(int count, Value value) {
  int largest = INT_MIN, where = INT_MAX;
  for (int index = lane_id(); index < count; index += 32) {
    if (int own = value(index); own > largest) largest = own, where = index;
  }
  bool wins = largest == __reduce_max_sync(kAllLanes, largest);
  return __reduce_min_sync(kAllLanes, wins ? where : INT_MAX);
}

// The whole block gives every choice to its expert's owner.
__device__ void start_loans(const Balance& balance, const Slots& slots) {
  for (int slot = threadIdx.x; slot < balance.ranks * slots.per_rank; slot += kThreads) {
    int rank = quotient(slot, slots.per_rank), local = slot - rank * slots.per_rank;
    int expert = rank * slots.local_experts + local;
    bool exists = local < slots.local_experts && expert < balance.experts;
    slots.ends[slot] = exists ? balance.expert_load[expert] : 0;
    slots.next[slot] = -1;
  }
  for (int i = threadIdx.x; blockIdx.x == 0 && i < balance.ranks * balance.spare_slots;
       i += kThreads)
    balance.spare_experts[i] = -1;
  __syncthreads();
  for (int rank = threadIdx.x; rank < balance.ranks; rank += kThreads) {
    int load = 0;
    for (int local = 0; local < slots.local_experts; ++local) {
      slots.first_rows[rank * slots.local_experts + local] = load;
      load += slots.ends[rank * slots.per_rank + local];
    }
    slots.loads[rank] = load;
    slots.has_borrowed[rank] = false;
  }
  __syncthreads();
}

// One warp fills the lightest rank up to the mean from the heaviest, and repeats. That is Walker's
// alias method: each rank borrows from one other, so as many spare slots as local experts suffice.
__device__ void even_out(const Balance& balance, const Slots& slots) {
  int total = 0;
  for (int rank = lane_id(); rank < balance.ranks; rank += 32) total += slots.loads[rank];
  int target = ceil_div(__reduce_add_sync(kAllLanes, total), balance.ranks);
  for (int step = 1; step < balance.ranks; ++step) {
    int lender = first_largest(balance.ranks, [&](int rank) { return slots.loads[rank]; });
    int borrower = first_largest(balance.ranks, [&](int rank) {
      return slots.has_borrowed[rank] ? -INT_MAX : -slots.loads[rank];
    });
    int room = target - slots.loads[borrower], wanted = room;
    if (slots.loads[lender] <= target || room <= 0) return;
    // The busiest experts go first, so that few weights have to move.
    for (int spare = 0; spare < balance.spare_slots && wanted > 0; ++spare) {
      int* lenders_ends = slots.ends + lender * slots.per_rank;
      int local = first_largest(slots.local_experts, [&](int i) { return lenders_ends[i]; });
      int end = lenders_ends[local], taken = min(wanted, end);
      wanted -= taken;
      __syncwarp();
      if (lane_id() == 0) {
        int owners = lender * slots.per_rank + local;
        int borrowed = borrower * slots.per_rank + slots.local_experts + spare;
        slots.ends[owners] = end - taken;
        slots.ends[borrowed] = end;
        slots.next[borrowed] = slots.next[owners];
        slots.next[owners] = borrowed;
        if (blockIdx.x == 0) {
          balance.spare_experts[borrower * balance.spare_slots + spare] =
              lender * slots.local_experts + local;
        }
      }
      __syncwarp();
    }
    __syncwarp();
    if (lane_id() == 0) {
      slots.loads[lender] -= room - wanted;
      slots.loads[borrower] += room - wanted;
      slots.has_borrowed[borrower] = true;
    }
    __syncwarp();
  }
}

// Each block works out all loans for itself, which is quicker than a second kernel.
__global__ void __launch_bounds__(kThreads) choose_slots(const __grid_constant__ Balance balance) {
  extern __shared__ int loans_memory[];
  Slots slots(balance, loans_memory);
  start_loans(balance, slots);
  if (warp_id() == 0) even_out(balance, slots);
  __syncthreads();
#pragma unroll 4
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < balance.choices;
       i += gridDim.x * kThreads) {
    int expert = balance.ids[i], row = balance.rows[i];
    int slot = expert < 0 ? -1 : balance.ranks * slots.per_rank;
    if (expert >= 0 && expert < balance.experts) {
      int position = row - slots.first_rows[expert];
      slot = slots.of_owner(expert);
      while (position >= slots.ends[slot] && slots.next[slot] >= 0) slot = slots.next[slot];
    }
    balance.slot_ids[i] = slot;
  }
}

}  // namespace

void launch(const Balance& balance, cudaStream_t stream) {
  constexpr int kChoicesPerBlock = 4 * kThreads, kMostBlocks = 64;
  int blocks = std::clamp(ceil_div(balance.choices, kChoicesPerBlock), 1, kMostBlocks);
  preloaded<choose_slots, KernelKind::kLocal>
      <<<blocks, kThreads, Slots::bytes(balance), stream>>>(balance);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace moe
