#include "common/threads.h"

#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <stdexcept>

namespace specops {

static thread_local bool is_worker = false;

int thread_count() {
  uint32_t threads = 1;
  if (!is_worker) torch_get_num_threads(&threads);
  return int(threads);
}

void run_on_threads(int threads, void (*work)(void*), void* context) {
  // An exception that crosses torch's C interface loses its type and text, so it is carried around it.
  struct Job {
    void (*work)(void*);
    void* context;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{work, context};
  const auto run = [](int64_t, int64_t, void* pointer) {
    Job& job = *static_cast<Job*>(pointer);
    is_worker = true;
    try {
      job.work(job.context);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
    is_worker = false;
  };
  if (torch_parallel_for(0, threads, 1, run, &job) != 0) throw std::runtime_error("specops: could not start threads");
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace specops
