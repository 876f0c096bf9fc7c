// exp and tanh on vectors. The coefficients are minimax fits on [-1/2, 1/2].
#pragma once

#include "cpu/simd.h"

namespace ff {

template <class... Rest>
FF_INLINE Floats horner(Floats x, float highest, Rest... rest) {
  Floats sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

// e^x = power * 2^fraction. Below -88 the power is exactly 0; NaN comes out in the fraction.
struct Exponent {
  Floats power, fraction;
};

FF_INLINE Exponent split_exponent(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with fp32's bias, in the low bits.
  constexpr float kRounder = 12582912.f + 127.f;
  const Floats base2 = maximum(splat(-127.f), x * 1.44269504f);
  const Floats rounded = base2 + kRounder;
  return {Floats(Bits(rounded) << 23), base2 - (rounded - kRounder)};
}

// For x <= 0. Exact at 0 and at -inf.
FF_INLINE Floats exp_nonpositive(Floats x) {
  const auto [power, fraction] = split_exponent(x);
  return power * horner(fraction, 1.326472727e-3f, 9.671512768e-3f, 5.550733744e-2f,
                        2.402224208e-1f, 6.931469776e-1f, 1.f);
}

// Through e^x - 1, so that small arguments keep their relative precision.
FF_INLINE Floats tanh(Floats x) {
  const Bits sign = Bits(x) & 0x80000000u;
  const auto [power, fraction] = split_exponent(Floats(Bits(x) ^ sign) * -2.f);
  const Floats excess =
      fraction * horner(fraction, 1.540351272e-4f, 1.339073559e-3f, 9.618237494e-3f,
                        5.550357433e-2f, 2.402264979e-1f, 6.931471879e-1f);
  const Floats expm1 = multiply_add(power, excess, power - 1.f);
  return Floats(Bits(-expm1 / (expm1 + 2.f)) ^ sign);
}

}  // namespace ff
