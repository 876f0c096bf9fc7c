// Shares the backward pass among threads so that no two add to the same element, and every sum
// is taken in an order that depends only on the thread count.
#pragma once

#include "cpu/attention_tiles.h"

namespace ff {

// Teams work side by side. A team takes one problem per round, and its `splits` members each take
// some of that problem's query blocks.
class BackwardPlan {
 public:
  BackwardPlan(const Attention& call, const View& d_bias, int threads)
      : problems_(call.sequences * call.kv_heads), kv_heads_(call.kv_heads) {
    const bool over_batch = d_bias && !d_bias.batch_stride && call.batch > 1;
    const bool over_heads = d_bias && !d_bias.head_stride && call.kv_heads > 1;
    const bool over_queries = d_bias && !d_bias.row_stride && call.queries > 1;
    // A small broadcast bias is summed in a copy per member. A large one is never copied: the
    // problems that share a slice of it form one team.
    copies_bias = (over_batch || over_heads || over_queries) &&
                  d_bias.elements * threads <= greater(kSmallBiasFloats, call.q.elements);
    by_sequence_ = !copies_bias && over_heads && !over_batch;
    if (copies_bias) teams = lesser<int64_t>(problems_, threads);
    else if (over_batch) teams = over_heads ? 1 : call.kv_heads;
    else teams = over_heads ? call.batch : problems_;
    rounds = ceil_div(problems_, teams);
    const int most_splits =
        over_queries && !copies_bias ? 1 : ceil_div(call.max_queries, kQueryTile);
    splits = pieces_for(lesser(teams, busy_problems(call)), threads, most_splits);
  }

  int64_t teams, rounds;
  int splits;
  bool copies_bias;

  // Negative where the last round has nothing left for a team.
  int64_t problem(int64_t team, int64_t round) const {
    const int64_t index = by_sequence_ ? team * kv_heads_ + round : round * teams + team;
    return index < problems_ ? index : -1;
  }

 private:
  static constexpr int64_t kSmallBiasFloats = 1 << 18;

  const int64_t problems_, kv_heads_;
  bool by_sequence_;
};

}  // namespace ff
