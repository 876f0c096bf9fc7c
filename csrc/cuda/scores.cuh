// From a warp's products to logits, for both of attention's passes.
#pragma once

#include "common/sequence.h"
#include "cuda/launch.cuh"
#include "cuda/tile.cuh"
#include "cuda/tuning.cuh"

namespace ff {

// What to add to 16 x 16 scores: the bias, or -inf where hidden. It is known before the products,
// so a warp that finds nothing visible skips them. `KeysInRows` transposes the block.
template <bool KeysInRows>
FF_DEVICE bool find_visible(const Attention& call, const Sequence& sequence, int head,
                            int first_query, int first_key, Sums& addends) {
  const Span queries{first_query, first_query + kWarpRows}, keys{first_key, first_key + kWarpRows};
  if (!call.mask && !call.bias && queries.end <= sequence.queries &&
      sequence.keys_of_all(queries).covers(keys))
    return true;
  const Matrix mask = call.mask.matrix(sequence.batch, head),
               bias = call.bias.matrix(sequence.batch, head);
  bool any = false;
  FF_UNROLL
  for (int e = 0; e < 8; ++e) {
    const int query = first_query + (KeysInRows ? Sums::column(e) : Sums::row(e));
    const int key = first_key + (KeysInRows ? Sums::row(e) : Sums::column(e));
    const bool in_band = query < sequence.queries && sequence.keys_of(query).covers({key, key + 1});
    const bool allowed = in_band && (!mask || *element<uint8_t>(mask, query, key));
    const float addend = in_band && bias ? read_one(bias, query, key) : 0.f;
    addends[e] = allowed ? addend : kHidden;
    any |= addends[e] != kHidden;
  }
  return __any_sync(kWholeWarp, any);
}

// Also gives the softcap's derivative. The product is rounded on its own: fused into a later
// subtraction of the maximum, its rounding error could overflow exp.
FF_DEVICE float make_logit(const Attention& call, float product, float addend, float& slope) {
  float score = __fmul_rn(product, call.scale);
  slope = 1.f;
  if (call.softcap != 0.f) {
    const float squashed = tanhf(__fdividef(score, call.softcap));
    score = __fmul_rn(squashed, call.softcap);
    slope -= squashed * squashed;
  }
  return addend == kHidden ? kHidden : score + addend;
}

// Calls body(the element type, the head size rounded up to a compiled one).
template <class Body>
void with_type_and_size(const Attention& call, Body body) {
  const auto with_size = [&](auto type) {
    const int size = greater(call.dim, call.value_dim);
    if (size <= 32) body(type, std::integral_constant<int, 32>{});
    else if (size <= 64) body(type, std::integral_constant<int, 64>{});
    else body(type, std::integral_constant<int, 128>{});
  };
  if (call.q.dtype == DType::kBFloat16) with_size(Type<DType::kBFloat16>{});
  else with_size(Type<DType::kFloat16>{});
}

}  // namespace ff
