// Panels: fp32 rows padded with zeros to whole vectors, on which the matrix products work.
#pragma once

#include "cpu/simd.h"
#include "cpu/workers.h"

namespace ff {

struct Panel {
  float* data;
  int64_t stride;

  FF_INLINE float* row(int64_t index) const { return data + index * stride; }
  FF_INLINE Panel from(int64_t index, int column = 0) const {
    return {row(index) + column, stride};
  }
};

// An odd number of cache lines per row spreads a column over every set of the cache.
inline Panel make_panel(Scratch& scratch, int64_t rows, int width) {
  const int stride = (ceil_div(width, 16) | 1) * 16;
  return {scratch.take(rows * stride), stride};
}

void zero(Panel panel, int64_t rows, int width);
// Matrices go by reference: copying one just after its fields were written stalls the processor.
// With a `lead`, it prefetches that many bytes beyond what it reads.
void pack(const Matrix& source, int rows, int width, Panel target, int64_t lead = 0);
// The source itself if it already is a panel, else a packed copy in `spare`.
Panel view_or_pack(const Matrix& source, int rows, int width, Panel spare, int64_t lead = 0);
// target[column][row] = source[row][column]
void transpose(Panel source, int rows, int width, Panel target);
// Row r is multiplied by scales[r * scale_step].
void unpack(Panel source, int rows, int width, const float* scales, int scale_step,
            const Matrix& target);
// target += scale * source
void add_scaled(Panel source, int64_t rows, int width, float scale, Panel target);

}  // namespace ff
