// What the backward pass does for each query before and after the tiles of keys, and the buffer in
// which those tiles add up d_q. A warp takes 16 queries at a time.
#pragma once

#include "cuda/attention/walk.cuh"

namespace ff {

// A query's row in the plan's buffers. Each packed sequence gets up to one step of slack.
FF_DEVICE int64_t padded_row(const Attention& call, const BackwardPlan& plan,
                             const Sequence& sequence, int64_t index, int head, int query) {
  const int64_t first =
      call.query_offsets ? (sequence.first_query & -int64_t(plan.step)) + index * plan.step : 0;
  return (sequence.batch * call.heads + head) * plan.head_rows + first + query;
}

// The sums of each 16 x 8 block lie together, in runs of `lane_floats` from each lane in turn, so
// that an atomic instruction covers whole cache lines. This is the place of a lane's (r, c).
FF_DEVICE int sum_index(int lane_floats, int r, int c) {
  const int element = 2 * r + c % 2;
  return c / 2 * 128 + lane_id() * lane_floats + element * (lane_floats == 1 ? 32 : 1);
}

FF_DEVICE float* block_sums(const BackwardPlan& plan, int64_t row, int column) {
  return in_global(plan.d_q_sums) + row * plan.size + 16 * column;
}

struct QueryBlock {
  const Attention& call;
  const AttentionGradients& gradients;
  const BackwardPlan& plan;
  const Sequence& sequence;
  int head, first_query;
  int64_t row;  // padded

  // Writes the rows' terms, and zeroes d_q or its sums, since a tile may skip these queries.
  template <DType T>
  FF_DEVICE void prepare() const {
    FF_ROLLED
    for (int half = 0; half < 2; ++half) {
      const int r = lane_row() + row_step(half);
      const bool present = first_query + r < sequence.queries;
      const float delta = quad_sum(partial_delta<T>(first_query + r, present ? call.value_dim : 0));
      // Padding gets weights of zero.
      if (lane_column() == 0)
        in_global(plan.terms)[row + r] =
            present ? terms_of(first_query + r, delta) : RowTerms{INFINITY, 0.f, 0.f, 0.f};
      uint16_t* const d_q = in_global(query_row(gradients.d_q, sequence, head, first_query + r));
      for_quad_chunks(present && direct() ? call.dim : 0,
                      [&](int chunk) { reinterpret_cast<Bytes16*>(d_q)[chunk] = {}; });
    }
    if (uniform(direct())) return;
    FF_ROLLED
    for (int column = 0; column < plan.size; column += 8)
      reinterpret_cast<Bytes16*>(block_sums(plan, row, column))[lane_id()] = {};
  }

  // Rounds the sums, once.
  template <DType T>
  FF_DEVICE void finish() const {
    if (uniform(direct())) return;
    for (int column = 0; column < call.dim; column += 32) {
      Sums<16, 32> d_q;
      d_q.each([&](float& x, int r, int c) {
        x = block_sums(plan, row, column)[sum_index(plan.lane_floats, r, c)] * call.scale;
      });
      d_q.store<T>(query_row(gradients.d_q, sequence, head, first_query) + column,
                   gradients.d_q.row_stride, sequence.queries - first_query, call.dim - column);
    }
  }

 private:
  FF_DEVICE bool direct() const { return sequence.keys <= plan.direct_keys; }

  // A quad shares out the 16-byte chunks of a row.
  template <class Body>
  static FF_DEVICE void for_quad_chunks(int width, Body body) {
    unrolled<kLargestHead / 32>([&](int turn) {
      const int chunk = 4 * turn + lane_id() % 4;
      if (8 * chunk < width) body(chunk);
    });
  }

  // This lane's quarter of d_out . out
  template <DType T>
  FF_DEVICE float partial_delta(int query, int width) const {
    const auto chunks = [&](const View& view) {
      return in_global(reinterpret_cast<const Bytes16*>(query_row(view, sequence, head, query)));
    };
    float sum = 0.f;
    for_quad_chunks(width, [&](int chunk) {
      const Bytes16 a = chunks(call.out)[chunk], b = chunks(gradients.d_out)[chunk];
      unrolled<8>([&](int i) {
        const int shift = 16 * (i % 2);
        sum += widen<T>(a.words[i / 2] >> shift) * widen<T>(b.words[i / 2] >> shift);
      });
    });
    return sum;
  }

  FF_DEVICE RowTerms terms_of(int query, float delta) const {
    const int64_t id = sequence.row_id(call, head, query);
    const float d_lse = gradients.d_lse ? in_global(gradients.d_lse)[id] : 0.f;
    const float max = in_global(call.row_max)[id], inverse = in_global(call.inverse_sum)[id];
    in_global(gradients.delta)[id] = delta - d_lse;
    // Where one key has all the weight, gain * d_weight and delta cancel. Computed, they would
    // leave the output's rounding error, for huge keys to scale.
    if (inverse == 1.f) return {max, 0.f, 0.f, -d_lse};
    return {max, __log2f(inverse), call.dropout.gain, delta - d_lse};
  }
};

// Calls body(QueryBlock) for the blocks `first`, `first + stride` and so on of one head.
template <class Body>
FF_DEVICE void for_query_blocks(const Attention& call, const AttentionGradients& gradients,
                                const BackwardPlan& plan, const Sequence& sequence, int64_t index,
                                int head, int first, int stride, Body body) {
  const int end = (sequence.queries + plan.step - 1) & -plan.step;
  FF_ROLLED
  for (int query = 16 * first; uniform(query < end); query += 16 * stride)
    body(QueryBlock{call, gradients, plan, sequence, head, query,
                    padded_row(call, plan, sequence, index, head, query)});
}

}  // namespace ff
