// Which of a warp's scores dropout keeps. common/philox.h has the layout of the draws.
#pragma once

#include "cuda/attention/scores.cuh"

namespace ff {

// Calls use(i, j, whether the score of the lane's query i and key j is kept). The threshold must
// be above zero.
template <Layout Order, int Rows, int Columns, class Use>
FF_DEVICE void draw_dropout(const ScorePosition<Order>& position,
                            const Scores<Order, Rows, Columns>& scores, Use use) {
  const Dropout& dropout = position.call.dropout;
  const uint64_t seed = *in_global(dropout.seed);
  // A word's high half is compared where it lies.
  const uint32_t highest_dropped = (uint32_t(dropout.threshold) << 16) - 1;
  const auto use_halves = [&](int i, int j, uint32_t word) {
    use(i, j, word << 16 > highest_dropped);
    use(i, j + 1, word > highest_dropped);
  };
  uint32_t words[4];

  if constexpr (Order != Layout::kKeyRows) {
    // A draw is exactly a lane's eight of 32 keys.
    unrolled<Rows / 8>([&](int i) {
      const int64_t id = position.row_id(i);
      unrolled<Columns / kDropoutGroup>([&](int group) {
        draw_words(seed, id, uint32_t(position.first_key / 8 + 4 * group + lane_id() % 4), words);
        unrolled<4>([&](int w) { use_halves(i, 8 * group + 2 * w, words[w]); });
      });
    });
  } else {
    // The warp's 16 keys are two words of a draw, and the lanes of an even and an odd key want one
    // half of each. So those lanes draw for one of their two queries each, and trade halves.
    static_assert(Rows == 16);
    const bool odd = lane_row() % 2, later_words = position.first_key % kDropoutGroup;
    const uint32_t counter = position.first_key / kDropoutGroup * 4 + lane_row() / 2;
    const uint32_t own_halves = odd ? 0x7632 : 0x5410, other_halves = odd ? 0x5410 : 0x7632;
    const int64_t id = position.row_id(0) + odd;
    unrolled<Columns / 8>([&](int pair) {
      draw_words(seed, id + 8 * pair, counter, words);
      const uint32_t first = later_words ? words[2] : words[0];
      const uint32_t second = later_words ? words[3] : words[1];
      const uint32_t own = __byte_perm(first, second, own_halves);
      const uint32_t traded =
          __shfl_xor_sync(kWholeWarp, __byte_perm(first, second, other_halves), 4);
      use_halves(2 * pair, 0, odd ? traded : own);
      use_halves(2 * pair + 1, 0, odd ? own : traded);
    });
  }
}

}  // namespace ff
