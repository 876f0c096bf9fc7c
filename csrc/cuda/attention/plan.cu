// Chooses the kernels and the grid for an attention call, and launches them.
#include "cuda/attention/plan.cuh"

#include <utility>

namespace ff {
namespace {

#ifdef FF_HOPPER
constexpr bool kHopperBuilt = true;
#else
constexpr bool kHopperBuilt = false;
#endif

Attention simplified(Attention call) {
  call.max_queries = lesser<int64_t>(call.max_queries, call.queries);
  call.max_keys = lesser<int64_t>(call.max_keys, call.keys);
  if (call.dropout.threshold == 0) call.dropout.seed = nullptr;
  return call;
}

// Both passes decide alike, so that the same instructions make their scores.
bool suits_hopper(const Attention& call, Launch where) {
  return kHopperBuilt && call.max_queries > kSmallForwardQueries &&
         call.max_keys > hopper_forward_shape().keys && call.softcap == 0.f && !call.pages &&
         capability(where.device) == 90;
}

// A mask's or a bias's summary, from its place in the scratch memory to the kernel that fills it.
class Summariser {
 public:
  Summariser(const Attention& call, const View& view, MaskSummary& summary, DeviceScratch& scratch)
      : call_(call), view_(view), summary_(summary) {
    if (!view || call.keys < kFewestSummarisedKeys) return;
    cells_ = 1;
    const auto axis = [&](int64_t view_stride, int64_t size) {
      return view_stride ? std::exchange(cells_, cells_ * size) : 0;
    };
    summary.column_stride = axis(view.column_stride, ceil_div(call.keys, kCell));
    summary.row_stride = axis(view.row_stride, ceil_div(call.queries, kCell));
    summary.head_stride = axis(view.head_stride, call.heads);
    summary.batch_stride = axis(view.batch_stride, call.batch);
    summary.cells = scratch.take<uint8_t>(cells_);
  }

  void run(Launch where) const {
    if (cells_) summarise(call_, view_, summary_, cells_, where);
  }

 private:
  const Attention& call_;
  const View& view_;
  const MaskSummary& summary_;
  int64_t cells_ = 0;
};

// Completes the plan, which must have taken its own scratch memory. Returns false if that ran out.
bool start(const Attention& call, Plan& plan, Launch where) {
  plan.plain = call.softcap == 0.f && !call.dropout && !call.alibi_slopes && !call.pages;
  const Summariser mask(call, call.mask, plan.mask, *where.scratch);
  const Summariser bias(call, call.bias, plan.bias, *where.scratch);
  if (!where.scratch->sufficed()) return false;
  mask.run(where);
  bias.run(where);
  return true;
}

// As many as fill the chip in one wave.
int count_splits(const Attention& call, int64_t blocks, bool small, Launch where) {
  const int64_t in_band = call.band.left + call.band.right + call.max_queries;
  const int64_t most =
      lesser<int64_t>(call.max_keys, in_band) / (kFewestSplitSteps * forward_shape(small).keys);
  return clamped<int64_t>(lesser(resident_blocks(small) * where.workers / blocks, most), 1,
                          kMostSplits);
}

}  // namespace

void attention_forward(const Attention& given, Launch where) {
  const Attention call = simplified(given);
  const int group = call.heads / call.kv_heads;
  const bool hopper = suits_hopper(call, where);
  // A small block counts the rows of a whole group in 32 bits.
  const bool small = call.max_queries <= kSmallForwardQueries && call.queries * group < 1 << 30;
  const BlockShape shape = hopper ? hopper_forward_shape() : forward_shape(small);

  ForwardPlan plan{};
  plan.tile_blocks = greater(ceil_div(call.max_queries * (small ? group : 1), shape.queries), 1);
  plan.blocks = call.sequences * (small ? call.kv_heads : call.heads) * plan.tile_blocks;
  plan.splits = hopper ? 1 : count_splits(call, plan.blocks, small, where);
  if (plan.splits > 1) {
    const int64_t rows = plan.splits * count_rows(call);
    plan.split_states = where.scratch->take<RowState>(rows);
    plan.split_values = where.scratch->take<float>(rows * call.value_dim);
  }
  if (!start(call, plan, where)) return;

  if (!hopper) launch_forward(call, plan, small, where);
  else if constexpr (kHopperBuilt) launch_hopper_forward(call, plan, where);
  if (plan.splits > 1) merge_splits(call, plan, where);
}

// With one worker, a single block takes all of a head's keys, so that d_q's sums are repeatable.
void attention_backward(const Attention& given, const AttentionGradients& gradients, Launch where) {
  const Attention call = simplified(given);
  const bool hopper = suits_hopper(call, where);
  const int size = greater(padded_size(call), hopper ? 64 : 0);
  const bool small = call.max_keys <= backward_shape(size, true).keys;
  const BlockShape shape = hopper ? hopper_backward_shape(size) : backward_shape(size, small);

  BackwardPlan plan{};
  plan.single_kernel = call.max_keys <= shape.keys;
  plan.tile_blocks =
      plan.single_kernel || where.workers == 1 ? 1 : ceil_div(call.max_keys, shape.keys);
  plan.blocks = call.sequences * call.kv_heads * plan.tile_blocks;
  plan.direct_keys = hopper ? 0 : shape.keys;
  plan.step = shape.queries;
  plan.size = size;
  plan.lane_floats = hopper ? 4 : 1;
  plan.head_rows =
      round_up(call.queries, plan.step) + (call.query_offsets ? call.sequences * plan.step : 0);
  const int64_t rows = call.batch * call.heads * plan.head_rows;
  plan.terms = where.scratch->take<RowTerms>(rows);
  // Not `max_keys`, which for packed sequences is only a hint.
  if (call.keys > plan.direct_keys) plan.d_q_sums = where.scratch->take<float>(rows * size);
  if (!start(call, plan, where)) return;
  plan.plain &= !gradients.d_bias;

  if (!plan.single_kernel) prepare_queries(call, gradients, plan, where);
  if (!hopper) launch_backward(call, gradients, plan, small, where);
  else if constexpr (kHopperBuilt) launch_hopper_backward(call, gradients, plan, where);
  if (!plan.single_kernel) finish_queries(call, gradients, plan, where);
}

}  // namespace ff
