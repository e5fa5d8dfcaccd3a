// Routing for the layouts by expert, Ragged and PerExpert. A choice's row is the start of its
// expert's group, plus that expert's choices on lower ranks, plus this rank's earlier ones. So rows
// are known only after the ranks have swapped counts. The public methods are in order of use.
#pragma once

#include "route/router.cuh"

namespace moe {

class ExpertRouter : public Router {
 public:
  using Router::Router;

  // `finds_arrival_rows` makes room for find_arrival_rows().
  static RouterShape shape_for(const Routing& routing, const RankView& self, int blocks,
                               bool finds_arrival_rows) {
    // Past this many batches a warp, recounting the earlier items takes longer than a phase does.
    // Ids that come from splits are not there to be recounted.
    constexpr int kRecountedBatches = 12;
    // Each warp that routes has a cursor for each expert. The rows need shared memory too.
    int cursor_ints = self.shared_bytes < 128 * 1024 ? 4 * 1024 : 9 * 1024;
    int ranks = self.size;
    int batches = ceil_div(routing.placement.tokens, 32 / routing.placement.top_k);
    // Counts are sent in pairs, so every row of counters starts at a multiple of 8 bytes.
    RouterShape shape{ceil_div(routing.experts, ranks), round_up(routing.experts, 2)};
    shape.counts_first = blocks > 1 && (routing.splits || batches > kRecountedBatches * kWarps);
    int room = cursor_ints / shape.counters;
    shape.warps = std::clamp(ceil_div(batches, blocks), 1, std::min(kControlWarp, room));
    int arrival_ints = finds_arrival_rows ? ranks * shape.local_experts : 0;
    shape.shared_bytes = (shared_ints(shape, ranks) + arrival_ints) * sizeof(int);
    return shape;
  }

  // The kCount phase: leaves this item's counts in the workspace, for the other items to add up.
  __device__ void publish_item_counts() const {
    clear_counters();
    count(tokens(), totals());
    __syncthreads();
    publish_totals();
  }

  __device__ void clear_counters() const { clear(totals(), shared_ints(shape_, comm_.size())); }

  // Item 0 calls it before it sends the handshake, after which all items add to the statistics.
  __device__ void clear_statistics() const {
    if (warp_id() != kControlWarp) return;
#pragma unroll 1
    for (int rank = lane_id(); rank < comm_.size(); rank += 32)
      route().send_counts[rank] = route().recv_counts[rank] = 0;
    if (lane_id() == 0) *route().dropped = *route().invalid = 0;
    __syncwarp();
  }

  // A small call counts all of the rank's choices in each block's prologue, so that item 0 can send
  // the counts as soon as it starts. Ids that come from splits do not exist that early.
  __device__ bool counts_in_prologue() const { return !shape_.counts_first && !routing_.splits; }
  __device__ void count_in_prologue() const {
    if (counts_in_prologue()) count({0, placement().tokens}, first_rows());
  }

  // Starts each warp's cursors at the number of this rank's choices that come before its own.
  __device__ void count_earlier_choices() {
    if (warp_id() < shape_.warps) first_ids_ = load_first_ids(warp_tokens());
    if (!shape_.counts_first) count({0, tokens().begin}, totals());
    for_each_own_batch([&](int, bool, int id) {
      if (is_valid(id)) atomicAdd(&cursors(warp_id())[id], 1);
    });
    __syncthreads();
    for_each_counter([&](int i) {
      int running = totals()[i];
      if (shape_.counts_first) running += count_of_earlier_items(i);
#pragma unroll 4
      for (int warp = 0; warp < shape_.warps; ++warp) {
        int own = cursors(warp)[i];
        cursors(warp)[i] = running;
        running += own;
      }
      totals()[i] = running;
    });
    __syncthreads();
  }

  // Item 0 calls it.
  __device__ void send_counts() const {
    send(totals());
    __syncthreads();
  }

  // Does both of the above, for a kernel that calls count_in_prologue(). Only a block's first item
  // finds the prologue's counts, but item 0 of a call with one phase is always such an item.
  __device__ void count_and_send() {
    if (item_ == 0 && counts_in_prologue()) send(first_rows());
    count_earlier_choices();
    if (item_ == 0 && !counts_in_prologue()) send_counts();
  }

  // Replaces the totals with the whole group's. A block barrier must follow. Returns false in a
  // thread whose counts have not come.
  __device__ bool wait_for_group_counts() const {
    bool ok = true;
#pragma unroll 1
    for (int first = 2 * threadIdx.x; first < routing_.experts; first += 2 * kThreads) {
      auto [all, lower] = wait_for_expert_loads(comm_, first / 2, Cause::kMissing, ok);
      totals()[first] = all, first_rows()[first] = lower;
      totals()[first + 1] = all >> 32, first_rows()[first + 1] = lower >> 32;
    }
    return ok;
  }

  // Does the same without waiting, if the counts came before the handshake, as they must over a
  // network.
  __device__ void sum_group_counts() const {
    for (int expert = threadIdx.x; expert < routing_.experts; expert += kThreads) {
      int total = 0, earlier = 0;
#pragma unroll 8
      for (int source = 0; source < comm_.size(); ++source) {
        int count = expert_count_from(comm_, source, expert);
        total += count;
        if (source < comm_.rank()) earlier += count;
      }
      totals()[expert] = total;
      first_rows()[expert] = earlier;
    }
    __syncthreads();
  }

  // Finds where this rank's rows start in each expert's group. Needs the group's counts. A block
  // barrier must follow, at which a thread that gets false fails the block.
  __device__ bool find_first_rows() const {
    return find_group_starts([&](int expert, int start) { first_rows()[expert] += start; });
  }

  // Writes the placement. Needs find_first_rows().
  __device__ void place() const {
    for_each_own_batch([&](int index, bool holds_choice, int id) {
      record(index, holds_choice, id,
             place_choice(id, advance_cursor(cursors(warp_id()), is_valid(id), id)));
    });
    __syncthreads();
  }

  // Instead of place(), number() needs no counts from peers, so rows can leave before those arrive.
  // It writes a placement whose rows count from this rank's first choice of each expert. Receivers
  // add the rest with arrival_row(), and at the end place_numbered() turns it into the real
  // placement.
  __device__ void number() const {
    for_each_own_batch([&](int index, bool holds_choice, int id) {
      int position = advance_cursor(cursors(warp_id()), is_valid(id), id);
      if (!holds_choice) return;
      placement().ranks[index] = is_valid(id) ? rank_of(id) : -1;
      placement().rows[index] = position;
    });
    __syncthreads();
  }

  __device__ void place_numbered() const {
    for_each_batch(tokens().part(warp_id(), kWarps), [&](int index, bool holds_choice, int id) {
      record(index, holds_choice, id, place_choice(id, holds_choice ? placement().rows[index] : 0));
    });
    __syncthreads();
  }

  // Finds where each source's rows start in each of this rank's groups. Needs find_first_rows().
  __device__ void find_arrival_rows() const {
    for (int local = threadIdx.x; local < shape_.local_experts; local += kThreads) {
      int expert = comm_.rank() * shape_.local_experts + local;
      if (expert >= routing_.experts) break;
      int earlier = 0;
#pragma unroll 8
      for (int source = 0; source < comm_.size(); ++source) {
        arrival_rows(source)[local] = earlier;
        earlier += expert_count_from(comm_, source, expert);
      }
      int start = first_rows()[expert] - arrival_rows(comm_.rank())[local];
      for (int source = 0; source < comm_.size(); ++source) arrival_rows(source)[local] += start;
    }
    __syncthreads();
  }

  // The row here of a choice that `source` has numbered, or -1 if it is dropped. For any thread.
  __device__ int arrival_row(int source, int id, int position) const {
    int local = local_id(id);
    return local < 0 ? -1
                     : row_within_capacity(local, arrival_rows(source)[local] + unsigned(position));
  }

  // Adds this item's part of the statistics. Needs the handshake.
  __device__ void add_statistics() const {
    if (threadIdx.x < comm_.size())
      atomicAdd(&route().send_counts[threadIdx.x], tokens_sent()[threadIdx.x]);
    if (threadIdx.x == 0 && dropped() != 0) atomicAdd(route().dropped, dropped());
    if (threadIdx.x == 0 && invalid() != 0) atomicAdd(route().invalid, invalid());
  }

  // On `direct`, each item tells the same item of every peer how many tokens it sends there. The
  // peer adds those to recv_counts. Both need the handshake, and the first needs place().
  __device__ void send_token_counts() const {
    if (int peer = threadIdx.x; peer < comm_.size())
      send_item_tokens(comm_, peer, item_, tokens_sent()[peer]);
  }
  __device__ bool receive_token_counts() const {
    bool ok = true;
    if (int source = threadIdx.x; source < comm_.size())
      atomicAdd(&route().recv_counts[source], wait_for_item_tokens(comm_, source, item_, ok));
    return ok;
  }

  // The last item writes them, as it had the least to count. Needs find_first_rows().
  __device__ void write_expert_statistics() const {
    if (item_ != work_items() - 1) return;
    for (int expert = threadIdx.x; expert < routing_.experts; expert += kThreads)
      route().expert_load[expert] = totals()[expert];
    if (routing_.splits) {
      for (int i = threadIdx.x; i < routing_.experts; i += kThreads) {
        int local = small_quotient(i, comm_.size());
        routing_.received_splits[i] = expert_count_from(
            comm_, i - local * comm_.size(), comm_.rank() * shape_.local_experts + local);
      }
    }
    if (warp_id() == 0) write_group_sizes();
  }

  // How many rows were sent to one of this rank's groups. Needs find_first_rows().
  __device__ int rows_for_group(int local) const { return load_of(comm_.rank(), local); }

 private:
  MOE_HOST_DEVICE static int shared_ints(const RouterShape& shape, int ranks) {
    return (shape.warps + 2) * shape.counters + ranks + 2;
  }

  __device__ Range warp_tokens() const { return tokens().part(warp_id(), shape_.warps); }

  // The block's memory, after totals(). A warp's cursors are its next position for each expert.
  __device__ int* first_rows() const { return totals() + shape_.counters; }
  __device__ int* cursors(int warp) const { return first_rows() + (1 + warp) * shape_.counters; }
  __device__ int* tokens_sent() const { return cursors(shape_.warps); }
  __device__ int& dropped() const { return tokens_sent()[comm_.size()]; }
  __device__ int& invalid() const { return tokens_sent()[comm_.size() + 1]; }

  __device__ int* arrival_rows(int source) const {
    return &invalid() + 1 + source * shape_.local_experts;
  }

  template <class Use>
  MOE_INLINE void for_each_own_batch(Use use) const {
    if (warp_id() < shape_.warps) for_each_batch(warp_tokens(), first_ids_, use);
  }

  __device__ void send(const int* counts) const {
    for (int peer = warp_id(); peer < comm_.size() && warp_id() < kFreeWarps; peer += kFreeWarps)
      send_expert_counts(comm_, peer, counts, routing_.experts);
  }

  // This and send() leave the last warps free for the handshake.
  __device__ void count(Range tokens, int* counters) const {
    constexpr int kInFlight = 8;
    unsigned end = threadIdx.x < kFreeThreads ? tokens.end * placement().top_k : 0;
#pragma unroll 1
    for (unsigned first = tokens.begin * placement().top_k + threadIdx.x; first < end;
         first += kInFlight * kFreeThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ids[i] = first + i * kFreeThreads < end ? routing_.ids[first + i * kFreeThreads] : -1;
#pragma unroll
      for (int id : ids) {
        if (is_valid(id)) atomicAdd(&counters[id], 1);
      }
    }
  }

  __device__ Choice place_choice(int id, unsigned position) const {
    if (!is_valid(id)) return {};
    int rank = rank_of(id);
    int row = row_within_capacity(id - rank * shape_.local_experts, first_rows()[id] + position);
    return row < 0 ? Choice{} : Choice{rank, row};
  }

  // Enters a batch's choices in the placement and in the statistics.
  MOE_INLINE void record(int index, bool holds_choice, int id, Choice choice) const {
    bool kept = choice.rank >= 0;
    if (holds_choice) {
      placement().ranks[index] = choice.rank;
      placement().rows[index] = choice.row;
      route().kept[index] = kept;
    }
    if (is_leader(find_duplicates(kept, choice.rank, batch_.token_of_lane)))
      atomicAdd(&tokens_sent()[choice.rank], 1);
    if (is_valid(id) && !kept) atomicAdd(&dropped(), 1);
    if (id >= routing_.experts) atomicAdd(&invalid(), 1);
  }

  FirstIds first_ids_;  // Of this warp's tokens. It goes through those twice, but loads these once.
};

}  // namespace moe
