// Attention's forward pass. Each warp owns 16 queries and keeps an online softmax in registers,
// while the block streams keys and values through shared memory. Short sequences get small blocks.
#include "cuda/scores.cuh"

namespace ff {
namespace {

struct Plan {
  int tile_blocks;  // blocks per head; each strides over the query tiles
  int key_rows, stages;
};

// Over the four lanes that hold one row.
FF_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FF_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// A lane has a part of rows g and g + 8, its two halves.
template <DType T, int Size>
struct Running {
  Sums values[Size / 16];
  float maxima[2] = {kHidden, kHidden}, sums[2] = {};

  FF_DEVICE void scale_values(const float (&factors)[2]) {
    FF_UNROLL
    for (int block = 0; block < Size / 16; ++block) {
      FF_UNROLL
      for (int e = 0; e < 8; ++e) values[block][e] *= factors[Sums::half(e)];
    }
  }

  // Takes in kStepKeys keys.
  FF_DEVICE void step(const Attention& call, const Sequence& sequence, int head, int first_query,
                      int first_key, Tile<Size> q, Tile<Size> k, Tile<Size> v) {
    Sums logits[2];
    Cover cover[2];
    FF_UNROLL
    for (int part = 0; part < 2; ++part)
      cover[part] = find_visible<false>(call, sequence, head, first_query, first_key + 16 * part,
                                        logits[part]);
    if (cover[0] == Cover::kEmpty && cover[1] == Cover::kEmpty) return;

    float joint[2] = {maxima[0], maxima[1]};
    FF_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (cover[part] == Cover::kEmpty) continue;
      make_logits(call, cover[part], row_products<T>(q, k.from(16 * part)), logits[part]);
      FF_UNROLL
      for (int e = 0; e < 8; ++e)
        joint[Sums::half(e)] = fmaxf(joint[Sums::half(e)], logits[part][e]);
    }
    float shifts[2], factors[2];
    uint32_t kept[2] = {~0u, ~0u};
    FF_UNROLL
    for (int half = 0; half < 2; ++half) {
      joint[half] = quad_max(joint[half]);
      shifts[half] = shift_for(joint[half]);
      factors[half] = fast_exp(maxima[half] - shifts[half]);
      maxima[half] = joint[half];
      sums[half] *= factors[half];
      const int64_t id = sequence.row_id(call, head, first_query + Sums::row(2 * half));
      if (call.dropout) kept[half] = keep_bits(call.dropout, id, first_key / 8 + lane_id() % 4);
    }
    scale_values(factors);
    FF_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (cover[part] == Cover::kEmpty) continue;
      Sums weights;
      FF_UNROLL
      for (int e = 0; e < 8; ++e) {
        weights[e] = fast_exp(logits[part][e] - shifts[Sums::half(e)]);
        sums[Sums::half(e)] += weights[e];
      }
      if (call.dropout) {
        FF_UNROLL
        for (int e = 0; e < 8; ++e)
          if (!(kept[Sums::half(e)] >> (4 * part + e / 4 * 2 + e % 2) & 1)) weights[e] = 0.f;
      }
      add_weighted_rows<T>(values, weights.narrowed<T>(), v.from(16 * part));
    }
  }

  // Adds the sink, normalises, and writes the statistics.
  FF_DEVICE void finish(const Attention& call, const Sequence& sequence, int head,
                        int first_query) {
    const float sink = call.sinks ? call.sinks[head] : kHidden;
    float factors[2];
    FF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float shift = shift_for(fmaxf(maxima[half], sink)),
                  factor = fast_exp(maxima[half] - shift);
      const float sum = quad_sum(sums[half]) * factor + fast_exp(sink - shift),
                  inverse = inverse_or_zero(sum);
      factors[half] = factor * inverse * call.dropout.gain;
      const int query = first_query + Sums::row(2 * half);
      if (lane_id() % 4 || query >= sequence.queries) continue;
      const int64_t id = sequence.row_id(call, head, query);
      call.row_max[id] = shift;
      call.inverse_sum[id] = inverse;
      if (call.lse) call.lse[id] = shift + logf(sum);
    }
    scale_values(factors);
  }
};

template <DType T, int Size>
__global__ void __launch_bounds__(32 * kForwardWarps, Size <= 64 ? 3 : 2)
    attention_forward_kernel(const Attention call, const Plan plan) {
  const int problem = blockIdx.x / plan.tile_blocks, head = problem % call.heads;
  const int kv_head = head / (call.heads / call.kv_heads), height = blockDim.x / 32 * kWarpRows;
  const Sequence sequence = sequence_at(call, problem / call.heads);
  const Tile<Size> q{shared_memory()}, own_q = q.from(warp_id() * kWarpRows);
  const auto keys_in = [&](int stage) { return q.from(height + 2 * stage * plan.key_rows); };
  const auto values_in = [&](int stage) { return keys_in(stage).from(plan.key_rows); };

  // The last tiles see the most keys under causality, so they start first.
  for (int first = (plan.tile_blocks - 1 - blockIdx.x % plan.tile_blocks) * height;
       first < sequence.queries; first += plan.tile_blocks * height) {
    Span keys = sequence.keys_of_any({first, lesser(first + height, sequence.queries)});
    keys = keys.empty() ? Span{} : Span{keys.begin - keys.begin % kStepKeys, keys.end};
    const auto fetch_keys = [&](int key, int stage) {
      if (key < keys.end) {
        keys_in(stage).fetch(sequence.key_rows(call.k, kv_head).from(key), keys.end - key, call.dim,
                             plan.key_rows);
        values_in(stage).fetch(sequence.key_rows(call.v, kv_head).from(key), keys.end - key,
                               call.value_dim, plan.key_rows);
      }
      commit_copies();
    };
    if (!keys.empty())
      q.fetch(sequence.query_rows(call.q, head).from(first), sequence.queries - first, call.dim,
              height);
    fetch_keys(keys.begin, 0);

    const int first_query = first + warp_id() * kWarpRows;
    const Span own_keys = sequence.keys_of_any({first_query, first_query + kWarpRows});
    Running<T, Size> running;
    for (int key = keys.begin, stage = 0; key < keys.end;
         key += plan.key_rows, stage ^= plan.stages - 1) {
      await_copies<0>();
      __syncthreads();  // this stage has arrived, and no warp still reads the other
      if (plan.stages == 2) fetch_keys(key + plan.key_rows, stage ^ 1);
      for (int row = 0; row < plan.key_rows; row += kStepKeys) {
        if (own_keys.within({key + row, key + row + kStepKeys}).empty()) continue;
        running.step(call, sequence, head, first_query, key + row, own_q, keys_in(stage).from(row),
                     values_in(stage).from(row));
      }
      if (plan.stages == 1 && key + plan.key_rows < keys.end) {
        __syncthreads();
        fetch_keys(key + plan.key_rows, 0);
      }
    }
    running.finish(call, sequence, head, first_query);
    own_q.template drain<T>(running.values, sequence.query_rows(call.out, head).from(first_query),
                            sequence.queries - first_query, call.value_dim);
    __syncthreads();  // before another tile of queries is fetched
  }
}

}  // namespace

void attention_forward(const Attention& call, Launch where) {
  const int warps = clamped(ceil_div(call.max_queries, kWarpRows), 1, kForwardWarps),
            height = warps * kWarpRows;
  Plan plan;
  plan.tile_blocks = greater(ceil_div(call.max_queries, height), 1);
  plan.key_rows = call.max_keys <= kStepKeys ? kStepKeys : kForwardKeys;
  plan.stages = call.max_keys <= plan.key_rows ? 1 : 2;
  with_type_and_size(call, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    launch(attention_forward_kernel<decltype(type)::value, kSize>, where,
           call.sequences * call.heads * plan.tile_blocks, 32 * warps,
           (height + 2 * plan.stages * plan.key_rows) * Tile<kSize>::kRowBytes, call, plan);
  });
}

}  // namespace ff
