// What attention and softmax do to rows of scores, held in a panel.
#pragma once

#include "common/sequence.h"
#include "cpu/elements.h"
#include "cpu/panel.h"
#include "cpu/vector_math.h"

namespace ff {

// `slopes` receives the derivative, unless it is null.
inline void apply_softcap(Panel scores, int rows, int width, float softcap, Panel slopes) {
  const float inverse = 1.f / softcap;
  for (int r = 0; r < rows; ++r) {
    for (int column = 0; column < width; column += kLanes) {
      const Floats squashed = tanh(load(scores.row(r) + column) * inverse);
      store(scores.row(r) + column, squashed * softcap);
      if (slopes.data) store(slopes.row(r) + column, 1.f - squashed * squashed);
    }
  }
}

inline void add_bias(Panel scores, int rows, int width, Matrix bias) {
  with_element(bias.dtype, [&]<class Element>(Element) FF_LAMBDA {
    for (int r = 0; r < rows; ++r) {
      const Row<Element> source(bias, r);
      float* row = scores.row(r);
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        store(row + column, load(row + column) + source.read(column, count));
      });
    }
  });
}

inline void apply_mask(Panel scores, int rows, int width, Matrix mask) {
  for (int r = 0; r < rows; ++r) {
    const Row<HiddenWhereFalse> source(mask, r);
    float* row = scores.row(r);
    for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
      store(row + column, source.read(column, count) ? splat(kHidden) : load(row + column));
    });
  }
}

// row[i] -= slope * |first_distance + i|
FF_INLINE void add_alibi(float* row, int width, float slope, int first_distance) {
  for (int column = 0; column < width; column += kLanes) {
    const Ints distance = lane_index() + (first_distance + column);
    const Floats size = __builtin_convertvector(distance < 0 ? -distance : distance, Floats);
    store(row + column, multiply_add(size, splat(-slope), load(row + column)));
  }
}

// Hides all but `visible`, up to the end of the row's last vector.
FF_INLINE void hide_outside(float* row, int width, Span visible) {
  const auto hide = [&](int column) FF_LAMBDA {
    const Ints key = lane_index() + column;
    store(row + column,
          (key >= visible.begin) & (key < visible.end) ? load(row + column) : splat(kHidden));
  };
  int column = 0;
  for (; column < lesser(visible.begin, width); column += kLanes) hide(column);
  for (column = greater(column, visible.end / kLanes * kLanes); column < width; column += kLanes)
    hide(column);
}

// NaN is passed over here, and reaches the result through exp.
FF_INLINE float row_maximum(const float* row, int width, float at_least) {
  Floats even = splat(at_least), odd = even;
  int column = 0;
  for (; column + kLanes < width; column += 2 * kLanes) {
    even = maximum(load(row + column), even);
    odd = maximum(load(row + column + kLanes), odd);
  }
  if (column < width) even = maximum(load(row + column), even);
  return lane_max(maximum(even, odd));
}

// What to subtract before exp. A row with nothing visible must not compute inf - inf.
FF_INLINE float shift_for(float row_max) { return row_max == kHidden ? 0.f : row_max; }

FF_INLINE float inverse_or_zero(float sum) { return sum == 0.f ? 0.f : 1.f / sum; }

// row = exp(row - shift); returns lanes that add up to the row's sum.
template <class Prefetch>
FF_INLINE Floats exponentiate(float* row, int width, float shift, Prefetch prefetch) {
  return sum_over(round_up(width, kLanes), [&](int column, auto) FF_LAMBDA {
    prefetch(column);
    const Floats weights = exp_nonpositive(load(row + column) - shift);
    store(row + column, weights);
    return weights;
  });
}

}  // namespace ff
