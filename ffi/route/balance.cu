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
  int* free_rows;         // [domains]: the room left on the ranks that have not borrowed yet
  int16_t* next;          // [slots], or -1
  int16_t* has_borrowed;  // [ranks]

  MOE_HOST_DEVICE Slots(const Balance& balance, int* memory)
      : local_experts(ceil_div(balance.experts, balance.ranks)),
        per_rank(local_experts + balance.spare_slots),
        ends(memory),
        first_rows(ends + balance.ranks * per_rank),
        loads(first_rows + balance.ranks * local_experts),
        free_rows(loads + balance.ranks),
        next(reinterpret_cast<int16_t*>(free_rows + balance.ranks)),
        has_borrowed(next + balance.ranks * per_rank) {}

  static size_t bytes(const Balance& balance) {
    size_t local_experts = ceil_div(balance.experts, balance.ranks);
    size_t ends_and_loads = local_experts + balance.spare_slots + 1;
    return balance.ranks *
           (ends_and_loads * (sizeof(int) + sizeof(int16_t)) + (local_experts + 1) * sizeof(int));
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

// One warp decides on loans by Walker's alias method: a rank borrows once, from one other, and is
// closed from then on. So as many spare slots as local experts suffice.
class Loans {
 public:
  __device__ Loans(const Balance& balance, const Slots& slots) : balance_(balance), slots_(slots) {}

  // Moves the rows that domains have no room for to the domains that have the most.
  __device__ void shed_excess() const {
    int domains = balance_.ranks / balance_.domain_size, room = balance_.room, all_free = 0;
    int* free_rows = slots_.free_rows;
    for (int domain = 0; domain < domains; ++domain) {
      int own = sum_over_open(domain, [&](int load) { return room - load; });
      if (lane_id() == 0) free_rows[domain] = own;
      all_free += own;
    }
    __syncwarp();
    for (int step = 0; step < balance_.ranks; ++step) {
      int from = first_largest(domains, [&](int domain) { return -free_rows[domain]; });
      int to = first_largest(domains, [&](int domain) { return free_rows[domain]; });
      int excess = -free_rows[from];
      if (excess <= 0) return;
      int borrower = lightest(to), gap = room - slots_.loads[borrower], rows = gap;
      if (gap > free_rows[to]) {
        from = to;  // Its own domain needs that room.
      } else if (excess < gap && gap - excess <= all_free) {
        rows = excess;  // The rest of its room is lost, which the group can afford.
      }
      lend(heaviest(from), borrower, rows);
      all_free -= gap - rows;
      if (lane_id() == 0) free_rows[from] += rows, free_rows[to] -= gap;
      __syncwarp();
    }
  }

  // Fills the lightest rank up to the mean from the heaviest, and repeats.
  __device__ void even_out(int domain) const {
    int open = sum_over_open(domain, [](int) { return 1; });
    int target = ceil_div(sum_over_open(domain, [](int load) { return load; }), max(open, 1));
    for (int step = 1; step < open; ++step) {
      int lender = heaviest(domain), borrower = lightest(domain);
      int rows = target - slots_.loads[borrower];
      if (slots_.loads[lender] <= target || rows <= 0) return;
      lend(lender, borrower, rows);
    }
  }

 private:
  template <class Term>
  __device__ int sum_over_open(int domain, Term term) const {
    int sum = 0, first = domain * balance_.domain_size;
    for (int rank = first + lane_id(); rank < first + balance_.domain_size; rank += 32)
      sum += slots_.has_borrowed[rank] ? 0 : term(slots_.loads[rank]);
    return __reduce_add_sync(kAllLanes, sum);
  }

  // The first open rank of the domain whose load times `sign` is largest.
  __device__ int extreme(int domain, int sign) const {
    int first = domain * balance_.domain_size;
    return first + first_largest(balance_.domain_size, [&](int i) {
             return slots_.has_borrowed[first + i] ? -INT_MAX : sign * slots_.loads[first + i];
           });
  }
  __device__ int heaviest(int domain) const { return extreme(domain, 1); }
  __device__ int lightest(int domain) const { return extreme(domain, -1); }

  // The busiest experts go first, so that few weights have to move.
  __device__ void lend(int lender, int borrower, int rows) const {
    int wanted = rows;
    for (int spare = 0; spare < balance_.spare_slots && wanted > 0; ++spare) {
      int* lenders_ends = slots_.ends + lender * slots_.per_rank;
      int local = first_largest(slots_.local_experts, [&](int i) { return lenders_ends[i]; });
      int end = lenders_ends[local], taken = min(wanted, end);
      wanted -= taken;
      __syncwarp();
      if (lane_id() == 0) {
        int owners = lender * slots_.per_rank + local;
        int borrowed = borrower * slots_.per_rank + slots_.local_experts + spare;
        slots_.ends[owners] = end - taken;
        slots_.ends[borrowed] = end;
        slots_.next[borrowed] = slots_.next[owners];
        slots_.next[owners] = borrowed;
        if (blockIdx.x == 0) {
          balance_.spare_experts[borrower * balance_.spare_slots + spare] =
              lender * slots_.local_experts + local;
        }
      }
      __syncwarp();
    }
    __syncwarp();
    if (lane_id() == 0) {
      slots_.loads[lender] -= rows - wanted;
      slots_.loads[borrower] += rows - wanted;
      slots_.has_borrowed[borrower] = true;
    }
    __syncwarp();
  }

  const Balance& balance_;
  const Slots& slots_;
};

// Each block works out all loans for itself, which is quicker than a second kernel.
__global__ void __launch_bounds__(kThreads) choose_slots(const __grid_constant__ Balance balance) {
  extern __shared__ int loans_memory[];
  Slots slots(balance, loans_memory);
  start_loans(balance, slots);
  if (warp_id() == 0) {
    Loans loans(balance, slots);
    if (balance.domain_size < balance.ranks) loans.shed_excess();
    for (int domain = 0; domain * balance.domain_size < balance.ranks; ++domain)
      loans.even_out(domain);
  }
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
