// One pass over the mask and the bias finds what each cell of kQueryTile x kCellKeys scores needs.
#pragma once

#include <vector>

#include "common/sequence.h"

namespace ff {

enum CellFlags : uint8_t { kAnyVisible = 1, kNeedsMask = 2, kNeedsBias = 4 };

// The flags of a mask or a bias alone. Cells outside the band are left out, and an axis along which
// the tensor is broadcast is summarised once.
class CellGrid {
 public:
  struct Strip {
    const uint8_t* cells;
    int first, step;

    uint8_t operator[](int cell) const { return cells[(cell - first) * step]; }
  };

  CellGrid(const Attention& call, const View& view, int threads);

  explicit operator bool() const { return !cells_.empty(); }
  Strip strip(int64_t batch, int head, int query_block) const;

 private:
  Span cells_of(int query_block) const;

  Diagonals band_;
  bool by_key_ = false;
  int64_t batches_ = 1, heads_ = 1, query_blocks_ = 1, width_ = 1;
  std::vector<uint8_t> cells_;
};

class MaskSummary {
 public:
  MaskSummary(const Attention& call, int threads)
      : mask_(call, call.mask, threads), bias_(call, call.bias, threads) {}

  explicit operator bool() const { return mask_ || bias_; }
  // Joins the flags of `cells`, which must lie within the band, to those in `flags`.
  void add_flags(int64_t batch, int head, int query_block, Span cells, uint8_t* flags) const;

 private:
  const CellGrid mask_, bias_;
};

}  // namespace ff
