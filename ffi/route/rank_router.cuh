// Routing for PerRank, where each source has a group of rows of its own, so no row depends on
// another rank. Tokens are taken in tiles. Marking a tile sets a bit for each token in a bitmap for
// each of its ranks, and a token's position on a rank is then the number of bits before its own.
#pragma once

#include "route/router.cuh"

namespace moe {

class RankRouter : public Router {
 public:
  using Router::Router;

  static RouterShape shape_for(const Routing& routing, int ranks) {
    constexpr int kMostRecountedChoices = 4096;
    const Placement& placement = routing.placement;
    RouterShape shape{ceil_div(routing.experts, ranks), routing.experts + ranks + 1};
    shape.counts_first = placement.tokens > kTileTokens ||
                         placement.tokens * placement.top_k > kMostRecountedChoices;
    shape.shared_bytes = shared_ints(shape, ranks) * sizeof(int);
    return shape;
  }

  __device__ void clear_marks() const { clear(totals(), shared_ints(shape_, comm_.size())); }

  // A small call is one tile, which every block marks in its prologue. Needs clear_marks().
  __device__ void mark_small_call() const {
    if (!shape_.counts_first) mark<kFreeThreads, 4>(Range{0, placement().tokens}, /*counts=*/true);
  }

  // The first phase of a large call.
  __device__ void publish_item_counts() const {
    clear_marks();
    for_each_tile(/*counts=*/true, [](Range) {});
    publish_totals();
  }

  // Item 0 calls it. Peers need the counts only for their statistics and their padding.
  MOE_INLINE void send_counts() const {
    if (shape_.counts_first) {
      for_each_counter(
          [&](int i) { totals()[i] = count_of_earlier_items(i) + comm_.item_counts(0)[i]; });
      __syncthreads();
    }
#pragma unroll 1
    for (unsigned peer = kFreeWarps - 1 - warp_id(); peer < comm_.size(); peer += kFreeWarps) {
      send_expert_counts(comm_, peer, totals(), routing_.experts);
      if (lane_id() != 0) continue;
      int count = shape_.counts_first ? sent(peer) : position(peer, placement().tokens);
      route().send_counts[peer] = count;
      send_token_count(comm_, peer, count);
    }
    if (threadIdx.x == kThreads / 4) *route().dropped = 0, *route().invalid = invalid();
  }

  // Writes this item's part of the placement.
  MOE_INLINE void place_small_call() const {
    Range own = tokens().part(warp_id(), kWarps);
    int token = own.begin + batch_.token_of_lane;
    for_each_batch(own, [&](int index, bool holds_choice, int id) {
      place(index, holds_choice, id,
            [&](int rank) { return holds_choice ? position(rank, token) : 0; });
      token += batch_.tokens;
    });
  }

  // Calls `use(tile)` for each tile of this item of a large call, with its positions known.
  template <class Use>
  MOE_INLINE void for_each_marked_tile(Use use) const {
    int ranks = comm_.size(), earlier_counts = (work_items() - 1 - item_) * ranks;
    __syncthreads();
    clear(&sent(0), shared_ints(shape_, ranks) - routing_.experts);
#pragma unroll 2
    for (int i = kThreads - 1 - threadIdx.x; i < earlier_counts; i += kThreads) {
      int earlier = small_quotient(i, ranks), rank = i - earlier * ranks;
      atomicAdd(&sent(rank), comm_.item_counts(item_ + 1 + earlier)[routing_.experts + rank]);
    }
    for_each_tile(/*counts=*/false, [&](Range tile) {
#pragma unroll 1
      for (int i = threadIdx.x; i < comm_.size() * kWords; i += kThreads)
        word_starts(i / kWords)[i % kWords] =
            position(i / kWords, i % kWords * 32) - sent(i / kWords);
      __syncthreads();
      use(tile);
    });
  }

  // Writes a marked tile's part of the placement. It has no inner loops, which lets batches
  // overlap.
  MOE_INLINE void place_tile(Range tile) const {
    constexpr int kInFlight = 4;
    int stride = kWarps * batch_.tokens;
#pragma unroll 1
    for (int first = tile.begin + warp_id() * batch_.tokens; first < tile.end;
         first += kInFlight * stride) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) ids[i] = load_id(first + i * stride, tile.end);
#pragma unroll
      for (int i = 0, own = first; i < kInFlight; ++i, own += stride) {
        int token = (own - tile.begin + batch_.token_of_lane) & (kTileTokens - 1);
        place(own * placement().top_k + lane_id(), batch_.holds_choice(own, tile.end), ids[i],
              [&](int rank) {
                return sent(rank) + word_starts(rank)[token >> 5] + marks_before(rank, token);
              });
      }
    }
  }

  // Gives the marked `tokens` their rows of route.expert_ids on each of their ranks. A warp writes
  // a run of rows as whole lines, since a store to part of a sector makes L2 fetch the rest.
  MOE_INLINE void send_local_ids(int buffer, Range tokens, int tile_begin) const {
    constexpr int kRunTokens = 128, kInFlight = 8;
    __shared__ uint8_t lists[kWarps][kRunTokens];
    uint8_t* listed = lists[warp_id()];
    int runs = ceil_div(tokens.size(), kRunTokens) * comm_.size();
#pragma unroll 1
    for (int run = kWarps - 1 - warp_id(); run < runs; run += kWarps) {
      int part = small_quotient(run, comm_.size()), rank = run - part * comm_.size();
      int begin = tokens.begin + part * kRunTokens, length = min(tokens.end - begin, kRunTokens);
      int rows = 0;
      __syncwarp();
#pragma unroll 1
      for (int i = lane_id(); i - lane_id() < length; i += 32) {
        bool goes = i < length && is_marked(rank, begin - tile_begin + i);
        unsigned going = __ballot_sync(kAllLanes, goes);
        if (goes) listed[rows + lanes_before(going)] = i;
        rows += __popc(going);
      }
      __syncwarp();
      int64_t row = comm_.rank() * placement().tokens + position(rank, begin - tile_begin);
      int* to = comm_.peer_buffer<int>(buffer, rank) + row * placement().top_k;
      const int* from = routing_.ids + begin * placement().top_k;
      int count = rows * placement().top_k,
          lead = reinterpret_cast<uint64_t>(to) / sizeof(int) % 32;
      pace_entries(comm_.self(), Direction::kOut, rank, (lane_id() == 0) * count * sizeof(int));
      if (count <= 32) {  // One round, without the unrolled loop's instructions.
        int own_row = small_quotient(lane_id(), placement().top_k);
        if (lane_id() >= count) continue;
        int id = from[lane_id() + (listed[own_row] - own_row) * placement().top_k];
        store_global(to + lane_id(), local_id(id, rank));
        continue;
      }
#pragma unroll 1
      for (int first = lane_id() - lead; first < count; first += 32 * kInFlight) {
        int ids[kInFlight];
#pragma unroll
        for (int i = 0, at = first; i < kInFlight; ++i, at += 32) {
          int within = unsigned(at) < count ? at : 0;
          int own_row = small_quotient(within, placement().top_k);
          ids[i] = from[within + (listed[own_row] - own_row) * placement().top_k];
        }
#pragma unroll
        for (int i = 0, at = first; i < kInFlight; ++i, at += 32) {
          if (unsigned(at) < count) store_global(to + at, local_id(ids[i], rank));
        }
      }
    }
  }

  // This item's part of what follows from the peers' counts: the statistics, and -1 in the unused
  // rows of route.expert_ids. It has no barrier. It clears `ok` in a thread whose wait fails.
  MOE_INLINE void write_statistics(bool& ok) const {
    if (item_ == min(1, work_items() - 1)) write_expert_statistics(ok);
    // The first warps are busy sending rows, and the last with ids and expert statistics.
    constexpr int kFillingWarps = 4;
    unsigned filler = warp_id() - kFillingWarps;
#pragma unroll 1
    for (int first = 0; filler < kFillingWarps && first < comm_.size(); first += 32) {
      int sources = min(comm_.size() - first, 32), choices = placement().tokens * placement().top_k;
      int count = lane_id() < sources ? wait_for_token_count(comm_, first + lane_id(), ok) : 0;
      if (item_ == 0 && filler == 0 && lane_id() < sources)
        route().recv_counts[first + lane_id()] = count;
#pragma unroll 1
      for (int source = filler; source < sources; source += kFillingWarps) {
        int* ids = route().expert_ids + (first + source) * choices;
        int used = __shfl_sync(kAllLanes, count, source) * placement().top_k;
#pragma unroll 1
        for (int i = used + item_ * 32 + lane_id(); i < choices; i += work_items() * 32)
          ids[i] = -1;
      }
    }
  }

 private:
  static constexpr int kTileTokens = 512;
  static constexpr int kWords = kTileTokens / 32;
  static constexpr int kRankStride = kWords + 1;  // Odd, to spread ranks over the banks.

  MOE_HOST_DEVICE static int shared_ints(const RouterShape& shape, int ranks) {
    return shape.counters + ranks * (kRankStride + shape.counts_first * kWords / 2);
  }

  // The counters are the choices of each expert, the tokens sent to each rank, and the invalid ids.
  __device__ int& sent(int rank) const { return totals()[routing_.experts + rank]; }
  __device__ int& invalid() const { return sent(comm_.size()); }
  __device__ int* bits(int rank) const { return totals() + shape_.counters + rank * kRankStride; }

  // In a large call, how many of the tile's tokens are marked before each word of bits.
  __device__ uint16_t* word_starts(int rank) const {
    return reinterpret_cast<uint16_t*>(bits(comm_.size())) + rank * kWords;
  }

  __device__ bool is_marked(int rank, int token) const {
    return bits(rank)[token >> 5] >> (token & 31) & 1;
  }

  template <int kMarkingThreads, int kInFlight>
  MOE_INLINE void mark(Range tile, bool counts) const {
    int top_k = placement().top_k, choices = tile.size() * top_k;
    const int* first_id = routing_.ids + tile.begin * top_k;
#pragma unroll 1
    for (int first = threadIdx.x; first < choices; first += kInFlight * kMarkingThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ids[i] = first + i * kMarkingThreads < choices ? first_id[first + i * kMarkingThreads] : -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kMarkingThreads >= choices) break;
        if (ids[i] < 0) continue;
        if (counts) atomicAdd(is_valid(ids[i]) ? &totals()[ids[i]] : &invalid(), 1);
        int token = small_quotient(first + i * kMarkingThreads, top_k);
        if (is_valid(ids[i])) atomicOr(&bits(rank_of(ids[i]))[token >> 5], 1 << (token & 31));
      }
    }
  }

  // Within the token's word.
  __device__ int marks_before(int rank, int token) const {
    return __popc(bits(rank)[token >> 5] & ((1u << (token & 31)) - 1));
  }

  // The tokens that go to `rank` before one of the marked tile.
  __device__ int position(int rank, int token) const {
    int sum = sent(rank) + marks_before(rank, token);
#pragma unroll 1
    for (int word = 0; word < token >> 5; ++word) sum += __popc(bits(rank)[word]);
    return sum;
  }

  // Calls `use(tile)` with each tile of the item marked, and then adds it to the tokens sent.
  template <class Use>
  MOE_INLINE void for_each_tile(bool counts, Use use) const {
    Range own = tokens();
#pragma unroll 1
    for (int first = own.begin; first < own.end; first += kTileTokens) {
      Range tile{first, min(first + kTileTokens, own.end)};
      mark<kThreads, 12>(tile, counts);
      __syncthreads();
      use(tile);
      if (!counts && tile.end == own.end) return;
      __syncthreads();
      if (int rank = threadIdx.x; rank < comm_.size()) {
        sent(rank) = position(rank, tile.size());
        for (int word = 0; word < kRankStride; ++word) bits(rank)[word] = 0;
      }
      __syncthreads();
    }
  }

  // The warp enters a batch's choices in the placement: only a token's first on each rank.
  template <class Position>
  MOE_INLINE void place(int index, bool holds_choice, int id, Position position_on) const {
    int rank = is_valid(id) ? rank_of(id) : 0;
    int row = comm_.rank() * placement().tokens + position_on(rank);
    bool leader = is_leader(find_duplicates(is_valid(id), rank, batch_.token_of_lane));
    if (!holds_choice) return;
    placement().ranks[index] = leader ? rank : -1;
    placement().rows[index] = leader ? row : -1;
    route().kept[index] = is_valid(id);
  }

  MOE_INLINE void write_expert_statistics(bool& ok) const {
    // The last ranks have slots for experts that do not exist when the ranks do not divide them.
    int slots = comm_.size() * shape_.local_experts;
    // A lone block's last warps are busy sending ids, so there this starts from earlier ones.
    int first_thread = work_items() == 1 ? kThreads / 4 - 1 : kThreads - 1;
#pragma unroll 1
    for (int pair = (first_thread - threadIdx.x) % kThreads; pair * 2 < slots; pair += kThreads) {
      uint64_t loads = pair * 2 < routing_.experts
                           ? wait_for_expert_loads(comm_, pair, Cause::kStalled, ok).of_all_ranks
                           : 0;
#pragma unroll
      for (int expert = pair * 2; expert < pair * 2 + 2; ++expert, loads >>= 32) {
        int load = expert < routing_.experts ? int(loads) : 0;
        if (expert < routing_.experts) route().expert_load[expert] = load;
        unsigned local = expert - comm_.rank() * shape_.local_experts;
        if (local < shape_.local_experts)
          route().group_sizes[local] = route().expert_counts[local] = load;
      }
    }
  }
};

}  // namespace moe
