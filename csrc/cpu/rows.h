// Shares the rows of a kernel that is bound by memory among threads.
#pragma once

#include "cpu/tuning.h"
#include "cpu/workers.h"

namespace ff {

inline int threads_for_rows(int64_t rows, int width, Launch launch) {
  return rows * width < kParallelElements ? 1 : lesser<int64_t>(rows, launch.workers);
}

// Calls body(some rows) until all are done.
template <class Body>
void share_rows(int64_t rows, int width, Launch launch, Body body) {
  const int threads = threads_for_rows(rows, width, launch);
  parallel_for(threads, threads, [&](int64_t task) { body(Share(rows, task, threads)); });
}

}  // namespace ff
