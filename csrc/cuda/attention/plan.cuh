// What the host decides about a call, and the launchers that take the decision.
#pragma once

#include "common/sequence.h"
#include "cuda/launch.cuh"
#include "cuda/tuning.cuh"

namespace ff {

// What a mask or a bias does to each cell of kCell x kCell scores. An axis along which it
// broadcasts has stride 0. Without `cells`, every tile counts as visible and altered.
struct MaskSummary {
  static constexpr uint8_t kVisible = 1;  // some score is
  static constexpr uint8_t kAltered = 2;  // some score is hidden, or has a bias other than 0

  uint8_t* cells;
  int64_t batch_stride, head_stride;
  int row_stride, column_stride;
};

struct Plan {
  MaskSummary mask, bias;
  bool plain;       // whether a tile that nothing hides needs only the scale
  int tile_blocks;  // for each head; they stride over its tiles, since a length may exceed its hint
  int64_t blocks;   // over all heads
};

// A row's softmax over some of its keys.
struct alignas(8) RowState {
  float max, sum;
};

struct ForwardPlan : Plan {
  // With several splits of the keys, each leaves its unnormalised share, and a kernel merges them.
  int splits;
  RowState* split_states;  // (splits, rows)
  float* split_values;     // (splits, rows, value_dim)
};

// All that the backward pass knows of a query. A weight is exp2(2 * (logit - max) + log_inverse),
// and its score's gradient is weight * (gain * d_weight - delta).
struct alignas(16) RowTerms {
  float max, log_inverse, gain, delta;
};

struct BackwardPlan : Plan {
  // A sequence of at most this many keys has one tile, which writes d_q itself. For a longer one,
  // the tiles add into `d_q_sums`.
  int direct_keys;
  // Whether the main kernel also prepares and finishes its queries, which needs one block a head.
  bool single_kernel;
  // Both buffers give each sequence a multiple of `step` rows, so that steps need no bounds.
  int step, size;
  int64_t head_rows;
  RowTerms* terms;
  float* d_q_sums;  // rows of `size` floats, ordered as lanes hold them; see `sum_index`
  int lane_floats;  // how many floats one atomic instruction adds
};

FF_INLINE int64_t count_rows(const Attention& call) {
  return call.batch * call.heads * call.queries;
}

// The compiled head size that holds the call's.
inline int padded_size(const Attention& call) {
  const int size = greater(call.dim, call.value_dim);
  return size <= 32 ? 32 : size <= 64 ? 64 : 128;
}

template <class Body>
void with_half_type(const Attention& call, Body body) {
  if (call.q.dtype == DType::kBFloat16) body(Type<DType::kBFloat16>{});
  else body(Type<DType::kFloat16>{});
}

// Calls body.operator()<the element type, the padded head size>().
template <int Smallest = 32, class Body>
void with_type_and_size(const Attention& call, Body body) {
  with_half_type(call, [&]<DType T>(Type<T>) {
    const int size = padded_size(call);
    if (size == 128) body.template operator()<T, 128>();
    else if (size == 64) body.template operator()<T, 64>();
    else body.template operator()<T, Smallest>();
  });
}

// Each takes the block shape of tuning.cuh that the plan was made for.
void launch_forward(const Attention&, const ForwardPlan&, bool small, Launch);
void launch_backward(const Attention&, const AttentionGradients&, const BackwardPlan&, bool small,
                     Launch);
void launch_hopper_forward(const Attention&, const ForwardPlan&, Launch);
void launch_hopper_backward(const Attention&, const AttentionGradients&, const BackwardPlan&,
                            Launch);

void summarise(const Attention&, const View&, const MaskSummary&, int64_t cells, Launch);
void merge_splits(const Attention&, const ForwardPlan&, Launch);
void prepare_queries(const Attention&, const AttentionGradients&, const BackwardPlan&, Launch);
void finish_queries(const Attention&, const AttentionGradients&, const BackwardPlan&, Launch);

}  // namespace ff
