// The low-latency combine, for small batches. It has one phase:
//
//   1. Item 0 sends every rank a header. By expert it asks for rows and brings their weights, which
//      only the token's rank knows. In PerRank it says how many rows are coming.
//   2. The experts' rank sends each token's weighted sum into a cell of the token's rank
//      (comm/cells.cuh). By expert it needs the header first, so such a call takes two trips over
//      the links. In PerRank a row's place says whose it is, and the call takes one.
//   3. The token's rank adds those sums in order of rank.
//
// In a small batch's combine, the rows of PerRank are not in memory. Each is added up from the
// experts' results as it is sent.
//
// A message is numbered by token and then by offset, but in PerRank by its row's position instead
// of its token. A row's position never exceeds its token's index, so an item waits only for the
// same or earlier items of peers.
#include "algos/low_latency/messages.cuh"
#include "algos/poison.cuh"
#include "rows/sums.cuh"

namespace moe::low_latency {
namespace {

// One of a rank's own choices, or what it asks of one peer: row -1 for a choice that is elsewhere.
struct alignas(8) Request {
  int row;
  float weight;
};

template <class F>
class Combiner {
 public:
  using RowChunk = typename F::RowChunk;
  // The loads that a warp keeps in flight: of the peers' sums, and of the rows of one sum.
  static constexpr int kRowsInFlight = F::kWords == kShortWords ? 8 : 2;
  static constexpr int kTermsInFlight = F::kWords == kShortWords ? 6 : 3;

  __device__ Combiner(Comm& comm, const Combine& combine, const mma::SumByToken& sums)
      : comm_(comm),
        combine_(combine),
        sums_(sums),
        placement_(combine.placement),
        choices_(placement_.tokens * placement_.top_k),
        row_bytes_(combine.row_bytes),
        per_row_(ceil_div<unsigned>(row_bytes_, RowChunk::kBytes)) {}

  __device__ bool is_per_rank() const { return placement_.layout.kind == LayoutKind::kPerRank; }
  __device__ Range messages_of(int item) const {
    return Range{0, placement_.tokens * per_row_}.part(item, work_items());
  }

  // For the kernel's prologue.
  MOE_INLINE void load_placement() const {
    int source = kFreeThreads - 1 - threadIdx.x;
    bool has_source = is_per_rank() && source < comm_.size();
    int filled = has_source ? placement_.filled[source] : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < choices_; i += kFreeThreads) {
      Choice choice{placement_.ranks[i], placement_.rows[i]};
      auto* weights = static_cast<const float*>(combine_.weights);
      own()[i] = {choice.row, weights ? weights[i] : 1};
      ranks()[i] = choice.moves(placement_, comm_.size()) ? choice.rank : -1;
    }
    if (has_source) rows_to_send()[source] = filled;
  }

  MOE_INLINE void send_header() const {
    send_headers(comm_, is_per_rank() ? 1 : choices_, [&](int peer, int i) -> uint64_t {
      if (is_per_rank()) return uint32_t(rows_to_send()[peer]);
      return cuda::std::bit_cast<uint64_t>(
          Request{ranks()[i] == peer ? own()[i].row : -1, own()[i].weight});
    });
  }

  MOE_INLINE bool wait_for_headers(Range messages) const {
    Range words{0, 1};
    if (!is_per_rank() && messages.size() != 0)
      words = {token_of(messages.begin) * placement_.top_k,
               (token_of(messages.end - 1) + 1) * placement_.top_k};
    return moe::wait_for_headers(comm_, words, [&](int source, int index, uint64_t word) {
      if (is_per_rank()) {
        rows_to_come()[source] = word;
      } else {
        request(source, index - words.begin) = cuda::std::bit_cast<Request>(word);
      }
    });
  }

  MOE_INLINE void send_rows(Range messages) const {
    WarpMessages(comm_, messages).for_each([&](int source, int number) {
      int position = token_of(number), offset = offset_of(number);
      if (position >= rows_to_send()[source]) return;
      RowChunk message;
      message.load(combine_.y + (source * placement_.tokens + position) * row_bytes_ + offset,
                   row_bytes_ - offset);
      message.send(comm_, source, number, row_bytes_ - offset);
    });
  }

  MOE_INLINE void send_requested_sums(Range messages) const {
    WarpMessages(comm_, messages).for_each([&](int source, int number) {
      int first = (token_of(number) - token_of(messages.begin)) * placement_.top_k;
      Request asked =
          lane_id() < placement_.top_k ? request(source, first + lane_id()) : Request{-1};
      unsigned lanes =
          __ballot_sync(kAllLanes, unsigned(asked.row) < unsigned(placement_.layout.rows));
      if (lanes != 0) send_sum(source, number, combine_.y, lanes, asked);
    });
  }

  MOE_INLINE void send_own_sums(Range messages) const {
    WarpMessages(comm_, messages).for_each([&](int source, int number) {
      int position = token_of(number);
      if (position >= rows_to_send()[source]) return;
      int choice = (source * placement_.tokens + position) * placement_.top_k + lane_id();
      Request own{-1};
      if (lane_id() < placement_.top_k)
        own = {sums_.choice_rows[choice], sums_.weights ? sums_.weights[choice] : 1};
      send_sum(source, number, sums_.terms,
               __ballot_sync(kAllLanes, unsigned(own.row) < unsigned(sums_.rows)), own);
    });
  }

  MOE_INLINE bool add_ranks(Range messages) const {
    __shared__ int lists[kWarps][kMaxTopK];
    int* cells = lists[warp_id()];
    // The first warps may still be sending.
#pragma unroll 1
    for (int number = messages.begin + kWarps - 1 - warp_id(); number < messages.end;
         number += kWarps) {
      int token = token_of(number), offset = offset_of(number), bytes = row_bytes_ - offset;
      int count = list_cells(number, token, cells);
      auto expected = [&](int i) {
        return i < count ? ExpectedMessage{cells[i], bytes} : ExpectedMessage{};
      };
      if (!Message<F::kWords>::wait_for(comm_, count, expected)) return false;
      Total<F> total;
#pragma unroll 1
      for (int first = 0; first < count; first += kRowsInFlight) {
        RowChunk sums[kRowsInFlight];
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) sums[i].receive(comm_, expected(first + i));
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          if (first + i < count) total.template add<true>(sums[i], 1, Rounding{});
        }
      }
      total.rounded(Rounding{}).store(combine_.out + token * row_bytes_ + offset, bytes);
    }
    return true;
  }

 private:
  // Each of `lanes` has a term.
  MOE_INLINE void send_sum(int source, int number, const char* rows, unsigned lanes,
                           Request term) const {
    int offset = offset_of(number);
    Terms<F, kTermsInFlight, Caching::kOrdinary> terms(
        lanes, lanes_before(lanes), rows + term.row * combine_.row_bytes, term.weight);
    terms.template sum<false>(offset, row_bytes_ - offset, Rounding{})
        .send(comm_, source, number, row_bytes_ - offset);
  }

  __device__ int token_of(int number) const { return small_quotient(number, per_row_); }
  __device__ int offset_of(int number) const {
    return (number - token_of(number) * per_row_) * RowChunk::kBytes;
  }

  // The block's memory. request() holds what the sources ask for the present item's tokens.
  __device__ Request* own() const { return static_cast<Request*>(comm_.block_memory()); }
  __device__ int* ranks() const { return reinterpret_cast<int*>(own() + choices_); }
  __device__ int* rows_to_send() const { return ranks() + choices_ + choices_ % 2; }
  __device__ int* rows_to_come() const { return rows_to_send() + comm_.size(); }
  __device__ Request& request(int source, int index) const {
    return reinterpret_cast<Request*>(rows_to_come() + comm_.size())[index * comm_.size() + source];
  }

  // Lists the cells of the sums that make up one of this rank's messages, in order of rank.
  MOE_INLINE int list_cells(int number, int token, int* cells) const {
    int index = token * placement_.top_k + lane_id(),
        rank = lane_id() < placement_.top_k ? ranks()[index] : -1;
    if (is_per_rank() && rank >= 0) {
      // A Route is the user's data. One that names a row that is not coming must not cause a wait.
      int position = own()[index].row - comm_.rank() * placement_.tokens;
      if (position < 0 || position > token || position >= rows_to_come()[rank]) rank = -1;
      number += (position - token) * per_row_;
    }
    unsigned leaders = __ballot_sync(kAllLanes, is_leader(find_duplicates(rank >= 0, rank)));
    int position = count_lower_ranks(leaders, rank, comm_.size());
    __syncwarp();
    if (among(leaders)) cells[position] = RowChunk::cell(comm_, number, rank);
    __syncwarp();
    return __popc(leaders);
  }

  Comm& comm_;
  const Combine& combine_;
  const mma::SumByToken& sums_;  // Its terms are null if the rows are in `y`.
  const Placement& placement_;
  int choices_;
  int row_bytes_;
  int per_row_;
};

template <class F>
MOE_KERNEL combine_rows(MOE_PARAM Call call, MOE_PARAM Combine combine,
                        MOE_PARAM mma::SumByToken sums) {
  Comm comm(call.comm);
  Scheduler scheduler(comm, Phases::one_local());
  Combiner<F> combiner(comm, combine, sums);
  auto work = [&](int, int item) {
    Range messages = combiner.messages_of(item);
    inject_delay(comm.self(), DelayPoint::kBeforeSignal);
    if (item == 0) combiner.send_header();
    inject_delay(comm.self(), DelayPoint::kAfterHandshake);
    if (combiner.is_per_rank())
      sums.terms ? combiner.send_own_sums(messages) : combiner.send_rows(messages);
    if (!combiner.wait_for_headers(messages)) return;
    if (!combiner.is_per_rank()) {
      inject_delay(comm.self(), DelayPoint::kBeforeSignal);
      combiner.send_requested_sums(messages);
    }
    comm.sync_ok(combiner.add_ranks(messages));
  };
  scheduler.run(work, [&] { poison(combine); }, [&] { combiner.load_placement(); });
}

template <int kWords>
int64_t count_messages(const Combine& combine) {
  return combine.placement.tokens * row_messages<kWords>(combine.row_bytes);
}

// The block's memory in Combiner. An item's messages belong to at most `item_tokens` tokens.
template <int kWords>
int shared_bytes(const Caller& caller, const Combine& combine) {
  const Placement& placement = combine.placement;
  int blocks = blocks_for(caller, count_messages<kWords>(combine));
  int item_tokens =
      placement.layout.kind == LayoutKind::kPerRank ? 0 : ceil_div(placement.tokens, blocks) + 2;
  return (placement.tokens + caller.self.size * item_tokens) * placement.top_k * sizeof(Request) +
         (placement.tokens * placement.top_k + 1 + 2 * caller.self.size) * sizeof(int);
}

template <int kWords>
void launch_kernel(const Caller& caller, const Combine& combine, const mma::SumByToken& sums) {
  CallBuilder builder(caller, CallKind::kCombine, combine.placement);
  builder.sign_rows(combine.row_bytes, combine.codec);
  builder.sign({combine.weights != nullptr, kWords});
  builder.blocks = blocks_for(caller, count_messages<kWords>(combine));
  builder.block_memory_bytes = shared_bytes<kWords>(caller, combine);
  with_floats(combine.codec.type, /*wide=*/true, [&](auto floats) {
    if constexpr (decltype(floats)::kIsWide)
      builder.launch(preloaded<combine_rows<MessageFloats<decltype(floats), kWords>>>, combine,
                     sums);
  });
}

void launch_with_messages(const Caller& caller, const Combine& combine,
                          const mma::SumByToken& sums) {
  takes_short_messages(caller, count_messages<kShortWords>(combine))
      ? launch_kernel<kShortWords>(caller, combine, sums)
      : launch_kernel<kLongWords>(caller, combine, sums);
}

}  // namespace

bool fits(const Caller& caller, const Combine& combine) {
  const Placement& placement = combine.placement;
  // Row collectives make PerRank placements too, but those have no group of rows for each source.
  bool has_usual_rows = placement.layout.kind != LayoutKind::kPerRank ||
                        (placement.layout.groups == caller.self.size && !combine.weights &&
                         placement.layout.rows == int64_t{caller.self.size} * placement.tokens);
  return has_usual_rows && placement.tokens >= 1 && combine.row_bytes != 0 &&
         int64_t{placement.tokens} * placement.top_k <= kMaxBodyWords &&
         !combine.codec.quantises() && combine.codec.type != FloatType::kFloat64 &&
         !combine.rounding.verbatim && is_wide(combine.row_bytes, combine.rounding) &&
         fits_cells(caller, count_messages<kLongWords>(combine)) &&
         shared_bytes<kLongWords>(caller, combine) <= kMostSharedBytes;
}

void launch(const Caller& caller, const Combine& combine) {
  launch_with_messages(caller, combine, {});
}

void launch(const Caller& caller, const SmallCombine& small) {
  if (small.combine.placement.layout.kind != LayoutKind::kPerRank || !fits(caller, small.combine))
    throw std::runtime_error("the batch is too large for the low-latency combine");
  launch_with_messages(caller, small.combine, small.sums);
}

}  // namespace moe::low_latency
