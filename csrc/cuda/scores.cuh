// From a warp's products to logits, for both of attention's passes.
#pragma once

#include "common/sequence.h"
#include "cuda/launch.cuh"
#include "cuda/tile.cuh"
#include "cuda/tuning.cuh"

namespace ff {

// What a block of 16 x 16 scores needs: nothing, its addends, or plain arithmetic.
enum class Cover { kEmpty, kPartial, kWhole };

// What to add to a partial block: the bias, or -inf where hidden. It is known before the products,
// so a warp that finds nothing visible skips them. `KeysInRows` transposes the block.
template <bool KeysInRows>
FF_DEVICE Cover find_visible(const Attention& call, const Sequence& sequence, int head,
                             int first_query, int first_key, Sums& addends) {
  const Span queries{first_query, first_query + kWarpRows}, keys{first_key, first_key + kWarpRows};
  if (!call.mask && !call.bias && queries.end <= sequence.queries &&
      sequence.keys_of_all(queries).covers(keys))
    return Cover::kWhole;
  // A lane's elements lie at constant steps from its first, so only that one needs an address.
  const int query = first_query + (KeysInRows ? Sums::column(0) : Sums::row(0));
  const int key = first_key + (KeysInRows ? Sums::row(0) : Sums::column(0));
  const auto down = [](int e) { return KeysInRows ? Sums::column_step(e) : Sums::row_step(e); };
  const auto across = [](int e) { return KeysInRows ? Sums::row_step(e) : Sums::column_step(e); };
  const int lower = sequence.lower + query - key, upper = sequence.upper + query - key;
  bool in_band[8];
  FF_UNROLL
  for (int e = 0; e < 8; ++e) {
    in_band[e] = (down(e) < sequence.queries - query) & (across(e) < sequence.keys - key) &
                 (across(e) - down(e) >= lower) & (across(e) - down(e) <= upper);
    addends[e] = in_band[e] ? 0.f : kHidden;
  }
  const auto read = [&](const View& view, DType dtype, auto use) {
    Matrix corner = view.matrix(sequence.batch, head).from(query, key);
    corner.dtype = dtype;
    FF_UNROLL
    for (int e = 0; e < 8; ++e)
      if (in_band[e]) use(addends[e], read_one(corner, down(e), across(e)));
  };
  if (call.bias) {
    const auto take = [](float& addend, float bias) { addend = bias; };
    if (call.bias.dtype == DType::kFloat32) read(call.bias, DType::kFloat32, take);
    else if (call.bias.dtype == DType::kBFloat16) read(call.bias, DType::kBFloat16, take);
    else read(call.bias, DType::kFloat16, take);
  }
  if (call.mask)
    read(call.mask, DType::kBool,
         [](float& addend, float seen) { addend = seen ? addend : kHidden; });
  bool any = false;
  FF_UNROLL
  for (int e = 0; e < 8; ++e) any |= addends[e] != kHidden;
  return __any_sync(kWholeWarp, any) ? Cover::kPartial : Cover::kEmpty;
}

// A score, as a share of the softcap.
FF_DEVICE float squashed(const Attention& call, float product) {
  return tanhf(__fdividef(product * call.scale, call.softcap));
}

// Turns addends into logits. A scaled product is rounded on its own: fused into a later
// subtraction of the maximum, its rounding error could overflow exp.
FF_DEVICE void make_logits(const Attention& call, Cover cover, Sums products, Sums& addends) {
  if (call.softcap != 0.f) {
    FF_UNROLL
    for (int e = 0; e < 8; ++e) products[e] = __fmul_rn(squashed(call, products[e]), call.softcap);
  } else {
    FF_UNROLL
    for (int e = 0; e < 8; ++e) products[e] = __fmul_rn(products[e], call.scale);
  }
  if (cover == Cover::kPartial) {
    FF_UNROLL
    for (int e = 0; e < 8; ++e)
      products[e] = addends[e] == kHidden ? kHidden : products[e] + addends[e];
  }
  addends = products;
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
