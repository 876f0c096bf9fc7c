// Short sequences and decoding wait on memory, and their strided rows defeat the hardware's
// prefetcher. Rows that will be needed are queued here, and the matrix products ask for a few
// between register tiles, so that fetching overlaps arithmetic.
#pragma once

#include "common/params.h"

namespace ff {

// Asks for what lies `lead` bytes beyond an address that is being read.
FF_INLINE void prefetch_beyond(const void* address, int64_t lead) {
  if (lead) __builtin_prefetch(static_cast<const char*>(address) + lead, 0, 2);
}

class Prefetcher {
 public:
  // A product with few rows hardly computes, and a burst from the queue would stall it. With a
  // lead, it asks for one later line with each line of its right factor that it reads.
  int64_t lead = 0;

  // This is only a hint, so what does not fit in the queue is dropped.
  FF_INLINE void queue(const Matrix& matrix, int rows, int width) {
    if (!matrix || matrix.column_stride != 1 || rows <= 0 || last_ - first_ == kCapacity) return;
    const int size = size_of(matrix.dtype);
    regions_[last_++ % kCapacity] = {matrix.data, matrix.row_stride * size,
                                     matrix.row_stride ? rows : 1, width * size};
  }

  FF_INLINE void issue(int bytes) {
    if (first_ == last_) return;
    for (credit_ += bytes; credit_ > 0 && first_ != last_;) {
      Region& region = regions_[first_ % kCapacity];
      const int rows = region.rows, width = region.bytes;
      const char* row = region.row;
      int done = 0, credit = credit_;
      for (; credit > 0 && done < rows; ++done, row += region.stride, credit -= width)
        for (int offset = 0; offset < width; offset += kLineBytes)
          __builtin_prefetch(row + offset, 0, 2);
      region.row = row;
      region.rows = rows - done;
      credit_ = credit;
      first_ += done == rows;
    }
    credit_ = lesser(credit_, 0);
  }

 private:
  static constexpr unsigned kCapacity = 32;
  static constexpr int kLineBytes = 64;

  struct Region {
    const char* row;
    int64_t stride;
    int rows, bytes;
  };

  Region regions_[kCapacity];
  unsigned first_ = 0, last_ = 0;
  int credit_ = 0;  // negative after a row longer than was asked for
};

}  // namespace ff
