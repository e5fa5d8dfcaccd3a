// Turns expert ids into a plan. A position is a prefix sum over ranks, shares, warps and lanes, in
// that order. Atomics only ever add up counts, so the order in which they happen does not matter.
#pragma once

#include "device/exchange.cuh"
#include "kernels/call_builder.cuh"
#include "kernels/choices.cuh"
#include "kernels/groups.cuh"
#include "kernels/poison.cuh"

namespace moe {

// How routing is cut up; the same on all ranks.
struct RouterShape {
  int local_experts;
  int counters;       // One per expert, and for PerRank one more per rank.
  int warps;          // Each has a row of counters in shared memory, so there may be room for few.
  bool counts_first;  // Whether shares swap their counts in a phase, or each recounts the earlier
                      // ones.

  MOE_HOST_DEVICE int shared_ints(int ranks) const { return (warps + 2) * counters + ranks + 2; }
};

// Fits routing into a call whose blocks are decided, with the phase that it may need before theirs.
inline RouterShape add_routing(CallBuilder& builder, const Dispatch& dispatch) {
  // Past this many batches a warp, recounting the earlier shares takes longer than a phase does.
  // Ids that come from splits are not there to be recounted.
  constexpr int kRecountedBatches = 12;
  constexpr int kCursorInts = 9 * 1024;
  const Plan& plan = dispatch.plan;
  int ranks = builder.call.self.size;
  int batches = ceil_div(plan.tokens, 32 / plan.top_k);
  RouterShape shape;
  shape.local_experts = ceil_div(dispatch.experts, ranks);
  shape.counters = dispatch.experts + (plan.layout.kind == LayoutKind::kPerRank ? ranks : 0);
  shape.counts_first =
      builder.blocks > 1 && (dispatch.splits || batches > kRecountedBatches * kWarps);
  int room = kCursorInts / shape.counters;
  shape.warps = std::clamp(ceil_div(batches, builder.blocks), 1, std::min(kWarps, room));
  int arrival_ints = builder.call.one_sided ? 0 : ranks * shape.local_experts;
  builder.block_memory_bytes = (shape.shared_ints(ranks) + arrival_ints) * sizeof(int);
  builder.sign({dispatch.experts, dispatch.splits != nullptr});
  builder.call.greeting_counts = shape.counters;
  builder.call.greeting_phase = shape.counts_first;
  builder.call.phases += shape.counts_first;
  return shape;
}

// Routes one share of the tokens. All threads of the block make every call together.
class Router {
 public:
  __device__ Router(const Exchange& exchange, const Dispatch& call, const RouterShape& shape,
                    int share)
      : exchange_(exchange), call_(call), shape_(shape), share_(share), batch_(call.plan.top_k) {}

  // Share 0 greets, so it takes the last tokens: its running counts end as the rank's totals.
  __device__ Range tokens() const {
    return Range{0, call_.plan.tokens}.part(exchange_.shares() - 1 - share_, exchange_.shares());
  }

  __device__ void publish_share_counts() const {
    clear();
    count(tokens().part(warp_id(), kWarps), totals());
    __syncthreads();
    for_each_counter([&](int i) { exchange_.share_counts(share_)[i] = totals()[i]; });
  }

  // Starts each warp's cursors at the number of this rank's choices that come before its own.
  __device__ void count_earlier_choices() const {
    clear();
    if (!shape_.counts_first) count(Range{0, tokens().begin}.part(warp_id(), kWarps), totals());
    if (warp_id() < shape_.warps) count(warp_tokens(), cursors(warp_id()));
    __syncthreads();
    for_each_counter([&](int i) {
      int running = totals()[i];
      if (shape_.counts_first) {
#pragma unroll 8
        for (int earlier = share_ + 1; earlier < exchange_.shares(); ++earlier) {
          running += exchange_.share_counts(earlier)[i];
        }
      }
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

  // Share 0 greets with the rank's totals, after zeroing the statistics that all shares add to.
  __device__ void greet() const {
    if (share_ != 0) return;
    for (int peer = warp_id(); peer < exchange_.size(); peer += kWarps) {
      int* counts = exchange_.greeting_to(peer).counts;
      for (int i = lane_id(); i < shape_.counters; i += 32) counts[i] = totals()[i];
    }
    if (threadIdx.x < exchange_.size()) {
      call_.route.send_counts[threadIdx.x] = call_.route.recv_counts[threadIdx.x] = 0;
    }
    if (threadIdx.x == 0) *call_.route.dropped = *call_.route.invalid = 0;
    exchange_.greet();
  }

  // Replaces the totals with the whole group's, and finds where this rank's rows start in each
  // expert's group. Needs the greetings.
  __device__ void sum_group_counts() const {
    for (int expert = threadIdx.x; expert < call_.experts; expert += kThreads) {
      int total = 0, earlier = 0;
#pragma unroll 8
      for (int source = 0; source < exchange_.size(); ++source) {
        int count = exchange_.greeting_from(source).counts[expert];
        total += count;
        if (source < exchange_.rank()) earlier += count;
      }
      totals()[expert] = total;
      first_rows()[expert] = earlier;
    }
    __syncthreads();
    if (per_rank()) return;
    for (int rank = warp_id(); rank < exchange_.size(); rank += kWarps) {
      for_each_expert_group(rank, [&](int expert, const RowGroup& group) {
        if (expert < call_.experts) first_rows()[expert] += group.start;
      });
    }
    __syncthreads();
  }

  // Writes the plan. Layouts by expert need sum_group_counts() first.
  __device__ void place() const {
    if (warp_id() < shape_.warps) {
      for_each_batch(warp_tokens(), [&](int index, bool holds_choice, int id) {
        bool valid = is_valid(id);
        record(index, holds_choice, id,
               per_rank() ? place_token(valid, rank_of(id))
                          : place_choice(id, advance_cursor(valid, id)));
      });
    }
    __syncthreads();
  }

  // For layouts by expert, number() and then settle() do the work of place(). In between, a plan's
  // rows count from this rank's first choice of the expert, so rows can leave before counts arrive.
  __device__ void number() const {
    if (warp_id() < shape_.warps) {
      for_each_batch(warp_tokens(), [&](int index, bool holds_choice, int id) {
        int position = advance_cursor(is_valid(id), id);
        if (!holds_choice) return;
        call_.plan.ranks[index] = is_valid(id) ? rank_of(id) : -1;
        call_.plan.rows[index] = position;
      });
    }
    __syncthreads();
  }

  __device__ void settle() const {
    for_each_batch(tokens().part(warp_id(), kWarps), [&](int index, bool holds_choice, int id) {
      record(index, holds_choice, id, place_choice(id, holds_choice ? call_.plan.rows[index] : 0));
    });
    __syncthreads();
  }

  // Finds where each source's rows start in each of this rank's groups. Needs sum_group_counts().
  __device__ void find_arrival_rows() const {
    for (int local = threadIdx.x; local < shape_.local_experts; local += kThreads) {
      int expert = exchange_.rank() * shape_.local_experts + local;
      if (expert >= call_.experts) break;
      int earlier = 0;
#pragma unroll 8
      for (int source = 0; source < exchange_.size(); ++source) {
        arrival_rows(source)[local] = earlier;
        earlier += exchange_.greeting_from(source).counts[expert];
      }
      int start = first_rows()[expert] - arrival_rows(exchange_.rank())[local];
      for (int source = 0; source < exchange_.size(); ++source)
        arrival_rows(source)[local] += start;
    }
    __syncthreads();
  }

  // The row here of a choice that `source` has numbered, or -1 if it is dropped. For any thread.
  __device__ int arrival_row(int source, int id, int position) const {
    int local = local_id(id);
    return local < 0 ? -1
                     : row_within_capacity(local, arrival_rows(source)[local] + unsigned(position));
  }

  // An id as one of this rank's experts, or -1. For any thread.
  __device__ int local_id(int id) const {
    unsigned local = id - exchange_.rank() * shape_.local_experts;
    return is_valid(id) && local < shape_.local_experts ? int(local) : -1;
  }

  // Adds this share's part of the statistics. Needs the greetings.
  __device__ void add_statistics() const {
    const RouteStatistics& route = call_.route;
    if (threadIdx.x < exchange_.size())
      atomicAdd(&route.send_counts[threadIdx.x], tokens_sent()[threadIdx.x]);
    if (threadIdx.x == 0 && dropped() != 0) atomicAdd(route.dropped, dropped());
    if (threadIdx.x == 0 && invalid() != 0) atomicAdd(route.invalid, invalid());
  }

  // One share calls it, after sum_group_counts().
  __device__ void write_expert_statistics() const {
    const RouteStatistics& route = call_.route;
    for (int expert = threadIdx.x; expert < call_.experts; expert += kThreads) {
      route.expert_load[expert] = totals()[expert];
    }
    if (!per_rank() && call_.splits) {
      for (int i = threadIdx.x; i < call_.experts; i += kThreads) {
        int local = small_quotient(i, exchange_.size());
        call_.received_splits[i] = exchange_.greeting_from(i - local * exchange_.size())
                                       .counts[exchange_.rank() * shape_.local_experts + local];
      }
    }
    if (per_rank()) {
      for (int local = threadIdx.x; local < shape_.local_experts; local += kThreads) {
        route.group_sizes[local] = route.expert_counts[local] = load_of(exchange_.rank(), local);
      }
    } else if (warp_id() == 0) {
      for_each_expert_group(exchange_.rank(), [&](int, const RowGroup& group) {
        bool ragged = call_.plan.layout.kind == LayoutKind::kRagged;
        route.expert_counts[group.index] = group.used_end - group.start;
        route.group_sizes[group.index] = (ragged ? group.end : group.used_end) - group.start;
      });
    }
  }

  // For PerRank: gives each token that this share sends its choices, as the receiver's local ids.
  __device__ void push_local_ids(int slot) const {
    const Plan& plan = call_.plan;
    int choice_in_token = lane_id() - batch_.token_of_lane * plan.top_k;
    unsigned own_token = batch_.lanes_of_own_token(plan.top_k);
    Range own = tokens().part(warp_id(), kWarps);
    for (int first = own.begin; first < own.end; first += batch_.tokens) {
      int index = first * plan.top_k + lane_id();
      bool holds_choice = batch_.holds_choice(first, own.end);
      int id = holds_choice ? call_.ids[index] : -1;
      int row = holds_choice ? plan.rows[index] : -1;
      int rank = is_valid(id) ? rank_of(id) : -1;
      unsigned leaders = __ballot_sync(kAllLanes, row >= 0) & own_token;
      for (; __any_sync(kAllLanes, leaders != 0); leaders &= leaders - 1) {
        int receiver = __shfl_sync(kAllLanes, rank, first_lane(leaders));
        int64_t received_row = __shfl_sync(kAllLanes, row, first_lane(leaders));
        if (leaders == 0) continue;
        exchange_.buffer<int>(slot, receiver)[received_row * plan.top_k + choice_in_token] =
            rank == receiver ? id - rank * shape_.local_experts : -1;
      }
    }
  }

  // This share's part of what a rank learns from the counts alone: its padding, and for PerRank
  // the tokens from each source. Layouts by expert need sum_group_counts() first.
  __device__ void fill_unused_rows() const {
    const Plan& plan = call_.plan;
    auto filled = [&](int group) {
      return per_rank() ? exchange_.greeting_from(group).counts[call_.experts + exchange_.rank()]
                        : load_of(exchange_.rank(), group);
    };
    zero_gaps(plan.layout, call_.payload, filled, share_, exchange_.shares());
    if (!per_rank()) return;
    // The rows of a source are dealt to one warp of every share, from the idlest end of the block.
    for (int source = kWarps - 1 - warp_id(); source < exchange_.size(); source += kWarps) {
      int received = filled(source), choices = plan.tokens * plan.top_k;
      int* ids = call_.route.expert_ids + source * choices;
#pragma unroll 1
      for (int i = received * plan.top_k + share_ * 32 + lane_id(); i < choices;
           i += exchange_.shares() * 32)
        ids[i] = -1;
      if (share_ == 0 && lane_id() == 0) call_.route.recv_counts[source] = received;
    }
  }

  // Whether this share writes the statistics of experts. It is the one with the least to count.
  __device__ bool reports() const { return share_ == exchange_.shares() - 1; }

 private:
  static constexpr int kBatchesInFlight = 4;

  __device__ bool per_rank() const { return call_.plan.layout.kind == LayoutKind::kPerRank; }
  __device__ bool is_valid(int id) const { return unsigned(id) < unsigned(call_.experts); }
  __device__ int rank_of(int id) const { return small_quotient(id, shape_.local_experts); }
  __device__ Range warp_tokens() const { return tokens().part(warp_id(), shape_.warps); }

  __device__ int* totals() const { return static_cast<int*>(exchange_.block_memory()); }
  __device__ int* first_rows() const { return totals() + shape_.counters; }
  __device__ int* cursors(int warp) const { return first_rows() + (1 + warp) * shape_.counters; }
  __device__ int* tokens_sent() const { return cursors(shape_.warps); }
  __device__ int& dropped() const { return tokens_sent()[exchange_.size()]; }
  __device__ int& invalid() const { return tokens_sent()[exchange_.size() + 1]; }

  __device__ int* arrival_rows(int source) const {
    return &invalid() + 1 + source * shape_.local_experts;
  }

  __device__ void clear() const {
    for (int i = threadIdx.x; i < shape_.shared_ints(exchange_.size()); i += kThreads)
      totals()[i] = 0;
    __syncthreads();
  }

  template <class Use>
  __device__ __forceinline__ void for_each_counter(Use use) const {
    for (int i = threadIdx.x; i < shape_.counters; i += kThreads) use(i);
  }

  // The warp calls `use(index, holds_choice, id)` for each batch of `tokens`, in order.
  template <class Use>
  __device__ __forceinline__ void for_each_batch(Range tokens, Use use) const {
    auto load_id = [&](int first) {
      return batch_.holds_choice(first, tokens.end)
                 ? call_.ids[first * call_.plan.top_k + lane_id()]
                 : -1;
    };
    int ids[kBatchesInFlight];
#pragma unroll
    for (int i = 0; i < kBatchesInFlight; ++i) ids[i] = load_id(tokens.begin + i * batch_.tokens);
#pragma unroll 1
    for (int first = tokens.begin; first < tokens.end; first += batch_.tokens) {
      int id = ids[0];
#pragma unroll
      for (int i = 1; i < kBatchesInFlight; ++i) ids[i - 1] = ids[i];
      ids[kBatchesInFlight - 1] = load_id(first + kBatchesInFlight * batch_.tokens);
      use(first * call_.plan.top_k + lane_id(), batch_.holds_choice(first, tokens.end), id);
    }
  }

  __device__ void count(Range tokens, int* counters) const {
    for_each_batch(tokens, [&](int, bool, int id) {
      if (is_valid(id)) atomicAdd(&counters[id], 1);
      if (per_rank() && leads(find_siblings(is_valid(id), rank_of(id), batch_.token_of_lane))) {
        atomicAdd(&counters[call_.experts + rank_of(id)], 1);
      }
    });
  }

  // Gives the lanes that `take` consecutive positions from this warp's cursor, in lane order.
  __device__ unsigned advance_cursor(bool take, int counter) const {
    unsigned takers = __match_any_sync(kAllLanes, take ? counter : -1);
    int position = take ? cursors(warp_id())[counter] : 0;
    __syncwarp();
    if (take && leads(takers)) cursors(warp_id())[counter] = position + __popc(takers);
    __syncwarp();
    return position + lanes_before(takers);
  }

  __device__ Choice place_token(bool valid, int rank) const {
    bool leader = leads(find_siblings(valid, rank, batch_.token_of_lane));
    int position = advance_cursor(leader, call_.experts + rank);
    return leader ? Choice{rank, exchange_.rank() * call_.plan.tokens + position} : Choice{};
  }

  __device__ Choice place_choice(int id, unsigned position) const {
    if (!is_valid(id)) return {};
    int rank = rank_of(id);
    int row = row_within_capacity(id - rank * shape_.local_experts, first_rows()[id] + position);
    return row < 0 ? Choice{} : Choice{rank, row};
  }

  __device__ int row_within_capacity(int local, unsigned row) const {
    const Layout& layout = call_.plan.layout;
    unsigned rows = layout.rows;
    return row < (layout.kind == LayoutKind::kRagged ? rows
                                                     : (local + 1) * quotient(rows, layout.groups))
               ? int(row)
               : -1;
  }

  // Enters a batch's choices in the plan and in the statistics.
  __device__ __forceinline__ void record(int index, bool holds_choice, int id,
                                         Choice choice) const {
    bool moves = choice.rank >= 0, kept = per_rank() ? is_valid(id) : moves;
    if (holds_choice) {
      call_.plan.ranks[index] = choice.rank;
      call_.plan.rows[index] = choice.row;
      call_.route.kept[index] = kept;
    }
    if (per_rank() ? moves : leads(find_siblings(moves, choice.rank, batch_.token_of_lane))) {
      atomicAdd(&tokens_sent()[choice.rank], 1);
    }
    if (is_valid(id) && !kept) atomicAdd(&dropped(), 1);
    if (id >= call_.experts) atomicAdd(&invalid(), 1);
  }

  // The last ranks have slots for experts that do not exist when the ranks do not divide them.
  __device__ int load_of(int rank, int local) const {
    int expert = rank * shape_.local_experts + local;
    return expert < call_.experts ? totals()[expert] : 0;
  }

  template <class Use>
  __device__ __forceinline__ void for_each_expert_group(int rank, Use use) const {
    for_each_group(
        call_.plan.layout, [&](int local) { return load_of(rank, local); },
        [&](const RowGroup& group) {
          if (group.index < shape_.local_experts)
            use(rank * shape_.local_experts + group.index, group);
        });
  }

  const Exchange& exchange_;
  const Dispatch& call_;
  const RouterShape& shape_;
  int share_;
  TokenBatch batch_;
};

}  // namespace moe
