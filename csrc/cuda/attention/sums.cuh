// A warp's matrices in registers. `mma.sync` and `wgmma` lay them out alike, so everything between
// the products is written once, on these types.
#pragma once

#include "cuda/elements.cuh"

namespace ff {

// Calls body(0) to body(Count - 1), unrolled, so that the index can name a register.
template <int Count, class Body>
FF_DEVICE void unrolled(Body body) {
  FF_UNROLL
  for (int index = 0; index < Count; ++index) body(index);
}

// A quad is the four lanes that hold one row.
FF_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FF_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// A lane's element (r, c) lies at (lane_row() + row_step(r), lane_column() + column_step(c)).
FF_DEVICE int lane_row() { return lane_id() / 4; }
FF_DEVICE int lane_column() { return lane_id() % 4 * 2; }
FF_DEVICE constexpr int row_step(int r) { return 8 * r; }
FF_DEVICE constexpr int column_step(int c) { return 8 * (c / 2) + c % 2; }

// A 16 x 16 block of a factor.
struct Fragment {
  uint32_t x[4];
};

// A left factor of 16-bit elements, two to a register.
template <int Rows, int Columns>
struct Factor {
  Fragment blocks[Rows / 16][Columns / 16];

  FF_DEVICE const Fragment& left(int block, int depth) const { return blocks[block][depth]; }
  FF_DEVICE void pin() {
    unrolled<Rows / 16>([&](int block) {
      unrolled<Columns / 4>([&](int i) { pin_register(blocks[block][i / 4].x[i % 4]); });
    });
  }
};

// A product in fp32.
template <int Rows, int Columns>
struct Sums {
  static constexpr int kRows = Rows / 8, kColumns = Columns / 4;
  float x[kRows][kColumns];

  // Calls body(element, r, c).
  template <class Body>
  FF_DEVICE void each(Body body) {
    unrolled<kColumns>([&](int c) { unrolled<kRows>([&](int r) { body(x[r][c], r, c); }); });
  }

  FF_DEVICE void pin() {
    each([](float& element, int, int) { pin_register(element); });
  }
  FF_DEVICE void scale(float factor) {
    each([&](float& element, int, int) { element *= factor; });
  }
  FF_DEVICE void scale_rows(const float (&factors)[kRows]) {
    each([&](float& element, int r, int) { element *= factors[r]; });
  }

  // Sums have the layout of a left factor, so they feed the next product from registers.
  template <DType T>
  FF_DEVICE Factor<Rows, Columns> narrowed() const {
    Factor<Rows, Columns> factor;
    unrolled<kColumns / 2>([&](int pair) {
      unrolled<kRows>([&](int r) {
        factor.blocks[r / 2][pair / 2].x[pair % 2 * 2 + r % 2] =
            pack_pair<T>(x[r][2 * pair], x[r][2 * pair + 1]);
      });
    });
    return factor;
  }

  // Writes `width` columns of each row r to row_at(r), unless that is null. Neighbouring lanes
  // first trade pairs, so that each store fills whole 32-byte sectors.
  template <DType T, class RowAt>
  FF_DEVICE void store(int width, RowAt row_at) const {
    const bool odd = lane_id() % 2;
    const int column = 8 * odd + lane_column() / 4 * 4;
    unrolled<kRows>([&](int r) {
      uint16_t* const row = row_at(r);
      unrolled<Columns / 16>([&](int block) {
        const float* four = x[r] + 4 * block;
        const uint32_t low = pack_pair<T>(four[0], four[1]), high = pack_pair<T>(four[2], four[3]);
        const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
        if (row && 16 * block + column < width)
          *in_global(reinterpret_cast<Bytes8*>(row + column + 16 * block)) = {
              {odd ? traded : low, odd ? high : traded}};
      });
    });
  }

  // The same, for `rows` successive rows.
  template <DType T>
  FF_DEVICE void store(uint16_t* first, int64_t stride, int rows, int width) const {
    store<T>(width, [&](int r) {
      const int row = lane_row() + row_step(r);
      return row < rows ? first + row * stride : nullptr;
    });
  }
};

}  // namespace ff
