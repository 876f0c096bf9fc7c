// Activations on vectors, each with its derivative. The compiler drops whichever goes unused.
#pragma once

#include "cpu/vector_math.h"

namespace ff {

struct Activated {
  Floats value, slope;
};

FF_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }

// x * sigmoid(y), where `rise` is the derivative of y by x.
FF_INLINE Activated gated_by_sigmoid(Floats x, Floats y, Floats rise) {
  const Floats small = exp_nonpositive(-magnitude(y)), upper = 1.f / (1.f + small);
  const Floats lower = small * upper, sigmoid = y < 0.f ? lower : upper;
  return {x * sigmoid, multiply_add(x * rise, lower * upper, sigmoid)};
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
FF_INLINE Activated gelu(Floats x) {
  const Floats t = 1.f / multiply_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1.f));
  const Floats bell = exp_nonpositive(x * x * -.5f);
  const Floats tail =
      bell * t *
      horner(t, 0.5307027145f, -0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f);
  const Floats share = x < 0.f ? tail : 1.f - tail;
  return {x * share, multiply_add(x * 0.39894228f, bell, share)};
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
FF_INLINE Activated gelu_tanh(Floats x) {
  constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
  const Floats square = x * x;
  return gated_by_sigmoid(x, x * horner(square, kCubic, kLinear),
                          horner(square, 3 * kCubic, kLinear));
}

// Calls body(the activation as a function of a vector).
template <class Body>
FF_INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kNone:
      return body([](Floats x) FF_LAMBDA { return Activated{x, splat(1.f)}; });
    case Activation::kRelu:
      return body([](Floats x) FF_LAMBDA {
        return Activated{maximum(Floats{}, x), x > 0.f ? splat(1.f) : Floats{}};
      });
    case Activation::kGelu:
      return body([](Floats x) FF_LAMBDA { return gelu(x); });
    case Activation::kGeluTanh:
      return body([](Floats x) FF_LAMBDA { return gelu_tanh(x); });
    case Activation::kSilu:
      return body([](Floats x) FF_LAMBDA { return gated_by_sigmoid(x, x, splat(1.f)); });
  }
}

}  // namespace ff
