#include "cpu/mask_summary.h"

#include "cpu/elements.h"
#include "cpu/tuning.h"
#include "cpu/workers.h"

namespace ff {
namespace {

template <class Vector>
FF_INLINE bool any_lane(Vector x) {
  uint64_t words[sizeof x / 8], any = 0;
  store(words, x);
  for (const uint64_t word : words) any |= word;
  return any != 0;
}

uint8_t mask_flags(Matrix mask, int rows, int width) {
  if (mask.row_stride == 0) rows = 1;
  bool visible = false, hidden = false;
  if (width == kCellKeys && mask.column_stride == 1) {
    using Cell = int8_t __attribute__((vector_size(kCellKeys)));
    Cell trues{}, falses{};
    for (int r = 0; r < rows; ++r) {
      const Cell cell = load<Cell>(mask.row<uint8_t>(r));
      trues |= cell;
      falses |= cell == 0;
    }
    visible = any_lane(trues);
    hidden = any_lane(falses);
  } else {
    for (int r = 0; r < rows && !(visible && hidden); ++r)
      for (int column = 0; column < width; ++column)
        (mask.row<uint8_t>(r)[column * mask.column_stride] ? visible : hidden) = true;
  }
  return visible ? kAnyVisible | (hidden ? kNeedsMask : 0) : 0;
}

uint8_t bias_flags(Matrix bias, int rows, int width) {
  if (bias.row_stride == 0) rows = 1;
  Ints visible{}, nonzero{};
  with_element(bias.dtype, [&]<class Element>(Element) FF_LAMBDA {
    for (int r = 0; r < rows; ++r) {
      const Row<Element> row(bias, r);
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        const Floats values = row.read(column, count);
        visible |= padded(values, count, kHidden) != kHidden;
        nonzero |= values != 0.f;
      });
      // A learned bias is settled by its first row.
      if (r == 0 && any_lane(visible) && any_lane(nonzero)) break;
    }
  });
  return any_lane(visible) ? kAnyVisible | (any_lane(nonzero) ? kNeedsBias : 0) : 0;
}

}  // namespace

CellGrid::CellGrid(const Attention& call, const View& view, int threads) {
  if (!view) return;
  // Rows of a cache have a diagonal each, so the bounds then hide nothing.
  const Band everything{call.queries, call.keys, false};
  const bool banded = view.row_stride && !call.key_lengths;
  band_ = diagonals_of(banded ? call.band : everything, call.queries, call.keys);
  by_key_ = view.column_stride != 0;
  if (view.batch_stride) batches_ = call.batch;
  if (view.head_stride) heads_ = call.heads;
  if (view.row_stride) query_blocks_ = ceil_div(call.queries, kQueryTile);
  for (int block = 0; block < query_blocks_; ++block)
    width_ = greater<int64_t>(width_, cells_of(block).size());
  const int64_t strips = batches_ * heads_ * query_blocks_;
  cells_.resize(strips * width_);

  const auto flags_of = view.dtype == DType::kBool ? mask_flags : bias_flags;
  parallel_for(strips, view.elements < 8 * kParallelElements ? 1 : threads, [&](int64_t strip) {
    const int64_t matrix = strip / query_blocks_, block = strip % query_blocks_;
    const int rows = lesser<int64_t>(kQueryTile, call.queries - block * kQueryTile);
    const Matrix source = view.matrix(matrix / heads_, matrix % heads_).from(block * kQueryTile);
    const Span cells = cells_of(block);
    for (int cell = cells.begin; cell < cells.end; ++cell) {
      const int key = cell * kCellKeys, width = lesser<int64_t>(kCellKeys, call.keys - key);
      cells_[strip * width_ + cell - cells.begin] =
          flags_of(source.from(0, key), rows, by_key_ ? width : 1);
    }
  });
}

Span CellGrid::cells_of(int query_block) const {
  if (!by_key_) return {0, 1};
  const int query = query_block * kQueryTile;
  const Span keys = band_.keys_of_any({query, lesser(query + kQueryTile, band_.queries)});
  return keys.empty() ? Span{} : Span{keys.begin / kCellKeys, ceil_div(keys.end, kCellKeys)};
}

CellGrid::Strip CellGrid::strip(int64_t batch, int head, int query_block) const {
  static constexpr uint8_t kAbsent = kAnyVisible;
  if (cells_.empty()) return {&kAbsent, 0, 0};
  const int block = query_blocks_ > 1 ? query_block : 0;
  const int64_t matrix = (batches_ > 1 ? batch : 0) * heads_ + (heads_ > 1 ? head : 0);
  return {&cells_[(matrix * query_blocks_ + block) * width_], cells_of(block).begin, by_key_};
}

void MaskSummary::add_flags(int64_t batch, int head, int query_block, Span cells,
                            uint8_t* flags) const {
  const CellGrid::Strip mask = mask_.strip(batch, head, query_block);
  const CellGrid::Strip bias = bias_.strip(batch, head, query_block);
  // A hidden cell between visible ones may be computed with them, so it keeps a reason to be
  // hidden.
  for (int cell = cells.begin; cell < cells.end; ++cell)
    *flags++ |= !mask[cell] ? kNeedsMask : !bias[cell] ? kNeedsBias : mask[cell] | bias[cell];
}

}  // namespace ff
