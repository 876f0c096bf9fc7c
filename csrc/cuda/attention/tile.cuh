// Tiles of 16-bit elements in shared memory.
#pragma once

#include "cuda/attention/sums.cuh"

namespace ff {

// A tile is stored as panels of at most 64 columns. Within a panel's row the 16-byte chunks are
// permuted, so that one chunk of eight successive rows covers all banks. For 64 columns this is
// the 128-byte swizzle of TMA and wgmma.
template <int Rows, int Width>
struct alignas(1024) Tile {
  static constexpr int kChunks = Width / 8, kPanelChunks = lesser(kChunks, 8);
  static constexpr int kRowBytes = 16 * kPanelChunks, kPanelBytes = Rows * kRowBytes;
  char bytes[2 * Rows * Width];

  static FF_DEVICE constexpr unsigned swizzle(unsigned row, unsigned chunk) {
    return 16 * ((row * kPanelChunks / 8 ^ chunk) % kPanelChunks);
  }
  static FF_DEVICE constexpr unsigned offset(unsigned row, unsigned chunk) {
    return chunk / kPanelChunks * kPanelBytes + row * kRowBytes + swizzle(row, chunk);
  }
  // A constant step from a lane's offset, whose row and chunk share no bits with the step's. The
  // swizzle is linear under xor, so a loop needs a few registers and otherwise immediates.
  static FF_DEVICE unsigned stepped(unsigned lane_offset, int rows, int chunks) {
    return (lane_offset ^ swizzle(rows, chunks)) + (offset(rows, chunks) - swizzle(rows, chunks));
  }

  // A warp writes 16 rows.
  FF_DEVICE void put(int first_row, const Factor<16, Width>& factor) {
    const unsigned lane_offset = offset(first_row + lane_row(), 0) + 2 * lane_column();
    unrolled<kChunks>([&](int chunk) {
      unrolled<2>([&](int r) {
        *reinterpret_cast<uint32_t*>(bytes + stepped(lane_offset, row_step(r), chunk)) =
            factor.blocks[0][chunk / 2].x[chunk % 2 * 2 + r];
      });
    });
  }
};

}  // namespace ff
