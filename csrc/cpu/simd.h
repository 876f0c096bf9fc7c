// One vector type for every instruction set, through the compiler's vector extensions.
// Intrinsics appear only where the compiler would not find the instruction itself.
#pragma once

#include <cstring>
#include <limits>
#include <utility>

#include "common/params.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// Tests set FF_LANES to run the 16-lane logic on a processor without AVX-512.
#ifndef FF_LANES
#if defined(__AVX512F__)
#define FF_LANES 16
#elif defined(__AVX2__)
#define FF_LANES 8
#else
#define FF_LANES 4
#endif
#endif

#if defined(__AVX512F__) && FF_LANES == 16
#define FF_X86(name) _mm512_##name
#define FF_AVX512
#elif defined(__AVX2__) && FF_LANES == 8
#define FF_X86(name) _mm256_##name
#define FF_AVX2
#elif defined(__SSE2__) && FF_LANES == 4
#define FF_X86(name) _mm_##name
#define FF_SSE2
#endif

#define FF_LAMBDA __attribute__((always_inline))

namespace ff {

constexpr int kLanes = FF_LANES;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
// The vector type that x86 integer intrinsics take.
using Packed = long long __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
FF_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
FF_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

FF_INLINE Floats splat(float x) { return x - Floats{}; }

// Calls body(0), ..., body(N - 1) with constants, so that arrays of vectors stay in registers.
template <int N, class Body>
FF_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) FF_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

template <class Vector = Ints, int N = kLanes, class Lane>
FF_INLINE Vector from_lanes(Lane lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>)
             FF_LAMBDA { return Vector{lane(I)...}; }(std::make_integer_sequence<int, N>{});
}

FF_INLINE Ints lane_index() {
  return from_lanes([](int lane) { return lane; });
}

// Lane i of the result is lane source(i) of a followed by b.
template <class Source>
FF_INLINE Floats shuffle(Floats a, Floats b, Source source) {
#ifdef __clang__
  return [&]<int... I>(std::integer_sequence<int, I...>) FF_LAMBDA {
    return __builtin_shufflevector(a, b, Source{}(I)...);
  }(std::make_integer_sequence<int, kLanes>{});
#else
  return __builtin_shuffle(a, b, from_lanes(source));
#endif
}

FF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(FF_AVX2) || defined(FF_AVX512)
  return FF_X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

// Gives b when either is NaN.
FF_INLINE Floats maximum(Floats a, Floats b) {
#ifdef FF_X86
  return FF_X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

// Every lane of the result holds the reduction.
template <int Distance = kLanes / 2, class Combine>
FF_INLINE Floats across_lanes(Floats x, Combine combine) {
  x = combine(x, shuffle(x, x, [](int lane) { return lane ^ Distance; }));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(x, combine);
  return x;
}

FF_INLINE float lane_sum(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) FF_LAMBDA { return a + b; })[0];
}

FF_INLINE float lane_max(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) FF_LAMBDA { return maximum(a, b); })[0];
}

// Lane r of the result is the sum of rows[r], in three instructions a row.
template <int Count = kLanes>
FF_INLINE Floats row_sums(const Floats* rows) {
  if constexpr (Count == 1) {
    return rows[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = row_sums<kHalf>(rows), b = row_sums<kHalf>(rows + kHalf);
    return shuffle(a, b, [](int i) { return i & kHalf ? i + kLanes : i; }) +
           shuffle(a, b, [](int i) { return (i ^ kHalf) + (i & kHalf ? kLanes : 0); });
  }
}

// Transposes the 4 x 4 block in each 128-bit part, which needs no shuffle across parts.
FF_INLINE void transpose_quads(Floats (&x)[4]) {
  const auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  const auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; };
  const Floats a = shuffle(x[0], x[2], low), b = shuffle(x[0], x[2], high);
  const Floats c = shuffle(x[1], x[3], low), d = shuffle(x[1], x[3], high);
  x[0] = shuffle(a, c, low);
  x[1] = shuffle(a, c, high);
  x[2] = shuffle(b, d, low);
  x[3] = shuffle(b, d, high);
}

// Part p of the result is the four floats at source(p).
template <class Source>
FF_INLINE Floats load_quads(Source source) {
#if defined(FF_AVX2)
  return _mm256_loadu2_m128(source(1), source(0));
#elif defined(FF_AVX512)
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu2_m128(source(1), source(0))),
                            _mm256_loadu2_m128(source(3), source(2)), 1);
#else
  return from_lanes<Floats>([&](int lane) FF_LAMBDA { return source(lane / 4)[lane % 4]; });
#endif
}

// Tiny probabilities times values make subnormals, which cost some processors 100 cycles each.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace ff
