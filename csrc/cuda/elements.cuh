// Reading and writing single elements, and runs of eight, of any dtype, stride and alignment.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/philox.h"
#include "cuda/ptx.cuh"

namespace ff {

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr float kHidden = -INFINITY;

FF_DEVICE int lane_id() { return threadIdx.x % 32; }
FF_DEVICE int warp_id() { return threadIdx.x / 32; }

// For a condition on which the lanes agree. The vote tells ptxas so; otherwise it guards every
// shuffle after the branch against divergence.
FF_DEVICE bool uniform(bool condition) { return __any_sync(kWholeWarp, condition); }
// Likewise, what derives from this can stay in the registers that a warp's lanes share.
FF_DEVICE int uniform_warp_id() { return __shfl_sync(kWholeWarp, warp_id(), 0); }

// What to subtract before exp. A row with nothing visible must not compute inf - inf.
FF_DEVICE float shift_for(float row_max) { return row_max == kHidden ? 0.f : row_max; }
FF_DEVICE float inverse_or_zero(float sum) { return sum == 0.f ? 0.f : 1.f / sum; }

template <class Scalar>
FF_DEVICE Scalar* element(const Matrix& matrix, int64_t row, int64_t column) {
  return in_global(matrix.row<Scalar>(row) + column * matrix.column_stride);
}

// A bool reads as 0 or 1.
FF_DEVICE float read_one(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.dtype == DType::kFloat32) return *element<float>(matrix, row, column);
  if (matrix.dtype == DType::kBool) return *element<uint8_t>(matrix, row, column) != 0;
  const uint16_t bits = *element<uint16_t>(matrix, row, column);
  return matrix.dtype == DType::kBFloat16 ? widen<DType::kBFloat16>(bits)
                                          : widen<DType::kFloat16>(bits);
}

struct alignas(16) Bytes16 {
  uint32_t words[4];
};

struct alignas(8) Bytes8 {
  uint32_t words[2];
};

FF_DEVICE bool aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

constexpr int kRun = 8;
using Run = float[kRun];

// A run on its way from memory. Nothing waits for it before `into`, so several can be in flight.
// Columns from `width` on read as zero.
template <DType T>
class RunLoad {
 public:
  FF_DEVICE RunLoad(const Matrix& row, int column, int width)
      : row_{row.data, 0, row.column_stride, T}, column_(column), width_(width) {
    const char* start = in_global(row.data + int64_t(column) * kSize);
    whole_ = row.column_stride == 1 && column + kRun <= width && aligned(start, sizeof(Piece));
    FF_UNROLL
    for (int i = 0; i < kPieces; ++i)
      if (whole_) pieces_[i] = reinterpret_cast<const Piece*>(start)[i];
  }

  FF_DEVICE void into(Run& x) const {
    if (!whole_) {
      FF_UNROLL
      for (int i = 0; i < kRun; ++i)
        x[i] = column_ + i < width_ ? read_one(row_, 0, column_ + i) : 0.f;
      return;
    }
    FF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const uint32_t word = pieces_[i * kSize / 16].words[i * kSize / 4 % 4] >> 8 * (i * kSize % 4);
      if constexpr (T == DType::kFloat32) x[i] = __uint_as_float(word);
      else if constexpr (T == DType::kBool) x[i] = (word & 0xffu) != 0;
      else x[i] = widen<T>(uint16_t(word));
    }
  }

 private:
  static constexpr int kSize = T == DType::kFloat32 ? 4 : T == DType::kBool ? 1 : 2;
  static constexpr int kPieces = kSize == 4 ? 2 : 1;
  using Piece = std::conditional_t<kSize == 1, Bytes8, Bytes16>;

  Matrix row_;
  int column_, width_;
  bool whole_;
  Piece pieces_[kPieces] = {};
};

// For the small tensors, whose dtype is not worth a kernel of its own.
FF_DEVICE void read_any_run(const Matrix& row, int column, int width, Run& x) {
  if (row.dtype == DType::kFloat32) RunLoad<DType::kFloat32>(row, column, width).into(x);
  else if (row.dtype == DType::kBool) RunLoad<DType::kBool>(row, column, width).into(x);
  else if (row.dtype == DType::kBFloat16) RunLoad<DType::kBFloat16>(row, column, width).into(x);
  else RunLoad<DType::kFloat16>(row, column, width).into(x);
}

// The row's column stride must be 1.
template <DType T>
FF_DEVICE void write_run(const Matrix& row, int column, int width, const Run& x) {
  if constexpr (T == DType::kFloat32) {
    float* start = in_global(row.row<float>(0) + column);
    if (column + kRun <= width && aligned(start, 16)) {
      Bytes16 halves[2];
      FF_UNROLL
      for (int i = 0; i < kRun; ++i) halves[i / 4].words[i % 4] = __float_as_uint(x[i]);
      FF_UNROLL
      for (int i = 0; i < 2; ++i) reinterpret_cast<Bytes16*>(start)[i] = halves[i];
    } else {
      FF_UNROLL
      for (int i = 0; i < kRun; ++i)
        if (column + i < width) start[i] = x[i];
    }
  } else {
    uint16_t* start = in_global(row.row<uint16_t>(0) + column);
    Bytes16 raw;
    FF_UNROLL
    for (int i = 0; i < 4; ++i) raw.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
    if (column + kRun <= width && aligned(start, 16)) {
      *reinterpret_cast<Bytes16*>(start) = raw;
    } else {
      FF_UNROLL
      for (int i = 0; i < kRun; ++i)
        if (column + i < width) start[i] = uint16_t(raw.words[i / 2] >> 16 * (i % 2));
    }
  }
}

// Bit 2 * w + h is set if the element that half h of word w serves is kept.
FF_DEVICE uint32_t keep_bits(const Dropout& dropout, int64_t row, uint32_t counter) {
  uint32_t words[4], bits = 0;
  draw_words(uint64_t(*dropout.seed), row, counter, words);
  FF_UNROLL
  for (int i = 0; i < 8; ++i)
    bits |= uint32_t(int(words[i / 2] >> 16 * (i % 2) & 0xffffu) >= dropout.threshold) << i;
  return bits;
}

}  // namespace ff
