// Lanes that hold four int8. The left factor's lie between 0 and 127, and the right one's between
// -127 and 127. So two products fit 16 bits and AVX2's instruction cannot saturate, the left factor
// may be read as signed or unsigned, and every processor finds the same sums.
#pragma once

#include "cpu/elements.h"
#include "cpu/microkernel.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace ff {

constexpr int kLargestLevel = 127;

struct Quads : Singles {
  using Sum = Ints;

  static FF_INLINE Floats spread(const float* lane) { return Floats(Ints{} + load<int32_t>(lane)); }
  static FF_INLINE Ints add_product(Floats a, Floats b, Ints sum) {
#if defined(FF_AVX2) || defined(FF_AVX512)
    const Packed pairs = FF_X86(maddubs_epi16)(Packed(a), Packed(b));
    sum += Ints(FF_X86(madd_epi16)(pairs, FF_X86(set1_epi16)(1)));
    // The compiler would otherwise put the additions off, and run out of registers.
    asm("" : "+v"(sum));
    return sum;
#else
    using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
    const auto odd = [](Bits x) FF_LAMBDA { return Halves(x) >> 8; };
    const Bits pairs = Bits(odd(Bits(a)) * odd(Bits(b)) + odd(Bits(a) << 8) * odd(Bits(b) << 8));
    return sum + (Ints(pairs) >> 16) + (Ints(pairs << 16) >> 16);
#endif
  }
};

// The same in one instruction. It is written in assembly, so that the compiler cannot use it
// elsewhere in a library that must also run without it.
#if defined(FF_AVX512)
struct DotQuads : Quads {
  static bool supported() { return __builtin_cpu_supports("avx512vnni"); }
  static FF_INLINE Ints add_product(Floats a, Floats b, Ints sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#elif defined(__aarch64__) && FF_LANES == 4
struct DotQuads : Quads {
  static bool supported() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
  static FF_INLINE Ints add_product(Floats a, Floats b, Ints sum) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};
#else
struct DotQuads : Quads {
  static bool supported() { return false; }
};
#endif

// A row's value is low + step * level.
struct Levels {
  float low, step;
};

// They span the row's extremes. A row that is not finite gets a `low` of NaN.
FF_INLINE Levels levels_of(Row<Float32, true> row, int width) {
  const float first = row.read(0, 1)[0];
  Floats highest = splat(first), lowest_negated = -highest;
  Bits poison{};
  for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
    const Floats x = padded(row.read(column, count), count, first);
    highest = maximum(x, highest);
    lowest_negated = maximum(-x, lowest_negated);
    poison |= Bits(x - x);
  });
  const float low = lane_sum(Floats(poison)) - lane_max(lowest_negated);
  return {low, greater((lane_max(highest) - low) / kLargestLevel, 1e-30f)};
}

// Of each four vectors of the row, the first goes to the lowest byte of each lane.
FF_INLINE void quantise(Row<Float32, true> row, int width, Levels levels, float* lanes) {
  const float inverse = 1 / levels.step;
  const auto rounded = [&](int column, auto count) FF_LAMBDA {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const Floats level = (row.read(column, count) - levels.low) * inverse + 12582912.f;
    return Bits(level) & uint32_t(kLargestLevel);
  };
  int column = 0;
  for (; column + 4 * kLanes <= width; column += 4 * kLanes, lanes += kLanes) {
    Bits quads{};
    unrolled<4>([&](auto i) FF_LAMBDA { quads |= rounded(column + i * kLanes, Whole{}) << 8 * i; });
    store(lanes, quads);
  }
  if (column == width) return;
  Bits quads{};
  for (int shift = 0; column < width; column += kLanes, shift += 8)
    quads |= rounded(column, lesser(width - column, kLanes)) << shift;
  store(lanes, quads);
}

}  // namespace ff
