// One pass over the mask and the bias finds what each cell of kQueryTile x kCellKeys scores needs.
#pragma once

#include <vector>

#include "common/params.h"

namespace ff {

enum CellFlags : uint8_t { kAnyVisible = 1, kNeedsMask = 2, kNeedsBias = 4 };

class MaskSummary {
 public:
  MaskSummary(const Attention& call, int threads);

  explicit operator bool() const { return !cells_.empty(); }
  const uint8_t* cells(int64_t batch, int head, int query_block) const {
    const int64_t matrix = (batches_ > 1 ? batch : 0) * heads_ + (heads_ > 1 ? head : 0);
    return &cells_[(matrix * query_blocks_ + (query_blocks_ > 1 ? query_block : 0)) * width_];
  }

 private:
  // An axis along which both mask and bias are broadcast is summarised once.
  int64_t batches_ = 1, heads_ = 1, query_blocks_ = 1, width_ = 0;
  std::vector<uint8_t> cells_;
};

}  // namespace ff
