// Loading and multiplying on sm_80 and later: cp.async, ldmatrix and mma.sync.
#pragma once

#include "cuda/attention/tile.cuh"

namespace ff {

// The block starts filling a tile with some rows of a view. The rest becomes zero, and is not read.
template <int Threads, int Rows, int Width>
FF_DEVICE void fetch(Tile<Rows, Width>& tile, const View& view, const uint16_t* first, int rows) {
  constexpr int kChunks = Width / 8, kPassRows = Threads / kChunks;
  const int row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
  const int rows_left = 8 * chunk < view.width ? rows - row : 0;
  const uint16_t* from = first + row * view.row_stride + 8 * chunk;
  unrolled<Rows / kPassRows>([&](int pass) {
    copy_async(tile.bytes + tile.stepped(tile.offset(row, chunk), pass * kPassRows, 0), from,
               pass * kPassRows < rows_left);
    from += kPassRows * view.row_stride;
  });
}

// The same for rows that lie anywhere. Each is looked up once, by row_at(row); null gives zeros.
template <int Threads, int Rows, int Width, class RowAt>
FF_DEVICE void gather(Tile<Rows, Width>& tile, int width, RowAt row_at) {
  constexpr int kChunks = Width / 8, kPassRows = 32 / kChunks, kWarpRows = Rows / (Threads / 32);
  static_assert(kWarpRows <= 32);
  const int first = warp_id() * kWarpRows, chunk = lane_id() % kChunks;
  const auto found = reinterpret_cast<uintptr_t>(row_at(first + lane_id() % kWarpRows));
  FF_ROLLED
  for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
    const int row = pass + lane_id() / kChunks;
    const auto* from = reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, found, row));
    copy_async(tile.bytes + tile.offset(first + row, chunk), from + 16 * chunk,
               from && 8 * chunk < width);
  }
}

// Waits for every thread's copies. No warp then still reads what it read before.
FF_DEVICE void await_tiles() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// Replaces what the whole block reads.
template <class Value>
FF_DEVICE void publish(Value& shared, const Value& value) {
  __syncthreads();
  if (threadIdx.x == 0) shared = value;
  __syncthreads();
}

// A tile's rows from `first` on as a factor of a product, or transposed, its columns.
template <class Stored, bool Transposed>
struct TileFactor {
  const Stored& tile;
  int first;

  // Each eight lanes point at one quarter of the block. A left and a right factor want their
  // quarters in different orders.
  FF_DEVICE Fragment load(int block, int depth, int block_half, int depth_half) const {
    const int row = lane_id() % 8;
    const unsigned at =
        Transposed
            ? tile.stepped(tile.offset(8 * depth_half + row, first / 8 + block_half), 16 * depth,
                           2 * block)
            : first * tile.kRowBytes + tile.stepped(tile.offset(8 * block_half + row, depth_half),
                                                    16 * block, 2 * depth);
    Fragment fragment;
    load_matrices<Transposed>(fragment.x, tile.bytes + at);
    return fragment;
  }
  FF_DEVICE Fragment left(int block, int depth) const {
    return load(block, depth, lane_id() / 8 % 2, lane_id() / 16);
  }
  FF_DEVICE Fragment right(int block, int depth) const {
    return load(block, depth, lane_id() / 16, lane_id() / 8 % 2);
  }
};

template <class Stored>
FF_DEVICE TileFactor<Stored, false> rows_of(const Stored& tile, int first = 0) {
  return {tile, first};
}

template <class Stored>
FF_DEVICE TileFactor<Stored, true> columns_of(const Stored& tile, int first = 0) {
  return {tile, first};
}

// sums(i, j) += the dot product of a's i-th and b's j-th vector, each of `Depth` elements
template <DType T, int Depth, int Rows, int Columns, class Left, class Right>
FF_DEVICE void add_product(Sums<Rows, Columns>& sums, const Left& a, const Right& b) {
  unrolled<Depth / 16>([&](int depth) {
    Fragment left[Rows / 16];
    unrolled<Rows / 16>([&](int i) { left[i] = a.left(i, depth); });
    unrolled<Columns / 16>([&](int j) {
      const Fragment right = b.right(j, depth);
      unrolled<Rows / 16>([&](int i) {
        unrolled<2>([&](int half) {
          const int c = 4 * j + 2 * half;
          multiply_accumulate<T>(sums.x[2 * i] + c, sums.x[2 * i + 1] + c, left[i].x,
                                 right.x + 2 * half);
        });
      });
    });
  });
}

}  // namespace ff
