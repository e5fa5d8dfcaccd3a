// How a phase's rows are divided among warps. A task is what a warp takes at a time. A chunk is
// the part of a row that a warp holds in its registers, and a span is a run of chunks.
#pragma once

#include "comm/comm.cuh"

namespace moe {

// Cuts rows into spans when there are too few rows to keep every warp busy.
class Spans {
 public:
  __device__ Spans(int64_t row_bytes, int chunk_bytes, int rows, bool whole_rows = false)
      : row_bytes_(row_bytes),
        chunk_bytes_(chunk_bytes),
        chunks_(ceil_div<int64_t>(row_bytes, chunk_bytes)) {
    int wanted_tasks = kTasksPerWarp * kWarps * work_items();
    count_ = whole_rows ? 1 : max(1, min(chunks_, ceil_quotient(wanted_tasks, max(rows, 1))));
  }

  __device__ int count() const { return count_; }  // Spans in each row.

  // Memory is faster when the warps of a call read close together.
  __device__ void keep_short() { count_ = max(count_, int(ceil_div(row_bytes_, kShortSpanBytes))); }

  // Calls `use(offset in the row, bytes left in the row)` for each chunk of a span.
  template <class Use>
  MOE_INLINE void for_each_chunk(int span, Use use) const {
    Range chunks = Range{0, chunks_}.part(span, count_);
#pragma unroll 1
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      int64_t offset = int64_t{chunk} * chunk_bytes_;
      use(offset, row_bytes_ - offset);
    }
  }

 private:
  static constexpr int kTasksPerWarp = 8;
  static constexpr int64_t kShortSpanBytes = 4096;  // No chunk is longer.
  int64_t row_bytes_;
  int chunk_bytes_;
  int chunks_;
  int count_;
};

// The tasks that one warp gets. Which warp gets which never shows in a result.
struct Tasks {
  int first;
  int end;
  int stride;
  int* counter;  // Warps draw from it after their first task. Without it they go by `stride`.
  int first_drawn;

  // The block's warps take `tasks` in turn.
  __device__ static Tasks strided_in_block(Range tasks) {
    return {tasks.begin + warp_id(), tasks.end, kWarps, nullptr, 0};
  }

  // The whole block calls it, and its warps draw `tasks` from a counter in shared memory.
  __device__ static Tasks drawn_in_block(Range tasks) {
    __shared__ int counter;
    __syncthreads();
    if (threadIdx.x == 0) counter = 0;
    __syncthreads();
    return {tasks.begin + warp_id(), tasks.end, kWarps, &counter, tasks.begin + kWarps};
  }

  // All work items of a phase go through the same `count` tasks. Drawing them keeps the warps close
  // together in memory, and lets them end together, which gains large calls 2 to 3%. Few or small
  // tasks are not worth the atomics.
  __device__ static Tasks across_blocks(const Comm& comm, int counter, int item, int count,
                                        int64_t row_bytes) {
    constexpr int kFewestTurns = 4, kFewestBytes = 1024;
    int warps = work_items() * kWarps;
    bool draws = count > kFewestTurns * warps && row_bytes >= kFewestBytes;
    return {warp_id() * work_items() + item, count, warps,
            draws ? &comm.task_counter(counter) : nullptr, warps};
  }

  // The task after `task` is finish_draw(start_draw(task)). Work in between hides the atomic.
  __device__ int start_draw(int task) const {
    return counter && lane_id() == 0 ? atomicAdd(counter, 1) : task + stride;
  }
  __device__ int finish_draw(int started) const {
    return counter ? first_drawn + __shfl_sync(kAllLanes, started, 0) : started;
  }
};

// `fetch(task)` starts the loads that describe a task one turn before `work(task, fetched)` needs
// them, which hides a link's latency. The first loads also overlap `is_ready()`, which the whole
// block calls before any work.
template <class Fetch, class Work, class Ready>
MOE_INLINE void for_each_task(const Tasks& tasks, Fetch fetch, Work work, Ready is_ready) {
  int task = tasks.first;
  decltype(fetch(task)) fetched;
  if (task < tasks.end) fetched = fetch(task);
  if (!is_ready()) return;
  while (task < tasks.end) {
    int following = tasks.finish_draw(tasks.start_draw(task));
    auto current = fetched;
    if (following < tasks.end) fetched = fetch(following);
    work(task, current);
    task = following;
  }
}

}  // namespace moe
