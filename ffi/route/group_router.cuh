// Routing for the low-latency dispatch, in every layout. Each rank sends all of its ids to every
// other, and each block routes the whole group's choices by itself. So one trip gives a rank both
// its own placement and the rows of its arrivals. The public methods are in order of use.
#pragma once

#include "comm/cells.cuh"
#include "route/router.cuh"

namespace moe {

template <bool kPerRank>
class GroupRouter : public Router {
 public:
  static constexpr int kMostTokens = 128;

  __device__ GroupRouter(Comm& comm, const Routing& routing, const RouterShape& shape)
      : Router(comm, routing, shape, 0),
        choices_(routing.placement.tokens * routing.placement.top_k),
        stride_(stride_for(routing.placement)) {}

  static RouterShape shape_for(const Routing& routing, int ranks) {
    constexpr int kCursors = 8 * 1024;
    RouterShape shape{ceil_div(routing.experts, ranks), round_up(routing.experts, 4)};
    int stride = stride_for(routing.placement), choices = ranks * stride;
    shape.warps =
        kPerRank ? 0 : std::min({ceil_div(choices, 32), kWarps, kCursors / shape.counters});
    shape.shared_bytes = counter_ints(shape, ranks) * sizeof(int) +
                         (stride + choices) * sizeof(Id) + !kPerRank * choices * sizeof(int);
    return shape;
  }

  __device__ void clear_counters() const { clear(totals(), counter_ints(shape_, comm_.size())); }

  // For the kernel's prologue. Every invalid id becomes the first one, so that it fits an Id.
  __device__ void load_own_ids() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < stride_; i += kFreeThreads)
      own_ids()[i] = i < choices_ ? max(-1, min(routing_.ids[i], routing_.experts)) : -1;
  }

  // Item 0 calls it.
  __device__ void send_ids() const {
    send_headers(comm_, stride_ / kIdsPerWord,
                 [&](int, int index) { return reinterpret_cast<uint64_t*>(own_ids())[index]; });
  }

  // For a warp. Each rank that one of this rank's tokens chose is in one lane, and -1 in the rest.
  __device__ int ranks_of(int token) const {
    int id = lane_id() < placement().top_k ? own_ids()[token * placement().top_k + lane_id()] : -1;
    return is_leader(find_duplicates(is_valid(id), rank_of(id))) ? rank_of(id) : -1;
  }

  // Waits for all ranks' ids and routes them. Returns whether the call can go on.
  MOE_INLINE bool route_all(Comm& comm) const {
    int words = stride_ / kIdsPerWord;
    auto keep = [&](int source, int index, uint64_t word) {
      reinterpret_cast<uint64_t*>(ids())[source * words + index] = word;
    };
    if (!wait_for_headers(comm, {0, words}, keep)) return false;
    if (!kPerRank && !comm.sync_ok(number_choices())) return false;
#pragma unroll 1
    for (int i = threadIdx.x; i < comm_.size() * stride_; i += kThreads) place(i);
    __syncthreads();
    return true;
  }

  // Whether a token has a row here. Its rank sends it even if all of those are dropped.
  __device__ bool arrives(int source, int token) const { return has(arriving(source), token); }

  // For a warp. Each row of an arriving token is in one lane, and -1 in the rest.
  __device__ int rows_of(int source, int token) const {
    if (kPerRank)
      return lane_id() == 0 ? source * placement().tokens + count_before(arriving(source), token)
                            : -1;
    int i = source * stride_ + token * placement().top_k + lane_id();
    return lane_id() < placement().top_k && local_id(ids()[i]) >= 0 ? rows()[i] : -1;
  }

  // How many rows were sent to one of this rank's groups.
  __device__ int rows_for_group(int group) const {
    return kPerRank ? count(arriving(group)) : load_of(comm_.rank(), group);
  }

  // Writes one item's part of the placement and the statistics. The warps take different jobs, from
  // the last warp down, since the first ones have rows to receive.
  MOE_INLINE void write_route(int item) const {
    int warp = (kWarps - 1 - warp_id()) * work_items() + item, warps = kWarps * work_items();
    auto turn_after = [&](int jobs) { return warp >= jobs ? warp - jobs : warp - jobs + warps; };
#pragma unroll 1
    for (int first = warp * batch_.tokens; first < placement().tokens;
         first += warps * batch_.tokens)
      write_placement(first);
    if (warp == 1) write_rank_statistics();
    if (warp == 2 && !kPerRank) write_group_sizes();
#pragma unroll 1
    for (int i = turn_after(3) * 32 + lane_id(); i < comm_.size() * shape_.local_experts;
         i += warps * 32) {
      // The last ranks have slots for experts that do not exist when the ranks do not divide them.
      int load = i < routing_.experts ? totals()[i] : 0;
      if (i < routing_.experts) route().expert_load[i] = load;
      unsigned local = i - comm_.rank() * shape_.local_experts;
      if (kPerRank && local < shape_.local_experts)
        route().group_sizes[local] = route().expert_counts[local] = load;
    }
#pragma unroll 1
    for (int i = (warps - 1 - warp) * 32 + lane_id(); kPerRank && i < comm_.size() * choices_;
         i += warps * 32)
      write_local_id(i);
  }

 private:
  using Id = int16_t;
  using Cursor = uint16_t;  // The block's memory has room for fewer choices than that can count.
  using Tokens = uint4;     // A set of one rank's tokens, as bits.
  static constexpr int kIdsPerWord = sizeof(uint64_t) / sizeof(Id);

  // A rank's ids are padded with empty ones to whole words of a header.
  MOE_HOST_DEVICE static int stride_for(const Placement& placement) {
    return (placement.tokens * placement.top_k + kIdsPerWord - 1) & -kIdsPerWord;
  }
  MOE_HOST_DEVICE static int counter_ints(const RouterShape& shape, int ranks) {
    return (2 - kPerRank) * shape.counters + 8 * ranks + 2 + shape.warps * shape.counters / 2;
  }

  // The block's memory, after totals(). All before own_ids() starts at zero.
  __device__ int* group_starts() const { return totals() + shape_.counters; }
  __device__ Tokens& sent_to(int rank) const {
    return reinterpret_cast<Tokens*>(totals() + (2 - kPerRank) * shape_.counters)[rank];
  }
  __device__ Tokens& arriving(int source) const { return sent_to(comm_.size() + source); }
  __device__ int& dropped() const { return reinterpret_cast<int&>(arriving(comm_.size())); }
  __device__ int& invalid() const { return (&dropped())[1]; }
  __device__ Cursor* cursors(int warp) const {
    return reinterpret_cast<Cursor*>(&dropped() + 2) + warp * shape_.counters;
  }
  __device__ Id* own_ids() const { return reinterpret_cast<Id*>(cursors(shape_.warps)); }
  __device__ Id* ids() const { return own_ids() + stride_; }
  __device__ int* rows() const { return reinterpret_cast<int*>(ids() + comm_.size() * stride_); }

  __device__ static unsigned& word_of(Tokens& set, int token) { return (&set.x)[token >> 5]; }
  __device__ static void add(Tokens& set, int token) {
    atomicOr(&word_of(set, token), 1u << (token & 31));
  }
  __device__ static bool has(Tokens& set, int token) {
    return word_of(set, token) >> (token & 31) & 1;
  }
  __device__ static int count(Tokens set) {
    return __popc(set.x) + __popc(set.y) + __popc(set.z) + __popc(set.w);
  }
  __device__ static int count_before(Tokens set, int token) {
    auto below = [&](int first) { return __funnelshift_lc(~0u, 0, max(token - first, 0)); };
    return count({set.x & below(0), set.y & below(32), set.z & below(64), set.w & below(96)});
  }

  // Each of the router's warps takes so many consecutive choices of the group.
  __device__ int warp_choices() const {
    return ceil_quotient(comm_.size() * stride_, 32 * shape_.warps) * 32;
  }

  // Afterwards a choice's row is its group's start, plus its warp's cursor, plus its entry in
  // rows(). It ends like find_group_starts().
  MOE_INLINE bool number_choices() const {
    int begin = warp_id() * warp_choices(),
        end = min(begin + warp_choices(), comm_.size() * stride_);
#pragma unroll 1
    for (int i = begin + lane_id(); i - lane_id() < end; i += 32) {
      int id = i < end ? ids()[i] : -1;
      int position = advance_cursor(cursors(warp_id()), is_valid(id), id);
      if (i < end) rows()[i] = position;
    }
    __syncthreads();
    for_each_counter([&](int expert) {
      int running = 0;
#pragma unroll 4
      for (int warp = 0; warp < shape_.warps; ++warp) {
        int own = cursors(warp)[expert];
        cursors(warp)[expert] = running;
        running += own;
      }
      totals()[expert] = running;
    });
    __syncthreads();
    return find_group_starts([&](int expert, int start) { group_starts()[expert] = start; });
  }

  // Settles the row of one of the group's choices, and counts it.
  MOE_INLINE void place(int i) const {
    int id = ids()[i], rank = rank_of(id), source = small_quotient(i, stride_);
    bool is_own = source == comm_.rank();
    if (is_own && id == routing_.experts) atomicAdd(&invalid(), 1);
    if (!is_valid(id)) return;
    if (kPerRank) {
      atomicAdd(&totals()[id], 1);
    } else {
      unsigned position = cursors(small_quotient(i, warp_choices()))[id] + rows()[i];
      int row =
          row_within_capacity(id - rank * shape_.local_experts, group_starts()[id] + position);
      rows()[i] = row;
      if (row < 0 && is_own) atomicAdd(&dropped(), 1);
      if (row < 0) return;
    }
    int token = small_quotient(i - source * stride_, placement().top_k);
    if (is_own) add(sent_to(rank), token);
    if (rank == comm_.rank()) add(arriving(source), token);
  }

  // A warp writes a batch. PerRank lists only a token's first choice on each rank.
  MOE_INLINE void write_placement(int first_token) const {
    bool holds_choice = batch_.holds_choice(first_token, placement().tokens);
    int index = first_token * placement().top_k + lane_id(),
        id = holds_choice ? own_ids()[index] : -1;
    int rank = rank_of(id), row = -1;
    if (!kPerRank) {
      if (is_valid(id)) row = rows()[comm_.rank() * stride_ + index];
    } else if (is_leader(find_duplicates(is_valid(id), rank, batch_.token_of_lane))) {
      row = comm_.rank() * placement().tokens +
            count_before(sent_to(rank), first_token + batch_.token_of_lane);
    }
    if (!holds_choice) return;
    placement().ranks[index] = row < 0 ? -1 : rank;
    placement().rows[index] = row;
    route().kept[index] = kPerRank ? is_valid(id) : row >= 0;
  }

  MOE_INLINE void write_rank_statistics() const {
#pragma unroll 1
    for (int rank = lane_id(); rank < comm_.size(); rank += 32) {
      route().send_counts[rank] = count(sent_to(rank));
      route().recv_counts[rank] = count(arriving(rank));
    }
    if (lane_id() == 0) *route().dropped = dropped(), *route().invalid = invalid();
  }

  // The tokens of a source that do not arrive have no local ids, so they fill its unused rows.
  MOE_INLINE void write_local_id(int i) const {
    int source = small_quotient(i, choices_), index = i - source * choices_;
    int token = small_quotient(index, placement().top_k),
        earlier = count_before(arriving(source), token);
    int position = arrives(source, token) ? earlier : count(arriving(source)) + token - earlier;
    route().expert_ids[i + (position - token) * placement().top_k] =
        local_id(ids()[source * stride_ + index]);
  }

  int choices_;
  int stride_;
};

}  // namespace moe
