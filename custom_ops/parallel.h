// Runs independent tasks on several threads. TensorFlow's C API exposes no thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace agriseg {

// Returns `requested` if positive, else TF_NUM_INTRAOP_THREADS if set, else the size of the CPU affinity
// mask.
int GetThreadCount(int requested);

// Calls task(0) ... task(count - 1) on at most `threads` threads, including the caller's, and returns when
// all have finished. If tasks throw, rethrows the exception with the lowest task index.
void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace agriseg
