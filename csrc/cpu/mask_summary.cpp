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

// A hidden cell between visible ones may be computed with them, so it keeps a reason to be hidden.
uint8_t cell_flags(Matrix mask, Matrix bias, int rows, int key, int width) {
  const uint8_t from_mask =
      mask ? mask_flags(mask.from(0, key), rows, width) : uint8_t(kAnyVisible);
  if (!from_mask) return kNeedsMask;
  const uint8_t from_bias =
      bias ? bias_flags(bias.from(0, key), rows, width) : uint8_t(kAnyVisible);
  return from_bias ? from_mask | from_bias : kNeedsBias;
}

}  // namespace

MaskSummary::MaskSummary(const Attention& call, int threads) {
  const View &mask = call.mask, &bias = call.bias;
  if (!mask && !bias) return;
  if (mask.batch_stride || bias.batch_stride) batches_ = call.batch;
  if (mask.head_stride || bias.head_stride) heads_ = call.heads;
  if (mask.row_stride || bias.row_stride) query_blocks_ = ceil_div(call.queries, kQueryTile);
  width_ = ceil_div(call.keys, kCellKeys);
  const int64_t strips = batches_ * heads_ * query_blocks_;
  cells_.resize(strips * width_);

  const bool small = mask.elements + bias.elements < 8 * kParallelElements;
  parallel_for(strips, small ? 1 : threads, [&](int64_t strip) {
    const int64_t matrix = strip / query_blocks_, query = strip % query_blocks_ * kQueryTile;
    const int rows = lesser<int64_t>(kQueryTile, call.queries - query);
    const Matrix mask_rows = mask.matrix(matrix / heads_, matrix % heads_).from(query);
    const Matrix bias_rows = bias.matrix(matrix / heads_, matrix % heads_).from(query);
    for (int key = 0; key < call.keys; key += kCellKeys)
      cells_[strip * width_ + key / kCellKeys] =
          cell_flags(mask_rows, bias_rows, rows, key, lesser<int64_t>(kCellKeys, call.keys - key));
  });
}

}  // namespace ff
