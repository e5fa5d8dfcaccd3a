// What the routers have in common. They turn expert ids into a placement, in which a row's position
// is a prefix sum. Atomics only ever add up counts or set bits, so the placement is the same in
// every run.
#pragma once

#include <cuda/std/array>

#include "comm/counts.cuh"
#include "comm/handshake.cuh"
#include "route/choices.cuh"
#include "route/groups.cuh"

namespace moe {

// How routing is cut up; the same on all ranks.
struct RouterShape {
  int local_experts;
  int counters;
  int warps;  // How many warps place choices by expert. Each needs its own row of counters.
  // A work item needs the counts of all tokens before its own. In a small call it counts them
  // itself. In a large one, each item first counts its own tokens, in a phase of its own.
  bool counts_first;
  int shared_bytes;  // What the router needs of the block's memory.
};

// Routes one work item's tokens. All threads of the block make every call together.
class Router {
 public:
  __device__ Router(const Comm& comm, const Routing& routing, const RouterShape& shape, int item)
      : comm_(comm),
        routing_(routing),
        shape_(shape),
        item_(item),
        batch_(routing.placement.top_k) {}

  // Item 0 takes the last tokens, so that its running counts end as the totals that it has to send.
  __device__ Range tokens() const {
    return Range{0, placement().tokens}.part(work_items() - 1 - item_, work_items());
  }

  // An id as one of a rank's experts, or -1. For any thread.
  __device__ int local_id(int id) const { return local_id(id, comm_.rank()); }
  __device__ int local_id(int id, int rank) const {
    unsigned local = unsigned(id) - rank * shape_.local_experts;
    return is_valid(id) && local < shape_.local_experts ? int(local) : -1;
  }

 protected:
  __device__ const Placement& placement() const { return routing_.placement; }
  __device__ const RouteStatistics& route() const { return routing_.route; }
  __device__ bool is_valid(int id) const { return unsigned(id) < unsigned(routing_.experts); }
  __device__ int rank_of(int id) const { return small_quotient(id, shape_.local_experts); }
  // The counters at the start of the block's memory. The first count the choices of each expert.
  __device__ int* totals() const { return static_cast<int*>(comm_.block_memory()); }

  __device__ void clear(int* from, int count) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) from[i] = 0;
    __syncthreads();
  }

  template <class Use>
  MOE_INLINE void for_each_counter(Use use) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < shape_.counters; i += kThreads) use(i);
  }

  __device__ void publish_totals() const {
    for_each_counter([&](int i) { comm_.item_counts(item_)[i] = totals()[i]; });
  }

  // The sum of a counter over the work items that have earlier tokens.
  __device__ int count_of_earlier_items(int counter) const {
    int sum = 0;
#pragma unroll 8
    for (int earlier = item_ + 1; earlier < work_items(); ++earlier)
      sum += comm_.item_counts(earlier)[counter];
    return sum;
  }

  // This lane's id in the batch that starts at `first_token`, or -1.
  __device__ int load_id(int first_token, int end_token) const {
    return batch_.holds_choice(first_token, end_token)
               ? routing_.ids[first_token * placement().top_k + lane_id()]
               : -1;
  }

  static constexpr int kBatchesInFlight = 4;
  using FirstIds = cuda::std::array<int, kBatchesInFlight>;

  MOE_INLINE FirstIds load_first_ids(Range tokens) const {
    FirstIds ids;
#pragma unroll
    for (int i = 0; i < kBatchesInFlight; ++i)
      ids[i] = load_id(tokens.begin + i * batch_.tokens, tokens.end);
    return ids;
  }

  // The warp calls `use(index, holds_choice, id)` for each batch of `tokens`, in order.
  template <class Use>
  MOE_INLINE void for_each_batch(Range tokens, Use use) const {
    if (tokens.size() != 0) for_each_batch(tokens, load_first_ids(tokens), use);
  }

  template <class Use>
  MOE_INLINE void for_each_batch(Range tokens, FirstIds ids, Use use) const {
#pragma unroll 1
    for (int first = tokens.begin; first < tokens.end; first += batch_.tokens) {
      int id = ids[0];
#pragma unroll
      for (int i = 1; i < kBatchesInFlight; ++i) ids[i - 1] = ids[i];
      ids[kBatchesInFlight - 1] = load_id(first + kBatchesInFlight * batch_.tokens, tokens.end);
      use(first * placement().top_k + lane_id(), batch_.holds_choice(first, tokens.end), id);
    }
  }

  // The rest serve the layouts by expert.

  // Gives the lanes that `take` consecutive positions from one of the warp's cursors, in lane
  // order.
  template <class Cursor>
  __device__ static unsigned advance_cursor(Cursor* cursors, bool take, int counter) {
    unsigned takers = __match_any_sync(kAllLanes, take ? counter : -1);
    int position = take ? cursors[counter] : 0;
    __syncwarp();
    if (take && is_leader(takers)) cursors[counter] = position + __popc(takers);
    __syncwarp();
    return position + lanes_before(takers);
  }

  __device__ int row_within_capacity(int local, unsigned row) const {
    const Layout& layout = placement().layout;
    unsigned end = layout.rows;
    if (layout.kind != LayoutKind::kRagged) end = (local + 1) * quotient(end, layout.groups);
    return row < end ? int(row) : -1;
  }

  // Needs the whole group's counts in totals(), as do the next two. The last ranks have slots for
  // experts that do not exist when the ranks do not divide them.
  __device__ int load_of(int rank, int local) const {
    int expert = rank * shape_.local_experts + local;
    return expert < routing_.experts ? totals()[expert] : 0;
  }

  template <class Use>
  MOE_INLINE void for_each_expert_group(int rank, Use use) const {
    for_each_group(
        placement().layout, [&](int local) { return load_of(rank, local); },
        [&](const RowGroup& group) {
          if (group.index < shape_.local_experts)
            use(rank * shape_.local_experts + group.index, group);
        });
  }

  // Calls `use(expert, start)` with the first row of every expert of the group. A block barrier
  // must follow. Returns false, in at least one thread of every rank, if rows that must fit do not.
  template <class Use>
  MOE_INLINE bool find_group_starts(Use use) const {
    bool fits = true;
#pragma unroll 1
    for (int rank = warp_id(); rank < comm_.size(); rank += kWarps) {
      for_each_expert_group(rank, [&](int expert, const RowGroup& group) {
        if (expert >= routing_.experts) return;
        use(expert, group.start);
        if (placement().layout.must_fit && group.used_end - group.start < totals()[expert])
          fits = comm_.fail(Cause::kOverflow, rank);
      });
    }
    return fits;
  }

  // One warp calls it.
  MOE_INLINE void write_group_sizes() const {
    for_each_expert_group(comm_.rank(), [&](int, const RowGroup& group) {
      bool ragged = placement().layout.kind == LayoutKind::kRagged;
      route().expert_counts[group.index] = group.used_end - group.start;
      route().group_sizes[group.index] = (ragged ? group.end : group.used_end) - group.start;
    });
  }

  const Comm& comm_;
  const Routing& routing_;
  const RouterShape& shape_;
  int item_;
  TokenBatch batch_;
};

}  // namespace moe
