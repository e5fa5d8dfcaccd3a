// A fused call visits its rank's rows in the order in which the matmul does, a window at a time. It
// fetches a token at its first row, and sends its sum at its last. So a token crosses once each
// way, as early as it can, and no table needs sorting for that.
#pragma once

#include "algos/direct/token_pipeline.cuh"
#include "comm/row_windows.cuh"

namespace moe::fused {

constexpr int kVisitsCounter = 0;

// A warp's task is a few rows of one window. A lane has one choice of the token in one of them.
struct Visit {
  int window = -1;  // -1 if there is no further task.
  int places = 0;   // How many of the window's rows the task stands for, used or not.
  int row = -1;
  int arrival = -1;  // -1 in a lane with no token.
  int choice_row = -1;
  int origin = 0;
  float weight = 1;
};

inline void add_arrivals(CallBuilder& builder, const SortedArrivals& arrivals) {
  builder.sign(
      {arrivals.source_tokens, arrivals.top_k, arrivals.count, arrivals.rows, arrivals.row_bytes});
  direct::add_row_loaders(builder);
}

// The whole warp makes every call.
class Visits {
 public:
  __device__ Visits(const Comm& comm, const SortedArrivals& arrivals, const RowWindows& windows)
      : comm_(comm),
        arrivals_(arrivals),
        windows_(windows),
        batch_(arrivals.top_k),
        choice_(lane_id() - batch_.token_of_lane * arrivals.top_k) {}

  // All warps of the rank draw the tasks from one counter, and call `use(visit)`
  // until that returns false. Finding a task's tokens takes three trips to memory, one after
  // another, so each is made while an earlier task is at work.
  template <class Use>
  MOE_INLINE bool run(const float* weights, Use use) const {
    int window_tasks = ceil_quotient(windows_.window_rows(), batch_.tokens);
    int task = -1;
    Visit located, described;
#pragma unroll 1
    for (int turn = 0; turn < 3 || described.window >= 0; ++turn) {
      Visit current = described;
      described = describe(located, weights);
      task = __shfl_sync(kAllLanes, task, 0);
      located =
          unsigned(task) < windows_.windows * window_tasks ? locate(task, window_tasks) : Visit{};
      if (lane_id() == 0) task = atomicAdd(&comm_.task_counter(kVisitsCounter), 1);
      if (current.window >= 0 && !use(checked(current))) return false;
    }
    return true;
  }

  // The lanes that have the choices of this lane's token.
  __device__ unsigned lanes_of_token() const {
    return TokenBatch::lanes_of(batch_.token_of_lane, arrivals_.top_k);
  }
  __device__ int choice() const { return choice_; }

  __device__ int source(const Visit& visit) const {
    return quotient(visit.origin, arrivals_.source_tokens);
  }
  __device__ int source_token(const Visit& visit) const {
    return visit.origin - source(visit) * arrivals_.source_tokens;
  }

 private:
  // An expert's rows are in order of rank. Taking them in turn would have all ranks use one's link
  // at the same time, so the places of a window are scattered over its rows, by the golden ratio.
  MOE_INLINE Visit locate(int task, int window_tasks) const {
    Visit visit;
    visit.window = quotient(task, window_tasks);
    int first = (task - visit.window * window_tasks) * batch_.tokens;
    visit.places = min(batch_.tokens, windows_.window_rows() - first);
    unsigned stride = 0x9e3779b9 >> (32 - windows_.shift) | 1;
    visit.row = (visit.window << windows_.shift) +
                ((first + batch_.token_of_lane) * stride & windows_.window_rows() - 1);
    if (batch_.token_of_lane < visit.places && visit.row < arrivals_.rows)
      visit.arrival = arrivals_.row_tokens[visit.row];
    return visit;
  }

  MOE_INLINE Visit describe(Visit visit, const float* weights) const {
    if (unsigned(visit.arrival) >= unsigned(arrivals_.count)) return visit;
    int index = visit.arrival * arrivals_.top_k + choice_;
    visit.choice_row = arrivals_.choice_rows[index];
    visit.origin = arrivals_.origins[visit.arrival];
    if (weights) visit.weight = weights[index];
    return visit;
  }

  // After a failed call, the tables may hold anything.
  MOE_INLINE Visit checked(Visit visit) const {
    if (unsigned(visit.arrival) >= unsigned(arrivals_.count) ||
        unsigned(visit.origin) >= unsigned(comm_.size() * arrivals_.source_tokens))
      visit.arrival = -1, visit.origin = 0;
    if (visit.arrival < 0 || unsigned(visit.choice_row) >= unsigned(arrivals_.rows))
      visit.choice_row = -1;
    return visit;
  }

  const Comm& comm_;
  const SortedArrivals& arrivals_;
  const RowWindows& windows_;
  TokenBatch batch_;
  int choice_;
};

}  // namespace moe::fused
