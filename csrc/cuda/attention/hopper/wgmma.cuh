// Multiplying on Hopper. A warpgroup starts a product, and is free until it awaits it.
#pragma once

#include "cuda/attention/hopper/ptx.cuh"
#include "cuda/attention/tile.cuh"

namespace ff {

// A tile's rows as a factor of a product, or transposed, its columns. It starts at a row that is a
// multiple of 8, and at a panel's first column.
template <class Stored, bool Transposed>
struct TileDescriptor {
  static_assert(Stored::kRowBytes == 128);
  const Stored& tile;
  int row, column;

  // The fields count units of 16 bytes: the start, the step to the next panel (which only a
  // transposed factor takes), and the step to the next eight rows. The top bits name the swizzle.
  FF_DEVICE Descriptor<Transposed> at(int depth) const {
    const uint32_t start =
        shared_address(&tile) + column / 64 * Stored::kPanelBytes + row * Stored::kRowBytes;
    const uint32_t step = Transposed ? tile.offset(16 * depth, 0) : tile.offset(0, 2 * depth);
    const uint32_t low =
        (start & 0x3ffff) / 16 + step / 16 + ((Transposed ? Stored::kPanelBytes / 16 : 1) << 16);
    constexpr uint64_t kEightRows = 8 * Stored::kRowBytes / 16, kSwizzle128 = 1;
    return {low | kEightRows << 32 | kSwizzle128 << 62};
  }
  FF_DEVICE Descriptor<Transposed> left(int, int depth) const { return at(depth); }
};

template <class Stored>
FF_DEVICE TileDescriptor<Stored, false> rows_of(const Stored& tile, int row = 0) {
  return {tile, row, 0};
}

template <class Stored>
FF_DEVICE TileDescriptor<Stored, true> columns_of(const Stored& tile, int column = 0, int row = 0) {
  return {tile, row, column};
}

// The compiler takes a product to be over once it is issued. So around each fence and wait, its
// registers are pinned.
template <DType T, int Depth, int Columns, class Left, class Right>
FF_DEVICE void start_group(Sums<16, Columns>& sums, const Left& a, const Right& b, bool add) {
  fence_registers();
  unrolled<Depth / 16>(
      [&](int depth) { start_multiply<T>(sums, a.left(0, depth), b.at(depth), add || depth > 0); });
  commit_products();
}

// Starts sums(i, j) = the dot product of a's i-th and b's j-th vector, each of `Depth` elements.
template <DType T, int Depth, int Columns, class Left, class Right>
FF_DEVICE void start_product(Sums<16, Columns>& sums, const Left& a, const Right& b) {
  start_group<T, Depth>(sums, a, b, false);
}

// The same with +=, for a left factor in registers.
template <DType T, int Depth, int Columns, class Right>
FF_DEVICE void start_adding(Sums<16, Columns>& sums, Factor<16, Depth>& a, const Right& b) {
  sums.pin();
  a.pin();
  start_group<T, Depth>(sums, a, b, true);
}

// Waits for all but the `Later` latest products, whose results are these.
template <int Later, class... Results>
FF_DEVICE void await(Results&... results) {
  await_products<Later>();
  (results.pin(), ...);
}

}  // namespace ff
