// From a warp's products to logits, for both passes and every chip.
#pragma once

#include <cfloat>

#include "cuda/attention/sums.cuh"
#include "cuda/attention/walk.cuh"

namespace ff {

// Logits are kept in units of 2 / log2(e), so that a weight is exp2(2 * (logit - max)). That costs
// no more than base 2, in which the lowest finite bias would overflow and count as hidden.
constexpr float kLogitUnit = kLog2E / 2;

FF_DEVICE float weight_of(float logit, float max) { return fast_exp2(2.f * (logit - max)); }

// Errs by a few 1e-7. The chip's own tanh errs by up to 5e-4.
FF_DEVICE float fast_tanh(float x) {
  return fmaf(fast_inverse(fast_exp2(x * (2 * kLog2E)) + 1.f), -2.f, 1.f);
}

enum class Layout {
  kQueryRows,
  kGroupedRows,  // rows take a KV head's query heads in turn, then the next query
  kKeyRows,
};

// Where a warp's scores lie. A lane holds its queries i against its keys j.
template <Layout Order>
struct ScorePosition {
  static constexpr bool kTransposed = Order == Layout::kKeyRows;
  const Attention& call;
  const Work& work;
  int first_head, first_query, first_key;  // with grouped rows, `first_query` counts those
  bool whole;                              // the mask and the bias change nothing here

  static FF_DEVICE int query_step(int i) { return kTransposed ? column_step(i) : row_step(i); }
  static FF_DEVICE int key_step(int j) { return kTransposed ? row_step(j) : column_step(j); }
  FF_DEVICE int group() const { return Order == Layout::kGroupedRows ? work.heads.size() : 1; }
  FF_DEVICE int slot(int i) const {
    return first_query + (kTransposed ? lane_column() : lane_row()) + query_step(i);
  }
  FF_DEVICE int query(int i) const { return unsigned(slot(i)) / group(); }
  FF_DEVICE int head(int i) const { return first_head + unsigned(slot(i)) % group(); }
  FF_DEVICE int key(int j) const {
    return first_key + (kTransposed ? lane_row() : lane_column()) + key_step(j);
  }
  FF_DEVICE int64_t row_id(int i) const { return work.sequence.row_id(call, head(i), query(i)); }
};

template <Layout Order, int Rows, int Columns>
struct Scores : Sums<Rows, Columns> {
  using Position = ScorePosition<Order>;
  static constexpr bool kTransposed = Position::kTransposed;
  static constexpr int kQueries = kTransposed ? Columns : Rows,
                       kKeys = kTransposed ? Rows : Columns;
  static constexpr int kLaneQueries = kTransposed ? Columns / 4 : Rows / 8;
  static constexpr int kLaneKeys = kTransposed ? Rows / 8 : Columns / 4;

  FF_DEVICE float& at(int i, int j) { return kTransposed ? this->x[j][i] : this->x[i][j]; }

  // A scaled product is rounded on its own. Fused into the subtraction of the maximum, its rounding
  // error could overflow exp.
  FF_DEVICE void apply_scale(const Attention& call) {
    const float factor = call.scale * kLogitUnit;
    this->each([&](float& x, int, int) { x = __fmul_rn(x, factor); });
  }

  FF_DEVICE void apply_softcap(const Attention& call) {
    const float factor = call.scale * kLogitUnit, cap = call.softcap * kLogitUnit;
    const float inverse_cap = fast_inverse(cap);
    this->each([&](float& x, int, int) {
      const float score = __fmul_rn(x, factor), ratio = score * inverse_cap, square = ratio * ratio;
      // A large cap would magnify the error of `fast_tanh` near zero, where a series does better.
      const float shrinkage = fmaf(fmaf(square, 2.f / 15, -1.f / 3), square, 1.f);
      x = square < 1.f / 64 ? __fmul_rn(score, shrinkage) : __fmul_rn(cap, fast_tanh(ratio));
    });
  }

  // All that follows the scale and the cap. Each option is a branch for the tile, not for a score.
  FF_DEVICE void apply_masks(const Position& position) {
    const Attention& call = position.call;
    if (call.alibi_slopes) add_alibi(position);
    if (position.whole) return;
    if (call.bias) add_bias(position);
    if (call.mask)
      read<uint8_t>(position, call.mask, [](float& x, uint8_t seen) { hide(x, !seen); });
    const Sequence& sequence = position.work.sequence;
    const Span queries = Order == Layout::kGroupedRows
                             ? position.work.queries
                             : Span{position.first_query, position.first_query + kQueries};
    if (uniform(!sequence.keys_of_all(queries).covers(
            {position.first_key, position.first_key + kKeys})))
      hide_outside_band(position);
  }

  // Both passes take these same steps, and so get the same bits.
  template <bool Plain>
  FF_DEVICE void make_logits(const Position& position) {
    if (Plain || position.call.softcap == 0.f) apply_scale(position.call);
    else apply_softcap(position.call);
    if (!Plain) apply_masks(position);
  }

 private:
  static FF_DEVICE void hide(float& x, bool hidden) { x = hidden ? kHidden : x; }

  FF_DEVICE void hide_outside_band(const Position& position) {
    const Sequence sequence = position.work.sequence;
    unrolled<kLaneQueries>([&](int i) {
      const Span visible = sequence.keys_of(position.query(i));
      const int begin = visible.begin - position.key(0), end = visible.end - position.key(0);
      unrolled<kLaneKeys>([&](int j) {
        hide(at(i, j), (Position::key_step(j) < begin) | (Position::key_step(j) >= end));
      });
    });
  }

  FF_DEVICE void add_alibi(const Position& position) {
    const Sequence& sequence = position.work.sequence;
    const int ahead =
        position.key(0) - (position.call.band.align_end ? sequence.keys - sequence.queries : 0);
    unrolled<kLaneQueries>([&](int i) {
      const float slope =
          -kLogitUnit * alibi_slope(position.call, position.work.index, position.head(i));
      const float distance = ahead - position.query(i);
      unrolled<kLaneKeys>([&](int j) {
        at(i, j) = fmaf(fabsf(distance + Position::key_step(j)), slope, at(i, j));
      });
    });
  }

  FF_DEVICE void add_bias(const Position& position) {
    const View& bias = position.call.bias;
    const auto add = [](float& x, float term) { x = fmaf(term, kLogitUnit, x); };
    if (bias.dtype == DType::kFloat32) return read<float>(position, bias, add);
    if (bias.dtype == DType::kBFloat16)
      read<uint16_t>(position, bias,
                     [&](float& x, uint16_t y) { add(x, widen<DType::kBFloat16>(y)); });
    else
      read<uint16_t>(position, bias,
                     [&](float& x, uint16_t y) { add(x, widen<DType::kFloat16>(y)); });
  }

  // Calls use(score, the view's element there), or with zero past the sequence's ends.
  template <class Element, class Use>
  FF_DEVICE void read(const Position& position, const View& view, Use use) {
    // A lane's keys are neighbours in pairs, unless the scores are transposed.
    constexpr int kCount = kTransposed ? 1 : 2;
    struct alignas(kCount * sizeof(Element)) Neighbours {
      Element x[kCount];
    };
    const Sequence& sequence = position.work.sequence;
    const int keys = sequence.keys - position.key(0);
    // Calls body(i, the address of the lane's first key in that row).
    const auto for_rows = [&](auto body) {
      const Element* row = nullptr;
      unrolled<kLaneQueries>([&](int i) {
        if (i == 0 || Order == Layout::kGroupedRows)
          row = reinterpret_cast<const Element*>(view.data) + sequence.batch * view.batch_stride +
                position.head(i) * view.head_stride + position.query(i) * view.row_stride +
                position.key(0) * view.column_stride;
        else row += (Position::query_step(i) - Position::query_step(i - 1)) * view.row_stride;
        body(i, recomputed(row));
      });
    };
    const bool inside = keys > Position::key_step(kLaneKeys - 1) &&
                        position.query(kLaneQueries - 1) < sequence.queries;
    if (view.column_stride == 1 && aligned(view.data, sizeof(Neighbours)) &&
        (view.batch_stride | view.head_stride | view.row_stride) % kCount == 0 &&
        __all_sync(kWholeWarp, inside)) {
      return for_rows([&](int i, const Element* row) {
        unrolled<kLaneKeys / kCount>([&](int j) {
          const Neighbours found =
              *in_global(reinterpret_cast<const Neighbours*>(row + Position::key_step(kCount * j)));
          unrolled<kCount>([&](int n) { use(at(i, kCount * j + n), found.x[n]); });
        });
      });
    }
    for_rows([&](int i, const Element* from) {
      const int present = position.query(i) < sequence.queries ? keys : 0;
      // The branch also keeps ptxas from starting every row's loads at once, and spilling.
      if (!kTransposed && !__any_sync(kWholeWarp, present > 0)) return;
      unrolled<kLaneKeys>([&](int j) {
        use(at(i, j), Position::key_step(j) < present ? *in_global(from) : Element{});
        from += (Position::key_step(j + 1) - Position::key_step(j)) * view.column_stride;
      });
    });
  }
};

}  // namespace ff
