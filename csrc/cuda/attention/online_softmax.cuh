// The forward pass between its two products, and after the last.
#pragma once

#include "cuda/attention/dropout.cuh"

namespace ff {

// Below every logit and yet finite, so that a row with nothing visible never computes inf - inf.
constexpr float kNoMaximum = -FLT_MAX;

// Adds the sink, and returns what to multiply the row's values by. `record` writes the statistics.
FF_DEVICE float finish_row(const Attention& call, RowState row, int head, int64_t id, bool record) {
  const float sink = call.sinks ? in_global(call.sinks)[head] * kLogitUnit : kHidden;
  const float max = fmaxf(row.max, sink), share = weight_of(row.max, max);
  const float total = row.sum * share + weight_of(sink, max);
  const float inverse = total == 0.f ? 0.f : share * fast_inverse(total);
  if (record) {
    in_global(call.row_max)[id] = row.max;
    in_global(call.inverse_sum)[id] = inverse;
    if (call.lse) in_global(call.lse)[id] = fmaxf(max * (1 / kLogitUnit), -FLT_MAX) + __logf(total);
  }
  return inverse * call.dropout.gain;
}

// The tile of `Rows` rows that starts at `first_row`, and the keys that it may see.
template <int Rows>
FF_DEVICE Work query_tile(const Attention& call, int index, Span heads, int first_row) {
  const Sequence sequence = sequence_at(call, index);
  const int kv_head = heads.begin / unsigned(call.heads / call.kv_heads);
  const Span queries{first_row / heads.size(),
                     lesser(ceil_div(first_row + Rows, heads.size()), sequence.queries)};
  const Span keys = sequence.keys_of_any(queries);
  return {
      sequence,  heads,
      queries,   keys.empty() ? Span{} : keys,
      index,     kv_head,
      first_row, {key_row(call.k, sequence, kv_head, 0), key_row(call.v, sequence, kv_head, 0)}};
}

template <Layout Order, int Rows>
class OnlineSoftmax {
 public:
  static constexpr int kRows = Rows / 8;
  // What the last step's new maxima scale the earlier values by.
  float corrections[kRows];

  FF_DEVICE OnlineSoftmax() {
    unrolled<kRows>([&](int r) { rows_[r] = {kNoMaximum, 0.f}; });
  }

  // Turns a tile's products into unnormalised weights.
  template <bool Plain, int Keys>
  FF_DEVICE void step(const ScorePosition<Order>& position, Scores<Order, Rows, Keys>& scores) {
    scores.template make_logits<Plain>(position);
    unrolled<kRows>([&](int r) {
      float max = rows_[r].max;
      unrolled<Keys / 4>([&](int c) { max = fmaxf(max, scores.x[r][c]); });
      max = quad_max(max);
      corrections[r] = weight_of(rows_[r].max, max);
      rows_[r] = {max, rows_[r].sum * corrections[r]};
    });
    scores.each([&](float& x, int r, int c) {
      // One instruction less, for a maximum that no bias has brought near overflow.
      x = Plain ? fast_exp2(fmaf(x, 2.f, -2.f * rows_[r].max)) : weight_of(x, rows_[r].max);
      // In pairs, since ptxas puts off a long chain of additions, and spills to keep its terms.
      if (c % 2) rows_[r].sum += scores.x[r][c - 1] + x;
    });
    if (Plain || !position.call.dropout) return;
    draw_dropout(position, scores,
                 [&](int r, int c, bool kept) { scores.x[r][c] = kept ? scores.x[r][c] : 0.f; });
  }

  // Writes the output and the statistics.
  template <DType T, int Size>
  FF_DEVICE void finish(const ScorePosition<Order>& position, Sums<Rows, Size>& values) const {
    const Attention& call = position.call;
    const Sequence& sequence = position.work.sequence;
    float factors[kRows];
    unrolled<kRows>([&](int r) {
      factors[r] = finish_row(call, whole_row(r), position.head(r), position.row_id(r),
                              position.query(r) < sequence.queries && lane_column() == 0);
    });
    values.scale_rows(factors);
    values.template store<T>(call.value_dim, [&](int r) {
      uint16_t* const row = query_row(call.out, sequence, position.head(r), position.query(r));
      return position.query(r) < sequence.queries ? row : nullptr;
    });
  }

  // Leaves one split's share for `merge_splits`.
  template <int Size>
  FF_DEVICE void write_split(const ScorePosition<Order>& position, const Sums<Rows, Size>& values,
                             const ForwardPlan& plan, int split) const {
    const int width = position.call.value_dim;
    unrolled<kRows>([&](int r) {
      const RowState state = whole_row(r);
      if (position.query(r) >= position.work.sequence.queries) return;
      const int64_t index = split * count_rows(position.call) + position.row_id(r);
      if (lane_column() == 0) in_global(plan.split_states)[index] = state;
      float* const row = in_global(plan.split_values) + index * width + lane_column();
      unrolled<Size / 8>([&](int pair) {
        if (8 * pair < width)
          *reinterpret_cast<float2*>(row + 8 * pair) = {values.x[r][2 * pair],
                                                        values.x[r][2 * pair + 1]};
      });
    });
  }

 private:
  FF_DEVICE RowState whole_row(int r) const { return {rows_[r].max, quad_sum(rows_[r].sum)}; }

  RowState rows_[kRows];  // a sum is of this lane's keys only
};

}  // namespace ff
