// The backward pass between its products. Scores are transposed: a warp has 16 keys as its rows.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/queries.cuh"

namespace ff {

using KeyPosition = ScorePosition<Layout::kKeyRows>;

// The tile of `Keys` keys that starts at `first_key`, and the queries that may see it.
template <int Keys>
FF_DEVICE Work key_tile(const Attention& call, const AttentionGradients& gradients,
                        const BackwardPlan& plan, int index, int kv_head, int first_key) {
  const Sequence sequence = sequence_at(call, index);
  const int group = call.heads / call.kv_heads;
  const Span keys{first_key, first_key + Keys}, present = keys.within({0, sequence.keys});
  const Span heads{kv_head * group, (kv_head + 1) * group},
      queries = sequence.queries_of_any(present);
  return {sequence,
          heads,
          present.empty() || queries.empty() ? Span{} : queries,
          keys,
          index,
          kv_head,
          0,
          {query_row(call.q, sequence, 0, 0), query_row(gradients.d_out, sequence, 0, 0)},
          padded_row(call, plan, sequence, index, 0, 0)};
}

// Keys past a sequence's `key_lengths` have gradients too: zeros.
FF_DEVICE int keys_with_gradients(const Attention& call, const Sequence& sequence) {
  return call.key_lengths ? call.keys : sequence.keys;
}

// Writes a warp's 16 rows of d_k and d_v. The factors that all their terms share are applied here.
template <DType T, int Size>
FF_DEVICE void write_key_gradients(const Attention& call, const AttentionGradients& gradients,
                                   const Work& work, int key, Sums<16, Size>& d_k,
                                   Sums<16, Size>& d_v) {
  const auto write = [&](Sums<16, Size>& sums, float factor, const View& view) {
    sums.scale(factor);
    sums.template store<T>(key_row(view, work.sequence, work.kv_head, key), view.row_stride,
                           keys_with_gradients(call, work.sequence) - key, view.width);
  };
  write(d_k, call.scale, gradients.d_k);
  write(d_v, call.dropout.gain, gradients.d_v);
}

template <int Queries>
struct ScoreGradients {
  Scores<Layout::kKeyRows, 16, Queries> weights;  // k . q at first
  Sums<16, Queries> d_scores;                     // v . d_out at first

  // Needs no product, and so can run during one.
  template <bool Plain>
  FF_DEVICE void draw(const KeyPosition& position) {
    if (Plain || !position.call.dropout) return;
    kept_ = 0;
    draw_dropout(position, weights,
                 [&](int c, int r, bool kept) { kept_ |= kept ? bit(r, c) : 0; });
  }

  // From logits.
  FF_DEVICE void find_weights(const RowTerms* terms) {
    weights.each([&](float& x, int, int c) {
      const RowTerms& row = of_column(terms, c);
      x = fast_exp2(fmaf(x - row.max, 2.f, row.log_inverse));
    });
  }

  // Leaves the gradients of the capped scores, and returns the weights that dropout keeps.
  template <DType T, bool Plain>
  FF_DEVICE Factor<16, Queries> differentiate(const KeyPosition& position, const RowTerms* terms,
                                              const View& d_bias) {
    drop<Plain>(position, d_scores);
    d_scores.each([&](float& x, int r, int c) {
      const RowTerms& row = of_column(terms, c);
      x = weights.x[r][c] * fmaf(x, row.gain, -row.delta);
    });
    d_scores.pin();  // before the weights change, or both versions need registers
    drop<Plain>(position, weights);
    auto kept_weights = weights.template narrowed<T>();
    kept_weights.pin();
    if (!Plain && d_bias) add_to_bias(position, d_bias);
    return kept_weights;
  }

  // Takes k . q again. Keeping the cap's slopes would cost every other call the registers.
  FF_DEVICE void through_softcap(const Attention& call, Sums<16, Queries>& products) {
    products.each([&](float& x, int r, int c) {
      const float share = fast_tanh(x * call.scale * fast_inverse(call.softcap));
      d_scores.x[r][c] *= fmaf(-share, share, 1.f);
    });
  }

 private:
  static_assert(Queries <= 64);
  static FF_DEVICE uint32_t bit(int r, int c) { return 1u << (2 * c + r); }

  template <bool Plain>
  FF_DEVICE void drop(const KeyPosition& position, Sums<16, Queries>& sums) const {
    if (Plain || !position.call.dropout) return;
    sums.each([&](float& x, int r, int c) { x = kept_ & bit(r, c) ? x : 0.f; });
  }

  static FF_DEVICE const RowTerms& of_column(const RowTerms* terms, int c) {
    return terms[lane_column() + column_step(c)];
  }

  FF_DEVICE void add_to_bias(const KeyPosition& position, const View& d_bias) {
    const Sequence& sequence = position.work.sequence;
    const int queries = sequence.queries - position.query(0),
              keys = sequence.keys - position.key(0);
    float* row = d_bias.row<float>(position.query(0)) + sequence.batch * d_bias.batch_stride +
                 position.first_head * d_bias.head_stride + position.key(0) * d_bias.column_stride;
    unrolled<Queries / 4>([&](int c) {
      unrolled<2>([&](int r) {
        if ((column_step(c) < queries) & (row_step(r) < keys))
          add_atomically(row + row_step(r) * d_bias.column_stride, d_scores.x[r][c]);
      });
      recomputed(row) += (column_step(c + 1) - column_step(c)) * d_bias.row_stride;
    });
  }

  uint32_t kept_;
};

}  // namespace ff
