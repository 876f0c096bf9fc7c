// Which tiles of scores a block visits, and which of them need no masking.
#pragma once

#include "cuda/attention/plan.cuh"
#include "cuda/attention/sums.cuh"

namespace ff {

// A block's share of a call: a tile along one axis, and all that it may see along the other. It is
// kept in shared memory, because the accumulators leave no registers for it.
struct Work {
  Sequence sequence;
  Span heads, queries, keys;
  int index, kv_head, first_row;  // the index is that of `sequence_at`
  // Where the two tensors that stream past start: k and v, or q and d_out at the first head.
  uint16_t* streams[2];
  int64_t first_buffer_row;

  // A query's row in the buffers of the backward pass.
  FF_DEVICE int64_t buffer_row(const BackwardPlan& plan, int head, int query) const {
    return first_buffer_row + head * plan.head_rows + query;
  }
};

// As `Sequence::query_rows` and `key_rows`, but for 16-bit elements, and so in fewer instructions.
FF_DEVICE uint16_t* row_in(const View& view, int64_t batch, int head, int64_t row) {
  return view.row<uint16_t>(row) + batch * view.batch_stride + head * view.head_stride;
}
FF_DEVICE uint16_t* query_row(const View& view, const Sequence& sequence, int head, int query) {
  return row_in(view, sequence.batch, head, sequence.first_query + query);
}
FF_DEVICE uint16_t* key_row(const View& view, const Sequence& sequence, int kv_head, int key) {
  return row_in(view, sequence.batch, kv_head, sequence.first_key + key);
}

enum class Along { kKeys, kQueries };

// Steps through the tiles in which something is visible. Each lane classifies one tile, so the next
// 32 are known as two bit sets. Along the queries it takes the heads in turn; along the keys they
// all share a tile. Whole warps call it, and all the warps of a block find the same tiles.
template <Along Axis, int Step>
class TileWalk {
 public:
  FF_DEVICE TileWalk(const Attention& call, const Plan& plan, const Work& work)
      : call_(call), plan_(plan), work_(work), head_(work.heads.begin), base_(start() - kWindow) {
    look_ahead();
  }

  FF_DEVICE bool done() const { return !visible_; }
  FF_DEVICE int head() const { return head_; }
  FF_DEVICE int position() const { return base_ + (__ffs(visible_) - 1) * Step; }
  // Whether nothing hides or alters a score of this tile.
  FF_DEVICE bool whole() const { return whole_ & visible_ & -visible_; }
  // Whether the tile needs only the scale: the case of the inner loops.
  FF_DEVICE bool plain() const { return plan_.plain & whole(); }
  // Whether `advance` will reach a tile without `look_ahead`.
  FF_DEVICE bool knows_next() const { return visible_ & (visible_ - 1); }
  FF_DEVICE void advance() { visible_ &= visible_ - 1; }

  // Finds more tiles, if the known ones have run out. Inner loops leave this to the outer.
  FF_DEVICE void look_ahead() {
    while (!visible_) {
      base_ += kWindow;
      if (uniform(base_ >= range().end)) {
        if (Axis == Along::kKeys || uniform(range().empty() || ++head_ >= work_.heads.end)) return;
        base_ = start();
      }
      const int first = base_ + lane_id() * Step;
      const int flags = classify({first, first + Step});
      visible_ = __ballot_sync(kWholeWarp, flags & MaskSummary::kVisible);
      whole_ = __ballot_sync(kWholeWarp, flags == MaskSummary::kVisible);
    }
  }

 private:
  static constexpr int kWindow = 32 * Step;
  static_assert(Step <= 2 * kCell);

  FF_DEVICE Span range() const { return Axis == Along::kKeys ? work_.keys : work_.queries; }
  FF_DEVICE int start() const { return range().begin / Step * Step; }

  // Keys past the sequence's end must be hidden. Queries past it are harmless, as zeros.
  FF_DEVICE int classify(Span tile) const {
    const Sequence& sequence = work_.sequence;
    const Span queries =
        (Axis == Along::kKeys ? work_.queries : tile).within({0, sequence.queries});
    const Span keys = Axis == Along::kKeys ? tile : work_.keys;
    const Span in_band = sequence.keys_of_any(queries).within(keys);
    int flags = in_band.empty() || tile.begin >= range().end ? 0 : MaskSummary::kVisible;
    if (!sequence.keys_of_all(queries).covers(keys)) flags |= MaskSummary::kAltered;
    const auto include = [&](const MaskSummary& summary) {
      const int found = look_up(summary, queries, in_band, flags & MaskSummary::kVisible);
      flags = (flags & found & MaskSummary::kVisible) | ((flags | found) & MaskSummary::kAltered);
    };
    if (call_.mask) include(plan_.mask);
    if (call_.bias) include(plan_.bias);
    return flags;
  }

  // A tile touches at most two cells each way.
  FF_DEVICE int look_up(const MaskSummary& summary, Span queries, Span keys, bool wanted) const {
    if (!summary.cells) return MaskSummary::kVisible | MaskSummary::kAltered;
    const int end_head = Axis == Along::kKeys && summary.head_stride ? work_.heads.end : head_ + 1;
    int flags = 0;
    FF_ROLLED
    for (int head = head_; uniform(head < end_head); ++head) {
      const uint8_t* cells =
          summary.cells + work_.sequence.batch * summary.batch_stride + head * summary.head_stride;
      unrolled<4>([&](int corner) {
        const unsigned query = corner / 2 ? queries.begin : queries.end - 1;
        const unsigned key = corner % 2 ? keys.begin : keys.end - 1;
        const int64_t cell =
            int64_t(query / kCell) * summary.row_stride + key / kCell * summary.column_stride;
        if (wanted) flags |= *in_global(cells + cell);
      });
    }
    return flags;
  }

  const Attention& call_;
  const Plan& plan_;
  const Work& work_;
  int head_, base_;
  unsigned visible_ = 0, whole_ = 0;
};

}  // namespace ff
