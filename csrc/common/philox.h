// Philox4x32-7 (Salmon et al. 2011), and the layout that kernels/dropout.py describes.
#pragma once

#include "common/params.h"

namespace ff {

constexpr int kPhiloxRounds = 7;
// Four consecutive counters serve this many columns.
constexpr int kDropoutGroup = 32;

struct WideProduct {
  FF_INLINE void operator()(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) const {
    const uint64_t product = uint64_t(a) * b;
    high = uint32_t(product >> 32);
    low = uint32_t(product);
  }
};

// Word w of counter c holds columns 32 * (c / 4) + 8 * w + 2 * (c % 4) and, in its high half, the
// next one. `Word` may be a vector of counters.
template <class Word, class Multiply = WideProduct>
FF_INLINE void draw_words(uint64_t seed, int64_t row, Word counter, Word (&words)[4],
                          Multiply multiply = {}) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  words[0] = counter;
  words[1] = Word{} + uint32_t(row);
  words[2] = Word{} + uint32_t(row >> 32);
  words[3] = Word{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int round = 0; round < kPhiloxRounds; ++round) {
    Word high0, low0, high2, low2;
    multiply(words[0], 0xD2511F53u, high0, low0);
    multiply(words[2], 0xCD9E8D57u, high2, low2);
    words[0] = high2 ^ (words[1] ^ key0);
    words[1] = low2;
    words[2] = high0 ^ (words[3] ^ key1);
    words[3] = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

}  // namespace ff
