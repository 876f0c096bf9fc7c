// Panels whose lanes each hold two bf16, for AVX512-BF16's dot product. Its two instructions are
// written in assembly, so that the compiler cannot use them elsewhere in a library that must also
// run without them.
#pragma once

#include "cpu/microkernel.h"

#ifdef FF_AVX512
#define FF_PAIRS
namespace ff {

struct Pairs : Singles {
  static FF_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// The 32 roundings of `low` followed by `high`.
FF_INLINE __m512i round_both(Floats low, Floats high) {
  __m512i rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(low), "v"(high));
  return rounded;
}

// Pairs neighbouring columns. An odd last one is paired with zero.
inline Panel pair_columns(const float* data, int64_t stride, int rows, int width,
                          Scratch& scratch) {
  const Panel pairs = make_panel(scratch, rows, ceil_div(width, 2));
  for (int column = 0; column < width; column += 2 * kLanes) {
    const uint32_t used = ~0u >> greater(column + 2 * kLanes - width, 0);
    for (int r = 0; r < rows; ++r) {
      const float* source = data + r * stride + column;
      store(pairs.row(r) + column / 2,
            round_both(_mm512_maskz_loadu_ps(used, source),
                       _mm512_maskz_loadu_ps(used >> kLanes, source + kLanes)));
    }
  }
  return pairs;
}

// Pairs neighbouring rows. An odd last one is paired with zeros.
inline Panel pair_rows(const float* data, int64_t stride, int rows, int width, Panel pairs) {
  const Ints order = from_lanes([](int lane) { return lane | (lane + kLanes) << 16; });
  for (int r = 0; r < rows; r += 2) {
    const float* even = data + r * stride;
    for (int column = 0; column < width; column += kLanes) {
      const Floats odd = r + 1 < rows ? load(even + stride + column) : Floats{};
      store(pairs.row(r / 2) + column,
            _mm512_permutexvar_epi16(__m512i(order), round_both(load(even + column), odd)));
    }
  }
  return pairs;
}

}  // namespace ff
#elif defined(FF_PAIRS)
#include FF_PAIRS  // the tests' stand-in, for processors without the instructions
#endif
