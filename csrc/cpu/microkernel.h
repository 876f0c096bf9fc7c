// The register tile of every matrix product. A lane is 32 bits, and its type says what they hold:
// one fp32, two bf16 or four int8, which follow each other along the depth.
#pragma once

#include "cpu/gemm.h"

namespace ff {

struct Singles {
  using Sum = Floats;
  // A lane of the right factor meets this many lanes of the left one, part by part.
  static constexpr int kParts = 1;

  static FF_INLINE Floats spread(const float* lane) { return splat(*lane); }
  static FF_INLINE Floats part(Floats lanes, int) { return lanes; }
  static FF_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
    return multiply_add(a, b, sum);
  }
};

// sums += a * b, over `depth` rows of b, each of which `each_step` is shown.
template <class Lane, int Rows, int Vectors, class EachStep>
FF_INLINE void accumulate(Factor a, Panel b, int depth, typename Lane::Sum (&sums)[Rows][Vectors],
                          EachStep each_step) {
#pragma GCC unroll 2
  for (int step = 0; step < depth; ++step, b.data += b.stride) {
    each_step(b.data);
    unrolled<Lane::kParts>([&](auto part) FF_LAMBDA {
      Floats right[Vectors];
      unrolled<Vectors>([&](auto v)
                            FF_LAMBDA { right[v] = Lane::part(load(b.data + v * kLanes), part); });
      unrolled<Rows>([&](auto r) FF_LAMBDA {
        const Floats left = Lane::spread(a.data + r * a.row_stride);
        unrolled<Vectors>(
            [&](auto v) FF_LAMBDA { sums[r][v] = Lane::add_product(left, right[v], sums[r][v]); });
      });
      a.data += a.depth_stride;
    });
  }
}

}  // namespace ff
