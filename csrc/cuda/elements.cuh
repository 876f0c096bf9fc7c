// Reading and writing single elements, and runs of eight, of any dtype, stride and alignment.
#pragma once

#include <cmath>

#include "common/philox.h"
#include "cuda/ptx.cuh"

#define FF_DEVICE __device__ __forceinline__
#define FF_UNROLL _Pragma("unroll")

namespace ff {

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr float kHidden = -INFINITY;

// What to subtract before exp. A row with nothing visible must not compute inf - inf.
FF_DEVICE float shift_for(float row_max) { return row_max == kHidden ? 0.f : row_max; }
FF_DEVICE float inverse_or_zero(float sum) { return sum == 0.f ? 0.f : 1.f / sum; }

template <class Scalar>
FF_DEVICE Scalar* element(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.row<Scalar>(row) + column * matrix.column_stride;
}

// A bool reads as 0 or 1.
FF_DEVICE float read_one(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.dtype == DType::kFloat32) return *element<float>(matrix, row, column);
  if (matrix.dtype == DType::kBool) return *element<uint8_t>(matrix, row, column) != 0;
  const uint16_t bits = *element<uint16_t>(matrix, row, column);
  return matrix.dtype == DType::kBFloat16 ? widen<DType::kBFloat16>(bits) : widen<DType::kFloat16>(bits);
}

struct alignas(16) Bytes16 {
  uint32_t words[4];
};

struct alignas(8) Bytes8 {
  uint32_t words[2];
};

FF_DEVICE bool aligned(const void* pointer, int bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

constexpr int kRun = 8;
using Run = float[kRun];

// Columns from `width` on read as zero.
template <DType T>
FF_DEVICE void read_run(const Matrix& row, int column, int width, Run& x) {
  constexpr int kSize = T == DType::kFloat32 ? 4 : T == DType::kBool ? 1 : 2;
  const char* start = row.data + int64_t(column) * kSize;
  if (row.column_stride != 1 || column + kRun > width || !aligned(start, lesser(16, kRun * kSize))) {
    const Matrix typed{row.data, 0, row.column_stride, T};
    FF_UNROLL for (int i = 0; i < kRun; ++i) x[i] = column + i < width ? read_one(typed, 0, column + i) : 0.f;
  } else if constexpr (T == DType::kFloat32) {
    const Bytes16 low = reinterpret_cast<const Bytes16*>(start)[0], high = reinterpret_cast<const Bytes16*>(start)[1];
    FF_UNROLL for (int i = 0; i < kRun; ++i) x[i] = __uint_as_float(i < 4 ? low.words[i % 4] : high.words[i % 4]);
  } else if constexpr (T == DType::kBool) {
    const Bytes8 raw = *reinterpret_cast<const Bytes8*>(start);
    FF_UNROLL for (int i = 0; i < kRun; ++i) x[i] = (raw.words[i / 4] >> 8 * (i % 4) & 0xffu) != 0;
  } else {
    const Bytes16 raw = *reinterpret_cast<const Bytes16*>(start);
    FF_UNROLL for (int i = 0; i < kRun; ++i) x[i] = widen<T>(uint16_t(raw.words[i / 2] >> 16 * (i % 2)));
  }
}

// For the small tensors, whose dtype is not worth a kernel of its own.
FF_DEVICE void read_any_run(const Matrix& row, int column, int width, Run& x) {
  if (row.dtype == DType::kFloat32) read_run<DType::kFloat32>(row, column, width, x);
  else if (row.dtype == DType::kBool) read_run<DType::kBool>(row, column, width, x);
  else if (row.dtype == DType::kBFloat16) read_run<DType::kBFloat16>(row, column, width, x);
  else read_run<DType::kFloat16>(row, column, width, x);
}

// The row's column stride must be 1.
template <DType T>
FF_DEVICE void write_run(const Matrix& row, int column, int width, const Run& x) {
  if constexpr (T == DType::kFloat32) {
    float* start = row.row<float>(0) + column;
    if (column + kRun <= width && aligned(start, 16)) {
      Bytes16 halves[2];
      FF_UNROLL for (int i = 0; i < kRun; ++i) halves[i / 4].words[i % 4] = __float_as_uint(x[i]);
      FF_UNROLL for (int i = 0; i < 2; ++i) reinterpret_cast<Bytes16*>(start)[i] = halves[i];
    } else {
      FF_UNROLL for (int i = 0; i < kRun; ++i) if (column + i < width) start[i] = x[i];
    }
  } else {
    uint16_t* start = row.row<uint16_t>(0) + column;
    Bytes16 raw;
    FF_UNROLL for (int i = 0; i < 4; ++i) raw.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
    if (column + kRun <= width && aligned(start, 16)) {
      *reinterpret_cast<Bytes16*>(start) = raw;
    } else {
      FF_UNROLL for (int i = 0; i < kRun; ++i) if (column + i < width) start[i] = uint16_t(raw.words[i / 2] >> 16 * (i % 2));
    }
  }
}

// Bit 2 * w + h is set if the element that half h of word w serves is kept.
FF_DEVICE uint32_t keep_bits(const Dropout& dropout, int64_t row, uint32_t counter) {
  uint32_t words[4], bits = 0;
  draw_words(uint64_t(*dropout.seed), row, counter, words);
  FF_UNROLL for (int i = 0; i < 8; ++i) bits |= uint32_t(int(words[i / 2] >> 16 * (i % 2) & 0xffffu) >= dropout.threshold) << i;
  return bits;
}

}  // namespace ff
