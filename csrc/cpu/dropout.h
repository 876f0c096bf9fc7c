// Dropout's multipliers for a stretch of one row.
#pragma once

#include "common/philox.h"
#include "common/sequence.h"
#include "cpu/simd.h"

namespace ff {

// A counter per 64-bit lane. Only the low halves matter.
using Counters = uint64_t __attribute__((vector_size(4 * kLanes)));

struct VectorProduct {
  FF_INLINE void operator()(Counters a, uint32_t b, Counters& high, Counters& low) const {
#ifdef FF_X86
    low = Counters(FF_X86(mul_epu32)(Packed(a), Packed(Counters{} + b)));
#else
    low = (a & 0xffffffffu) * b;
#endif
    const Floats halves = Floats(low);
    high = Counters(shuffle(halves, halves, [](int lane) { return lane ^ 1; }));
  }
};

// A lane for each of the two 16-bit draws in a word.
FF_INLINE Ints split_draws(Counters words) {
#if defined(FF_AVX2) || defined(FF_AVX512)
  // In pshufb's control, a byte with its top bit set selects zero.
  const Bits control =
      from_lanes<Bits>([](int i) { return 0x80800100u + 0x202u * (i % 4 / 2 * 4 + i % 2); });
  return Ints(FF_X86(shuffle_epi8)(Packed(words), Packed(control)));
#else
  return Ints((words & 0xffffu) | (words & 0xffff0000u) << 16);
#endif
}

constexpr int kDrawnColumns = greater(kDropoutGroup, 4 * kLanes);

// Floats that `draw_multipliers` needs for a span of `width` columns.
constexpr int64_t multiplier_floats(int64_t width) { return width + 2 * kDrawnColumns; }

// Returns the multiplier, 0 or the gain, of each column of the span, starting with the first.
FF_INLINE const float* draw_multipliers(const Dropout& dropout, int64_t row, Span columns,
                                        float* buffer) {
  constexpr int kCounters = kLanes / 2, kPiece = lesser(kLanes, 8);
  const uint64_t seed = *dropout.seed;
  const Ints threshold = Ints{} + dropout.threshold;
  const Ints gain = Ints(splat(dropout.gain));
  const int first = columns.begin / kDropoutGroup * kDropoutGroup;
  const unsigned counters = round_up(columns.end - first, kDropoutGroup) / 8;
  Counters counter = from_lanes<Counters, kCounters>([](int i) { return uint64_t(i); }) + first / 8;
  for (unsigned done = 0; done < counters; done += kCounters, counter += kCounters) {
    Counters words[4];
    draw_words(seed, row, counter, words, VectorProduct{});
    float* group = buffer + done / 4 * kDropoutGroup + done % 4 * 2;
    unrolled<4>([&](auto word) FF_LAMBDA {
      const Ints kept = ~(threshold > split_draws(words[word])) & gain;
      for (int piece = 0; piece < kLanes / kPiece; ++piece)
        std::memcpy(group + piece * kDropoutGroup + 8 * word,
                    reinterpret_cast<const char*>(&kept) + 4 * kPiece * piece, 4 * kPiece);
    });
  }
  return buffer + columns.begin - first;
}

}  // namespace ff
