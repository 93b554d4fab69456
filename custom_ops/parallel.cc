#include "custom_ops/parallel.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace agriseg {

int GetThreadCount(int requested) {
  if (requested > 0) return requested;
  const char* variable = std::getenv("TF_NUM_INTRAOP_THREADS");
  if (variable && std::atoi(variable) > 0) return std::atoi(variable);
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next_index{0};
  std::mutex mutex;
  int64_t first_failed = count;
  std::exception_ptr failure;
  const auto run_tasks = [&] {
    for (int64_t index; (index = next_index++) < count;) {
      try {
        task(index);
      } catch (...) {
        next_index = count;
        std::lock_guard lock(mutex);
        if (index < first_failed) first_failed = index, failure = std::current_exception();
      }
    }
  };
  std::vector<std::thread> workers;
  workers.reserve(threads);
  try {
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) workers.emplace_back(run_tasks);
  } catch (const std::system_error&) {
    // Thread creation failed. The threads that are already running execute every task.
  }
  run_tasks();
  for (std::thread& worker : workers) worker.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace agriseg
