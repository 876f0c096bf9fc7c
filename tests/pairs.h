// What csrc/cpu/pairs.h does with AVX512-BF16, in plain C++, so that any processor can test the
// kernels that multiply pairs of bf16.
#pragma once

#include "cpu/elements.h"

namespace ff {

struct Pairs : Singles {
  static FF_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
    sum += Floats(Bits(a) & 0xffff0000u) * Floats(Bits(b) & 0xffff0000u);
    return sum + Floats(Bits(a) << 16) * Floats(Bits(b) << 16);
  }
};

FF_INLINE Bits paired(Floats first, Floats second) {
  return zero_extend(BFloat16::narrow(first)) | zero_extend(BFloat16::narrow(second)) << 16;
}

inline Panel pair_columns(const float* data, int64_t stride, int rows, int width,
                          Scratch& scratch) {
  const Panel pairs = make_panel(scratch, rows, ceil_div(width, 2));
  for (int r = 0; r < rows; ++r) {
    for (int column = 0; column < width; column += 2 * kLanes) {
      Floats halves[2] = {};
      for (int i = 0; i < lesser(2 * kLanes, width - column); ++i)
        halves[i % 2][i / 2] = data[r * stride + column + i];
      store(pairs.row(r) + column / 2, paired(halves[0], halves[1]));
    }
  }
  return pairs;
}

inline Panel pair_rows(const float* data, int64_t stride, int rows, int width, Panel pairs) {
  for (int r = 0; r < rows; r += 2) {
    for (int column = 0; column < width; column += kLanes) {
      const float* even = data + r * stride + column;
      store(pairs.row(r / 2) + column,
            paired(load(even), r + 1 < rows ? load(even + stride) : Floats{}));
    }
  }
  return pairs;
}

}  // namespace ff
