// Tiles of 16-bit elements in shared memory, and a warp's 16 x 16 products on them.
#pragma once

#include "cuda/elements.cuh"

namespace ff {

FF_DEVICE int lane_id() { return threadIdx.x % 32; }
FF_DEVICE int warp_id() { return threadIdx.x / 32; }

// A warp's 16 x 16 operand.
struct Fragment {
  uint32_t x[4];
};

// A warp's 16 x 16 sums in fp32. A lane's element e lies at (row(e), column(e)).
struct Sums {
  float x[2][4] = {};

  FF_DEVICE float& operator[](int e) { return x[e / 4][e % 4]; }
  FF_DEVICE float operator[](int e) const { return x[e / 4][e % 4]; }
  static FF_DEVICE int half(int e) { return e / 2 % 2; }
  static FF_DEVICE int row_step(int e) { return 8 * half(e); }
  static FF_DEVICE int column_step(int e) { return 8 * (e / 4) + e % 2; }
  static FF_DEVICE int row(int e) { return lane_id() / 4 + row_step(e); }
  static FF_DEVICE int column(int e) { return 2 * (lane_id() % 4) + column_step(e); }

  // Sums have the layout of a left operand, so they feed the next product from registers.
  template <DType T>
  FF_DEVICE Fragment narrowed() const {
    Fragment result;
    FF_UNROLL
    for (int i = 0; i < 4; ++i) result.x[i] = pack_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
    return result;
  }
};

// sums += a * the transpose of b
template <DType T>
FF_DEVICE void add_product(Sums& sums, const Fragment& a, const Fragment& b) {
  multiply_accumulate<T>(sums.x[0], a.x, b.x[0], b.x[2]);
  multiply_accumulate<T>(sums.x[1], a.x, b.x[1], b.x[3]);
}

// Whether the rows of a matrix of 16-bit elements can move 16 bytes at a time.
FF_DEVICE bool in_chunks(const Matrix& matrix, int width) {
  return matrix.column_stride == 1 && width % 8 == 0 && matrix.row_stride % 8 == 0 &&
         aligned(matrix.data, 16);
}

// A row's 16-byte chunks are permuted so that one chunk of eight successive rows covers all banks.
template <int Width>
struct Tile {
  static constexpr int kChunks = Width / 8, kRowBytes = 2 * Width;
  char* data;

  FF_DEVICE Tile from(int row) const { return {data + row * kRowBytes}; }  // a multiple of 8
  FF_DEVICE char* at(int row, int column) const {
    const int twist = kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks;
    return data + row * kRowBytes + 16 * (column / 8 ^ twist) + 2 * (column % 8);
  }

  // The 16 x 16 block at (0, 16 * block).
  FF_DEVICE Fragment fragment(int block) const {
    Fragment result;
    load_matrices<false>(result.x, at(lane_id() % 16, 16 * block + lane_id() / 16 * 8));
    return result;
  }
  FF_DEVICE Fragment transposed_fragment(int block) const {
    Fragment result;
    load_matrices<true>(result.x,
                        at(lane_id() % 8 + lane_id() / 16 * 8, 16 * block + lane_id() / 8 % 2 * 8));
    return result;
  }
  FF_DEVICE void put(int block, const Fragment& fragment) const {
    FF_UNROLL
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint32_t*>(at(Sums::row(2 * i), 16 * block + Sums::column(2 * i))) =
          fragment.x[i];
  }

  // The whole block starts filling `height` rows; what lies outside rows x width becomes zero.
  FF_DEVICE void fetch(const Matrix& source, int rows, int width, int height) const {
    const bool chunked = in_chunks(source, width);
    for (int index = threadIdx.x; index < height * kChunks; index += blockDim.x) {
      const int row = index / kChunks, column = index % kChunks * 8;
      if (chunked) {
        const bool valid = row < rows && column < width;
        copy_async(at(row, column),
                   valid ? source.row<uint16_t>(row) + column : source.row<uint16_t>(0), valid);
        continue;
      }
      FF_ROLLED
      for (int c = column; c < column + 8; ++c)
        *reinterpret_cast<uint16_t*>(at(row, c)) =
            row < rows && c < width ? *element<uint16_t>(source, row, c) : 0;
    }
  }

  // One warp writes its sums out through 16 rows of this tile, which turns them into whole chunks.
  template <DType T>
  FF_DEVICE void drain(const Sums (&sums)[Width / 16], const Matrix& target, int rows,
                       int width) const {
    __syncwarp();
    FF_UNROLL
    for (int block = 0; block < Width / 16; ++block) put(block, sums[block].template narrowed<T>());
    __syncwarp();
    const bool chunked = in_chunks(target, width);
    for (int index = lane_id(); index < lesser(rows, 16) * kChunks; index += 32) {
      const int row = index / kChunks, column = index % kChunks * 8;
      if (chunked && column < width) {
        *reinterpret_cast<Bytes16*>(element<uint16_t>(target, row, column)) =
            *reinterpret_cast<Bytes16*>(at(row, column));
        continue;
      }
      FF_ROLLED
      for (int c = column; c < lesser(column + 8, width); ++c)
        *element<uint16_t>(target, row, c) = *reinterpret_cast<uint16_t*>(at(row, c));
    }
  }
};

// The first 16 rows of a, times the transpose of the first 16 rows of b.
template <DType T, int Width>
FF_DEVICE Sums row_products(Tile<Width> a, Tile<Width> b) {
  Sums sums;
  FF_UNROLL
  for (int block = 0; block < Width / 16; ++block)
    add_product<T>(sums, a.fragment(block), b.fragment(block));
  return sums;
}

// sums += weights * the first 16 rows of b
template <DType T, int Width>
FF_DEVICE void add_weighted_rows(Sums (&sums)[Width / 16], const Fragment& weights, Tile<Width> b) {
  FF_UNROLL
  for (int block = 0; block < Width / 16; ++block)
    add_product<T>(sums[block], weights, b.transposed_fragment(block));
}

}  // namespace ff
