// How softmax and layer norm spread rows over threads, and reduce along them.
//
// A thread holds kRuns runs of eight columns. Narrow rows share a block. A row too wide for one
// block's registers is not resident: each pass reads it again, a segment at a time.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/tuning.cuh"

namespace ff {

// A thread's share of a segment of a row.
using Slice = Run[kRuns];

template <DType T>
struct SliceLoad {
  RunLoad<T> runs[kRuns];

  FF_DEVICE void into(Slice& x) const {
    FF_UNROLL
    for (int run = 0; run < kRuns; ++run) runs[run].into(x[run]);
  }
};

struct RowPlan {
  int width, row_threads, block_rows;

  explicit RowPlan(int width) : width(width) {
    // Four threads share a group of dropout draws. Within a warp, shuffles need a power of two.
    const int wanted = ceil_div(width, kRuns * kRun);
    row_threads = lesser(round_up(wanted, 32), kMostRowThreads);
    while (row_threads > 4 && row_threads <= 32 && row_threads / 2 >= wanted) row_threads /= 2;
    block_rows = greater(kRowBlockThreads / row_threads, 1);
  }

  FF_INLINE int threads() const { return block_rows * row_threads; }
  FF_INLINE int segment() const { return row_threads * kRuns * kRun; }
  bool resident() const { return width <= segment(); }
  // One float a warp for reductions.
  static constexpr int kReductionBytes = kMostRowThreads / 32 * 4;

  FF_DEVICE int slot() const { return threadIdx.x / row_threads; }
  FF_DEVICE int member() const { return threadIdx.x % row_threads; }
  FF_DEVICE int column(int first, int run) const {
    return first + (run * row_threads + member()) * kRun;
  }

  // Every thread of the block must call these.
  template <class Combine>
  FF_DEVICE float reduce(float x, Combine combine) const {
    for (int distance = lesser(row_threads, 32) / 2; distance > 0; distance /= 2)
      x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
    if (row_threads <= 32) return x;
    const int warps = row_threads / 32;
    float* results = reinterpret_cast<float*>(shared_memory()) + slot() * warps;
    if (threadIdx.x % 32 == 0) results[member() / 32] = x;
    __syncthreads();  // every warp's result is in place
    x = results[0];
    for (int warp = 1; warp < warps; ++warp) x = combine(x, results[warp]);
    __syncthreads();  // before the next reduction overwrites them
    return x;
  }
  FF_DEVICE float sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  FF_DEVICE float max(float x) const {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }

  // Calls body(the segment's first column).
  template <bool Resident, class Body>
  FF_DEVICE void for_each_segment(Body body) const {
    if constexpr (Resident) body(0);
    else
      for (int first = 0; first < width; first += segment()) body(first);
  }

  // Calls body(run, index in the run, column).
  template <class Body>
  FF_DEVICE void for_each_element(int first, Body body) const {
    FF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      FF_UNROLL
      for (int i = 0; i < kRun; ++i) body(run, i, column(first, run) + i);
    }
  }

  // Only columns below `limit` are touched, so a thread with no row passes 0.
  template <DType T>
  FF_DEVICE SliceLoad<T> fetch(const Matrix& row, int first, int limit) const {
    return {{{row, column(first, 0), limit}, {row, column(first, 1), limit}}};
  }
  FF_DEVICE void read_any(const Matrix& row, int first, int limit, Slice& x) const {
    FF_UNROLL
    for (int run = 0; run < kRuns; ++run) read_any_run(row, column(first, run), limit, x[run]);
  }
  template <DType T>
  FF_DEVICE void write(const Matrix& row, int first, int limit, const Slice& x) const {
    FF_UNROLL
    for (int run = 0; run < kRuns; ++run) write_run<T>(row, column(first, run), limit, x[run]);
  }

  // Four neighbours each make one draw, and each takes one word of all four. The product is
  // rounded, so that softmax's gradient can cancel it exactly.
  FF_DEVICE void drop(const Dropout& dropout, int64_t row, int first, Slice& x) const {
    if (!dropout) return;
    const int quarter = threadIdx.x % 4;
    FF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      uint32_t bits = keep_bits(dropout, row, column(first, run) / kRun) << 8 * quarter;
      bits |= __shfl_xor_sync(kWholeWarp, bits, 1);
      bits |= __shfl_xor_sync(kWholeWarp, bits, 2);
      FF_UNROLL
      for (int i = 0; i < kRun; ++i)
        x[run][i] = __fmul_rn(x[run][i],
                              bits >> (i / 2 * 8 + 2 * quarter + i % 2) & 1 ? dropout.gain : 0.f);
    }
  }
};

}  // namespace ff
