// Threads, and the memory that each works in.
#pragma once

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "cpu/simd.h"

// torch's threads are libgomp's. For a pragma, clang would bring in a second runtime, whose threads
// would compete with them.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_thread_num();
}

namespace ff {

// Part `index` of `count` near-equal parts of [0, total).
struct Share {
  int64_t begin, end;
  Share(int64_t total, int64_t index, int64_t count)
      : begin(total * index / count), end(total * (index + 1) / count) {}
};

// Runs task(0), ..., task(count - 1) on torch's OpenMP threads. Each starts on its own share, the
// one that torch's kernels tend to leave in its cache, and then helps the others. So a result
// must not depend on which thread runs a task. Subnormal results become zero.
template <class Task>
void parallel_for(int64_t count, int threads, Task task) {
  if (threads == 1 || count == 1) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Cursor> cursors(threads);
  std::exception_ptr failure;
  std::atomic_flag failed;
  auto work = [&] {
    const int thread = omp_get_thread_num();
    [[maybe_unused]] const FlushSubnormals flush;
    try {
      for (int offset = 0; offset < threads; ++offset) {
        const int owner = (thread + offset) % threads;
        const Share share(count, owner, threads);
        std::atomic<int64_t>& taken = cursors[owner].taken;
        for (int64_t index;
             share.begin + taken < share.end && (index = share.begin + taken++) < share.end;)
          task(index);
      }
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  GOMP_parallel([](void* body) { (*static_cast<decltype(work)*>(body))(); }, &work, threads, 0);
  if (failure) std::rethrow_exception(failure);
}

// Uninitialised floats that last as long as this object. They come from a block that the thread
// keeps between calls; what does not fit there goes to the heap and is given back.
class Scratch {
 public:
  Scratch() : block_(thread_block()), start_(block_.used) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { block_.used = start_; }

  float* take(int64_t count) {
    count = round_up(count, kLineFloats);
    if (block_.used + count > kBlockFloats) return large_.emplace_back(allocate(count)).get();
    block_.used += count;
    return block_.floats.get() + block_.used - count;
  }

 private:
  static constexpr int kLineFloats = 16;
  static constexpr int64_t kBlockFloats = 1 << 19;

  struct Free {
    void operator()(float* floats) const { std::free(floats); }
  };
  using Buffer = std::unique_ptr<float, Free>;

  static Buffer allocate(int64_t count) {
    Buffer buffer(static_cast<float*>(std::aligned_alloc(4 * kLineFloats, 4 * count)));
    if (!buffer) throw std::bad_alloc();
    return buffer;
  }

  struct Block {
    Buffer floats = allocate(kBlockFloats);
    int64_t used = 0;
  };

  static Block& thread_block() {
    static thread_local Block block;
    return block;
  }

  Block& block_;
  const int64_t start_;
  std::vector<Buffer> large_;
};

}  // namespace ff
