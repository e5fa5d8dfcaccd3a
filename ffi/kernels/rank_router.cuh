// Routing for PerRank. A bitmap says which tokens of a tile go to each rank, so a token's position
// is the number of bits before its own. No position depends on another rank.
#pragma once

#include "kernels/routing.cuh"

namespace moe {

class RankRouter : public Routing {
 public:
  using Routing::Routing;

  static RouterShape add_to(CallBuilder& builder, const Dispatch& dispatch) {
    constexpr int kMostRecountedChoices = 4096;
    const Plan& plan = dispatch.plan;
    int ranks = builder.call.self.size;
    RouterShape shape{ceil_div(dispatch.experts, ranks), dispatch.experts + ranks + 1};
    shape.counts_first =
        plan.tokens > kTileTokens || plan.tokens * plan.top_k > kMostRecountedChoices;
    add_routing(builder, dispatch, shape, shared_ints(shape, ranks));
    return shape;
  }

  // Every block marks all of a small batch, which it can do before it knows its share.
  __device__ void prepare() const {
    if (shape_.counts_first) return;
    clear(totals(), shared_ints(shape_, exchange_.size()));
    mark(Range{0, call_.plan.tokens}, /*counts=*/true);
  }

  __device__ void publish_share_counts() const {
    clear(totals(), shared_ints(shape_, exchange_.size()));
    for_each_tile(/*counts=*/true, [](Range) {});
    publish_totals();
  }

  // Greets, and writes the plan while the greetings travel.
  __device__ void route() const {
    if (shape_.counts_first) {
      if (share_ == 0) {
        for_each_counter([&](int i) {
          totals()[i] = count_of_earlier_shares(i) + exchange_.share_counts(0)[i];
        });
      }
      clear(bits(0), exchange_.size() * kRankStride);
    }
    if (share_ == 0) greet();
    if (!shape_.counts_first) return place(tokens(), 0);
    __syncthreads();
    if (int rank = threadIdx.x; rank < exchange_.size())
      sent(rank) = count_of_earlier_shares(call_.experts + rank);
    for_each_tile(/*counts=*/false, [&](Range tile) { place(tile, tile.begin); });
  }

  // Gives each token that this share sends its choices, as the receiver's local ids. The last warps
  // take the first tokens, since the first have the first rows to send.
  __device__ void push_local_ids(int slot) const {
    const Plan& plan = call_.plan;
    Range own = tokens().part(kWarps - 1 - warp_id(), kWarps);
#pragma unroll 1
    for (int first = own.begin; first < own.end; first += batch_.tokens) {
      int index = first * plan.top_k + lane_id();
      bool holds_choice = batch_.holds_choice(first, own.end);
      int id = holds_choice ? call_.ids[index] : -1;
      int64_t row = holds_choice ? plan.rows[index] : -1;
      int rank = is_valid(id) ? rank_of(id) : -1;
      int* own_target = row < 0 ? nullptr : exchange_.buffer<int>(slot, rank) + row * plan.top_k;
      unsigned leaders = __ballot_sync(kAllLanes, row >= 0) & batch_.lanes_of_own_token(plan.top_k);
#pragma unroll 2
      for (int left = __reduce_max_sync(kAllLanes, __popc(leaders)); left > 0;
           --left, leaders &= leaders - 1) {
        int receiver = __shfl_sync(kAllLanes, rank, first_lane(leaders));
        int* target = shuffle_pointer(own_target, first_lane(leaders));
        if (leaders == 0) continue;
        target[lane_id() - batch_.token_of_lane * plan.top_k] =
            rank == receiver ? id - rank * shape_.local_experts : -1;
      }
    }
  }

  // This share's part of what a rank learns from the greetings: its statistics and its unused rows.
  // It has no barrier, and is dealt to the warps that have the least else to do.
  // Returns false in a thread that waited for a count in vain.
  __device__ __forceinline__ bool use_counts() const {
    const Plan& plan = call_.plan;
    bool ok = !reports() || write_expert_statistics();
    auto received = [&](int source) {
      const Note& note = exchange_.greeting_from(source).tokens;
      return int(exchange_.value_of(note, load_note(note), source, ok));
    };
#pragma unroll 1
    for (int source = (kWarps / 2 + 3 - warp_id()) & (kWarps - 1); source < exchange_.size();
         source += kWarps) {
      int count = received(source), choices = plan.tokens * plan.top_k;
      int* ids = call_.route.expert_ids + source * choices;
#pragma unroll 1
      for (int i = count * plan.top_k + share_ * 32 + lane_id(); i < choices;
           i += exchange_.shares() * 32)
        ids[i] = -1;
      if (share_ == 0 && lane_id() == 0) call_.route.recv_counts[source] = count;
    }
    zero_gaps(plan.layout, call_.payload, received, share_, exchange_.shares());
    return ok;
  }

 private:
  static constexpr int kTileTokens = 512;
  static constexpr int kRankStride = kTileTokens / 32 + 1;  // Odd, to spread ranks over the banks.

  MOE_HOST_DEVICE static int shared_ints(const RouterShape& shape, int ranks) {
    return shape.counters + ranks * kRankStride;
  }

  // The counters are the choices of each expert, the tokens sent to each rank, and the invalid ids.
  __device__ int& sent(int rank) const { return totals()[call_.experts + rank]; }
  __device__ int& invalid() const { return sent(exchange_.size()); }
  __device__ int* bits(int rank) const { return totals() + shape_.counters + rank * kRankStride; }

  __device__ __forceinline__ void mark(Range tile, bool counts) const {
    constexpr int kInFlight = 4;
    int top_k = call_.plan.top_k, choices = tile.size() * top_k;
    const int* first_id = call_.ids + tile.begin * top_k;
#pragma unroll 1
    for (int first = threadIdx.x; first < choices; first += kInFlight * kThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ids[i] = first + i * kThreads < choices ? first_id[first + i * kThreads] : -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (ids[i] < 0) continue;
        if (counts) atomicAdd(is_valid(ids[i]) ? &totals()[ids[i]] : &invalid(), 1);
        int token = small_quotient(first + i * kThreads, top_k);
        if (is_valid(ids[i])) atomicOr(&bits(rank_of(ids[i]))[token >> 5], 1 << (token & 31));
      }
    }
  }

  // The tokens that go to `rank` before one of the marked tile.
  __device__ int position(int rank, int token) const {
    int sum = sent(rank) + __popc(bits(rank)[token >> 5] & ((1u << (token & 31)) - 1));
#pragma unroll 1
    for (int word = 0; word < token >> 5; ++word) sum += __popc(bits(rank)[word]);
    return sum;
  }

  // Calls `use(tile)` with each tile of the share marked, and then adds it to the tokens sent.
  template <class Use>
  __device__ __forceinline__ void for_each_tile(bool counts, Use use) const {
    Range own = tokens();
#pragma unroll 1
    for (int first = own.begin; first < own.end; first += kTileTokens) {
      Range tile{first, min(first + kTileTokens, own.end)};
      mark(tile, counts);
      __syncthreads();
      use(tile);
      __syncthreads();
      if (int rank = threadIdx.x; rank < exchange_.size()) {
        sent(rank) = position(rank, tile.size());
        for (int word = 0; word < kRankStride; ++word) bits(rank)[word] = 0;
      }
      __syncthreads();
    }
  }

  // The counts carry their own flags, so the last warp can greet without waiting for them.
  __device__ __forceinline__ void greet() const {
#pragma unroll 1
    for (int peer = warp_id(); warp_id() < kWarps - 1 && peer < exchange_.size();
         peer += kWarps - 1) {
      tell_totals(peer);
      if (lane_id() != 0) continue;
      int count = position(peer, shape_.counts_first ? 0 : call_.plan.tokens);
      call_.route.send_counts[peer] = count;
      store_note(exchange_.greeting_to(peer).tokens, count, Exchange::epoch());
    }
    if (threadIdx.x == kThreads - 33) *call_.route.dropped = 0, *call_.route.invalid = invalid();
    exchange_.greet();
  }

  // Only a token's first choice on each rank enters the plan.
  __device__ __forceinline__ void place(Range tokens, int tile_begin) const {
    const Plan& plan = call_.plan;
    Range own = tokens.part(warp_id(), kWarps);
    int token = own.begin - tile_begin + batch_.token_of_lane;
    for_each_batch(own, [&](int index, bool holds_choice, int id) {
      int rank = rank_of(id);
      bool leader = leads(find_siblings(is_valid(id), rank, batch_.token_of_lane));
      if (holds_choice) {
        plan.ranks[index] = leader ? rank : -1;
        plan.rows[index] = leader ? exchange_.rank() * plan.tokens + position(rank, token) : -1;
        call_.route.kept[index] = is_valid(id);
      }
      token += batch_.tokens;
    });
  }

  __device__ __forceinline__ bool write_expert_statistics() const {
    constexpr int kInFlight = 8;
    const RouteStatistics& route = call_.route;
    // The last ranks have slots for experts that do not exist when the ranks do not divide them.
    int slots = exchange_.size() * shape_.local_experts;
    bool ok = true;
#pragma unroll 1
    for (int pair = kThreads - 1 - threadIdx.x; pair * 2 < slots; pair += kThreads) {
      auto note = [&](int source) -> const Note& {
        return exchange_.greeting_from(source).choices[pair];
      };
      uint64_t loads = 0;  // Two, of which the first cannot carry into the second.
#pragma unroll 1
      for (int first = 0; pair * 2 < call_.experts && first < exchange_.size();
           first += kInFlight) {
        Note seen[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          seen[i] = first + i < exchange_.size() ? load_note(note(first + i))
                                                 : Note{0, Exchange::epoch()};
        bool are_fresh = true;
        uint64_t sum = 0;
#pragma unroll
        for (const Note& own : seen) sum += own.value, are_fresh &= own.flag >= Exchange::epoch();
        if (are_fresh) {
          loads += sum;
          continue;
        }
#pragma unroll 1
        for (int source = first; source < min(first + kInFlight, exchange_.size()); ++source)
          loads += exchange_.value_of(note(source), {}, source, ok);
      }
#pragma unroll
      for (int expert = pair * 2; expert < pair * 2 + 2; ++expert, loads >>= 32) {
        int load = expert < call_.experts ? int(loads) : 0;
        if (expert < call_.experts) route.expert_load[expert] = load;
        unsigned local = expert - exchange_.rank() * shape_.local_experts;
        if (local < shape_.local_experts)
          route.group_sizes[local] = route.expert_counts[local] = load;
      }
    }
    return ok;
  }
};

}  // namespace moe
