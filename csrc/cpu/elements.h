// Reading and writing rows of any dtype and stride as vectors of fp32.
#pragma once

#include <type_traits>

#include "cpu/simd.h"

namespace ff {

template <class Narrow>
FF_INLINE Bits zero_extend(Narrow x) {
#if defined(FF_AVX2) || defined(FF_AVX512)
  __m128i low{};
  if constexpr (sizeof x <= sizeof low) std::memcpy(&low, &x, sizeof x);
  if constexpr (std::is_same_v<Narrow, Bytes>) return Bits(FF_X86(cvtepu8_epi32)(low));
#ifdef FF_AVX2
  else return Bits(_mm256_cvtepu16_epi32(low));
#else
  else return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#endif
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Each lane must fit 16 bits.
FF_INLINE Shorts to_shorts(Bits x) {
#ifdef FF_AVX2
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(Packed(x)), _mm256_extracti128_si256(Packed(x), 1)));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

// An element type names its storage and converts a vector of it, rounding to nearest even.
struct Float32 {
  using Scalar = float;
  using Vector = Floats;
  static FF_INLINE Floats widen(Floats x) { return x; }
  static FF_INLINE Floats narrow(Floats x) { return x; }
};

struct BFloat16 {
  using Scalar = uint16_t;
  using Vector = Shorts;
  static FF_INLINE Floats widen(Shorts x) { return Floats(zero_extend(x) << 16); }
  static FF_INLINE Shorts narrow(Floats x) {
#ifdef FF_AVX512
    // In assembly, because this library must also run without the instruction.
    if (__builtin_expect(__builtin_cpu_supports("avx512bf16"), true)) {
      Shorts rounded;
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
      return rounded;
    }
#endif
    const Bits bits = Bits(x);
    // Setting every bit of a NaN keeps the rounding from turning it into infinity.
    return to_shorts(((bits + 0x7fffu + (bits >> 16 & 1u)) | Bits(x != x)) >> 16);
  }
};

struct Float16 {
  using Scalar = uint16_t;
  using Vector = Shorts;
#if defined(FF_AVX2) || defined(FF_AVX512)
  using Halves = long long __attribute__((vector_size(2 * kLanes)));
  static FF_INLINE Floats widen(Shorts x) { return FF_X86(cvtph_ps)(Halves(x)); }
  static FF_INLINE Shorts narrow(Floats x) { return Shorts(FF_X86(cvtps_ph)(x, 0)); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static FF_INLINE Floats widen(Shorts x) {
    const Bits bits = zero_extend(x), size = bits & 0x7fffu;
    const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    const Bits normal = (size << 13) + kRebias;
    const Bits wide = size < 0x400u ? subnormal : size < 0x7c00u ? normal : normal + kRebias;
    return Floats(wide | (bits ^ size) << 16);
  }
  static FF_INLINE Shorts narrow(Floats x) {
    const Bits size = Bits(x) & 0x7fffffffu;
    // Beside 1/2, fp32's spacing is that of fp16's subnormals, so the addition rounds to them.
    const Bits subnormal = Bits(Floats(size) + .5f) - Bits(splat(.5f));
    const Bits normal = (size - kRebias + 0xfffu + (size >> 13 & 1u)) >> 13;
    const Bits beyond = 0x7c00u | (Bits(x != x) & 0x200u);
    const Bits half = Floats(size) < 0x1p-14f  ? subnormal
                      : Floats(size) < 0x1p16f ? normal
                                               : beyond;
    return to_shorts(half | (Bits(x) ^ size) >> 16);
  }
#endif
};

// A bool mask. It widens to all ones where a score is hidden.
struct HiddenWhereFalse {
  using Scalar = uint8_t;
  using Vector = Bytes;
  static FF_INLINE Ints widen(Bytes x) { return zero_extend(x) == 0u; }
};

template <class Body>
FF_INLINE void with_element(DType dtype, Body body) {
  if (dtype == DType::kFloat32) body(Float32{});
  else if (dtype == DType::kBFloat16) body(BFloat16{});
  else body(Float16{});
}

// The count of lanes in use is `Whole` in a loop's body and an int at its ragged end.
using Whole = std::integral_constant<int, kLanes>;

template <class Body>
FF_INLINE void for_each_vector(int begin, int end, Body body) {
  int column = begin;
#pragma GCC unroll 2
  for (; column + kLanes <= end; column += kLanes) body(column, Whole{});
  if (column < end) body(column, end - column);
}

template <class Count>
FF_INLINE Floats padded(Floats x, Count count, float filler) {
  if constexpr (std::is_same_v<Count, Whole>) return x;
  else return lane_index() < count ? x : splat(filler);
}

#ifdef FF_AVX512
FF_INLINE void store_first(float* target, int count, Floats x) {
  _mm512_mask_storeu_ps(target, (1u << count) - 1, x);
}
FF_INLINE void store_first(uint16_t* target, int count, Shorts x) {
  _mm256_mask_storeu_epi16(target, (1u << count) - 1, __m256i(x));
}
#endif

// With `kDense`, the caller promises a column stride of 1.
template <class Element, bool kDense = false>
class Row {
  using Scalar = typename Element::Scalar;
  using Vector = typename Element::Vector;

 public:
  FF_INLINE Row(const Matrix& matrix, int64_t index)
      : data_(matrix.row<Scalar>(index)), stride_(kDense ? 1 : matrix.column_stride) {}

  // Lanes past `count` read as zero bits.
  template <class Count>
  FF_INLINE auto read(int column, Count count) const {
    if (dense()) {
      if constexpr (std::is_same_v<Count, Whole>)
        return Element::widen(load<Vector>(data_ + column));
#if defined(FF_AVX2)
      else if constexpr (std::is_same_v<Scalar, float>)
        return Floats(_mm256_maskload_ps(data_ + column, Packed(lane_index() < count)));
#elif defined(FF_AVX512)
      else if constexpr (sizeof(Scalar) == 4)
        return Floats(_mm512_maskz_loadu_ps((1u << count) - 1, data_ + column));
      else if constexpr (sizeof(Scalar) == 2)
        return Element::widen(Shorts(_mm256_maskz_loadu_epi16((1u << count) - 1, data_ + column)));
      else return Element::widen(Bytes(_mm_maskz_loadu_epi8((1u << count) - 1, data_ + column)));
#endif
    }
    return Element::widen(gather(column, count));
  }

  template <class Count>
  FF_INLINE void write(int column, Count count, Floats x) const {
    const Vector vector = Element::narrow(x);
    if (std::is_same_v<Count, Whole> && dense()) store(data_ + column, vector);
#ifdef FF_AVX512
    else if (dense()) store_first(data_ + column, count, vector);
#endif
    else scatter(column, count, vector);
  }

  FF_INLINE void prefetch(int column) const { __builtin_prefetch(data_ + column); }

 private:
  FF_INLINE bool dense() const { return kDense || __builtin_expect(stride_ == 1, 1); }

  FF_INLINE Vector gather(int column, int count) const {
    Scalar lanes[kLanes] = {};
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) lanes[lane] = data_[(column + lane) * stride_];
    return load<Vector>(lanes);
  }

  FF_INLINE void scatter(int column, int count, Vector vector) const {
    Scalar lanes[kLanes];
    store(lanes, vector);
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) data_[(column + lane) * stride_] = lanes[lane];
  }

  Scalar* data_;
  int64_t stride_;
};

// Sums term(column, count) over a row. Four vectors are added up before they meet the running sum,
// which hides its latency, and a second level keeps long sums precise.
template <class Term>
FF_INLINE auto sum_over(int width, Term term) {
  constexpr int kChain = 128 * kLanes;
  using Sum = decltype(term(0, Whole{}));
  Sum total{};
  for (int begin = 0; begin < width; begin += kChain) {
    const int end = lesser(begin + kChain, width);
    Sum chain{};
    int column = begin;
    for (; column + 4 * kLanes <= end; column += 4 * kLanes) {
      Sum four = term(column, Whole{});
      unrolled<3>([&](auto i) FF_LAMBDA { four += term(column + (i + 1) * kLanes, Whole{}); });
      chain += four;
    }
    for (; column + kLanes <= end; column += kLanes) chain += term(column, Whole{});
    if (column < end) chain += term(column, end - column);
    total += chain;
  }
  return total;
}

}  // namespace ff
