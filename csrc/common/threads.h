// Threads for the CPU kernels. The threads are torch's own, so torch.set_num_threads applies.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "common/scratch.h"

namespace specops {

int thread_count();  // 1 on a thread that is running tasks, so a task may call a whole kernel

// Calls `work(context)` on up to `threads` threads at once, and rethrows what any of them throws.
void run_on_threads(int threads, void (*work)(void*), void* context);

// Hands out the indices below `count` to whichever thread is free, as tasks differ in cost.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}
  bool take(int64_t& task) { return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_{0};
};

// Calls `worker(queue)` once a thread, so that it can set up its scratch before it takes tasks.
template <class Worker>
void share_tasks(int64_t count, bool worth_threads, Worker worker) {
  TaskQueue queue(count);
  const int threads = worth_threads && count > 1 ? thread_count() : 1;
  if (threads == 1) return worker(queue);
  auto work = [&] { worker(queue); };
  run_on_threads(count < threads ? int(count) : threads, [](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work);
}

template <class Body>
void for_each_task(int64_t count, bool worth_threads, Body body) {
  share_tasks(count, worth_threads, [&](TaskQueue& queue) {
    for (int64_t task; queue.take(task);) body(task);
  });
}

// For tasks that stream through memory. A thread goes through a run of its own in order, and then helps with the
// next few: cores differ in speed.
template <class Body>
void for_each_in_runs(int64_t count, bool worth_threads, Body body) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken{0};
  };
  const int64_t runs = worth_threads ? thread_count() : 1;
  std::vector<Cursor> cursors(runs);
  for_each_task(runs, worth_threads, [&](int64_t own) {
    for (int64_t turn = 0; turn < runs && turn < 4; ++turn) {
      const int64_t run = (own + turn) % runs, begin = count * run / runs, end = count * (run + 1) / runs;
      for (int64_t task; (task = begin + cursors[run].taken.fetch_add(1, std::memory_order_relaxed)) < end;) body(task);
    }
  });
}

// Moving fewer bytes than this is over before a second thread has started.
constexpr int64_t kBytesWorthThreads = 1 << 17;

}  // namespace specops
