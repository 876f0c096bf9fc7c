// Attention's backward pass in one kernel. A block holds a tile of keys, 16 to a warp, and streams
// the queries past them. Scores are transposed, keys by queries.
//
// If a sequence's keys fit one tile, the queries' gradient is written once, with no atomics. For
// longer ones, Python passes a zeroed fp32 d_q, into which the tiles add.
#include "cuda/scores.cuh"

namespace ff {
namespace {

// The block's shared memory.
template <int Size>
struct Buffers {
  char* base;
  int keys;

  static constexpr int kStageRows = 3 * kWarpRows;
  FF_DEVICE Tile<Size> k() const { return {base}; }
  FF_DEVICE Tile<Size> v() const { return k().from(keys); }
  FF_DEVICE Tile<Size> q(int stage) const { return v().from(keys + stage * kStageRows); }
  FF_DEVICE Tile<Size> d_out(int stage) const { return q(stage).from(kWarpRows); }
  FF_DEVICE Tile<Size> out(int stage) const { return q(stage).from(2 * kWarpRows); }
  FF_DEVICE Tile<kWarpRows> d_scores() const { return {q(2).data}; }
  // The queries' maxima, then their inverse sums.
  FF_DEVICE float* stats() const { return reinterpret_cast<float*>(d_scores().from(keys).data); }
  // The keep bits of each query and Philox counter, then whether each warp saw anything.
  FF_DEVICE uint8_t* kept() const { return reinterpret_cast<uint8_t*>(stats() + 2 * kWarpRows); }
  FF_DEVICE uint8_t* live() const { return kept() + kWarpRows * counters(); }
  FF_INLINE int counters() const { return keys / 8 + 4; }

  int bytes() const {
    return (2 * keys + 2 * kStageRows) * Tile<Size>::kRowBytes + keys * Tile<kWarpRows>::kRowBytes +
           2 * kWarpRows * sizeof(float) + kWarpRows * counters() + keys / kWarpRows;
  }
};

// Sixteen queries of one head, against the block's keys.
struct Step {
  int head, first_query, first_key, stage;
};

// A lane's element e belongs to query slot(e) of its four.
FF_DEVICE int slot(int e) { return e / 4 * 2 + e % 2; }
FF_DEVICE int query_of_slot(int index) { return Sums::column(index / 2 * 4 + index % 2); }

template <DType T, int Size>
struct Block {
  const Attention& call;
  const AttentionGradients& gradients;
  const Sequence sequence;
  const Buffers<Size> shared;

  FF_DEVICE void fetch_queries(int head, int query, int stage) const {
    const auto fetch = [&](Tile<Size> tile, const View& view) {
      tile.fetch(sequence.query_rows(view, head).from(query), sequence.queries - query, view.width,
                 kWarpRows);
    };
    fetch(shared.q(stage), call.q);
    fetch(shared.d_out(stage), gradients.d_out);
    fetch(shared.out(stage), call.out);
  }

  FF_DEVICE void load_stats(Step step) const {
    if (warp_id() > 0) return;
    const int query = lesser(step.first_query + lane_id() % kWarpRows, sequence.queries - 1);
    shared.stats()[lane_id()] =
        (lane_id() < kWarpRows ? call.row_max
                               : call.inverse_sum)[sequence.row_id(call, step.head, query)];
  }

  // A draw serves keys that lie in different warps, so the block draws them together.
  FF_DEVICE void draw_dropout(Step step) const {
    const int counters = shared.counters();
    for (int index = threadIdx.x; index < kWarpRows * counters; index += blockDim.x) {
      const int64_t id = sequence.row_id(call, step.head, step.first_query + index / counters);
      shared.kept()[index] =
          keep_bits(call.dropout, id, step.first_key / kDropoutGroup * 4 + index % counters);
    }
  }

  FF_DEVICE bool is_kept(Step step, int e) const {
    const int key = step.first_key % kDropoutGroup + warp_id() * kWarpRows + Sums::row(e);
    const uint8_t bits =
        shared.kept()[Sums::column(e) * shared.counters() + key / kDropoutGroup * 4 + key % 8 / 2];
    return bits >> (key % kDropoutGroup / 8 * 2 + key % 2) & 1;
  }

  // d_out . out is computed as d_out . v will be. Where one key has all the weight the two then
  // cancel exactly, instead of leaving a rounding error for huge keys to scale.
  FF_DEVICE void find_deltas(Step step, float (&deltas)[4]) const {
    const Sums products = row_products<T>(shared.out(step.stage), shared.d_out(step.stage));
    FF_UNROLL
    for (int index = 0; index < 4; ++index) {
      const int query = step.first_query + query_of_slot(index),
                owner = query_of_slot(index) % 8 * 4 + lane_id() % 4;
      deltas[index] = __shfl_sync(kWholeWarp, products[index / 2 * 6 + index % 2], owner);
      if (query >= sequence.queries) continue;
      const int64_t id = sequence.row_id(call, step.head, query);
      if (gradients.d_lse) deltas[index] -= gradients.d_lse[id];
      if (step.first_key == 0 && threadIdx.x < 4) gradients.delta[id] = deltas[index];
    }
  }

  FF_DEVICE void add_to_bias(Step step, const Sums& d_logits, uint32_t visible) const {
    const int query = step.first_query + Sums::column(0);
    const int key = step.first_key + warp_id() * kWarpRows + Sums::row(0);
    const Matrix corner = gradients.d_bias.matrix(sequence.batch, step.head).from(query, key);
    FF_UNROLL
    for (int e = 0; e < 8; ++e)
      if (visible >> e & 1)
        atomicAdd(element<float>(corner, Sums::column_step(e), Sums::row_step(e)), d_logits[e]);
  }

  // Adds to this warp's d_k and d_v, and leaves its scores' gradients in shared memory.
  FF_DEVICE void differentiate(Step step, Sums (&d_k)[Size / 16], Sums (&d_v)[Size / 16]) const {
    const int row = warp_id() * kWarpRows;
    Sums weights;
    const Cover cover = find_visible<true>(call, sequence, step.head, step.first_query,
                                           step.first_key + row, weights);
    const bool live = cover != Cover::kEmpty;
    if (lane_id() == 0) shared.live()[warp_id()] = live;
    float deltas[4];
    if (!live) {
      if (step.first_key + row == 0) find_deltas(step, deltas);  // this warp writes them out
      return;
    }

    const auto products = [&] {
      return row_products<T>(shared.k().from(row), shared.q(step.stage));
    };
    make_logits(call, cover, products(), weights);
    uint32_t kept = ~0u, visible = 0;
    if (gradients.d_bias) {
      FF_UNROLL
      for (int e = 0; e < 8; ++e) visible |= uint32_t(weights[e] != kHidden) << e;
    }
    if (call.dropout) {
      FF_UNROLL
      for (int e = 0; e < 8; ++e) kept ^= uint32_t(!is_kept(step, e)) << e;
    }
    const float* stats = shared.stats();
    Sums survivors;
    FF_UNROLL
    for (int e = 0; e < 8; ++e) {
      weights[e] =
          fast_exp(weights[e] - stats[Sums::column(e)]) * stats[kWarpRows + Sums::column(e)];
      survivors[e] = kept >> e & 1 ? weights[e] : 0.f;
    }
    add_weighted_rows<T>(d_v, survivors.narrowed<T>(), shared.d_out(step.stage));

    Sums d_scores = row_products<T>(shared.v().from(row), shared.d_out(step.stage));
    find_deltas(step, deltas);
    FF_UNROLL
    for (int e = 0; e < 8; ++e) {
      const float d_weight = kept >> e & 1 ? d_scores[e] * call.dropout.gain : 0.f;
      d_scores[e] = weights[e] * (d_weight - deltas[slot(e)]);
    }
    if (gradients.d_bias) add_to_bias(step, d_scores, visible);
    if (call.softcap != 0.f) {
      // Multiplying again spares every other call the registers that these would wait in.
      const Sums again = products();
      FF_UNROLL
      for (int e = 0; e < 8; ++e) {
        const float share = squashed(call, again[e]);
        d_scores[e] *= 1.f - share * share;
      }
    }
    const Fragment narrow = d_scores.narrowed<T>();
    add_weighted_rows<T>(d_k, narrow, shared.q(step.stage));
    shared.d_scores().from(row).put(0, narrow);
  }

  // The warps share out the columns, and each sums over all the block's keys.
  FF_DEVICE void write_query_gradient(Step step) const {
    const Matrix target = sequence.query_rows(gradients.d_q, step.head).from(step.first_query);
    const int warps = blockDim.x / 32;
    const bool in_pairs = target.dtype == T && !step.first_key && in_chunks(target, call.dim);
    for (int block = warp_id(); 16 * block < call.dim; block += warps) {
      Sums d_q;
      for (int warp = 0; warp < warps; ++warp) {
        if (!shared.live()[warp]) continue;
        add_product<T>(d_q, shared.d_scores().from(warp * kWarpRows).transposed_fragment(0),
                       shared.k().from(warp * kWarpRows).transposed_fragment(block));
      }
      if (in_pairs) {
        FF_UNROLL
        for (int e = 0; e < 8; e += 2) {
          const int row = Sums::row(e), column = 16 * block + Sums::column(e);
          if (step.first_query + row < sequence.queries && column < call.dim)
            *reinterpret_cast<uint32_t*>(in_global(target.row<uint16_t>(row) + column)) =
                pack_pair<T>(d_q[e] * call.scale, d_q[e + 1] * call.scale);
        }
        continue;
      }
      FF_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = Sums::row(e), column = 16 * block + Sums::column(e);
        if (step.first_query + row >= sequence.queries || column >= call.dim) continue;
        const float value = d_q[e] * call.scale;
        if (target.dtype == DType::kFloat32) {
          atomicAdd(element<float>(target, row, column), value);
        } else {
          // A later tile exists only if a packed sequence is longer than its hint.
          uint16_t* narrow = element<uint16_t>(target, row, column);
          *narrow = uint16_t(pack_pair<T>(step.first_key ? value + widen<T>(*narrow) : value, 0.f));
        }
      }
    }
  }

  FF_DEVICE void run_tile(int kv_head, int first_key) const {
    const int keys = sequence.keys - first_key, group = call.heads / call.kv_heads;
    shared.k().fetch(sequence.key_rows(call.k, kv_head).from(first_key), keys, call.dim,
                     shared.keys);
    shared.v().fetch(sequence.key_rows(call.v, kv_head).from(first_key), keys, call.value_dim,
                     shared.keys);
    // The first tile visits every query, because each needs its delta and its gradient written.
    const Span queries =
        first_key ? sequence.queries_of_any({first_key, first_key + lesser(keys, shared.keys)})
                  : Span{0, sequence.queries};
    const int end_head = (kv_head + 1) * group;
    const auto after = [&](Step step) {
      const bool more = step.first_query + kWarpRows < queries.end;
      return Step{step.head + !more, more ? step.first_query + kWarpRows : queries.begin, first_key,
                  step.stage ^ 1};
    };
    const auto fetch_step = [&](Step step) {
      if (step.head < end_head) fetch_queries(step.head, step.first_query, step.stage);
      commit_copies();
    };

    Sums d_k[Size / 16], d_v[Size / 16];
    Step step{queries.empty() ? end_head : kv_head * group, queries.begin, first_key, 0};
    for (fetch_step(step); step.head < end_head; step = after(step)) {
      fetch_step(after(step));
      load_stats(step);
      if (call.dropout) draw_dropout(step);
      await_copies<1>();
      __syncthreads();  // this step's rows have arrived
      differentiate(step, d_k, d_v);
      __syncthreads();  // every warp's d_scores are in place
      write_query_gradient(step);
    }
    await_copies<0>();
    __syncthreads();  // the keys' rows are free to carry the results out

    FF_UNROLL
    for (int block = 0; block < Size / 16; ++block) {
      FF_UNROLL
      for (int e = 0; e < 8; ++e) {
        d_k[block][e] *= call.scale;
        d_v[block][e] *= call.dropout.gain;
      }
    }
    const int row = warp_id() * kWarpRows;
    shared.k().from(row).template drain<T>(
        d_k, sequence.key_rows(gradients.d_k, kv_head).from(first_key + row), keys - row, call.dim);
    shared.v().from(row).template drain<T>(
        d_v, sequence.key_rows(gradients.d_v, kv_head).from(first_key + row), keys - row,
        call.value_dim);
    __syncthreads();  // before another tile of keys is fetched
  }
};

// `Block` refers to the parameters, which without __grid_constant__ costs registers.
template <DType T, int Size>
__global__ void __launch_bounds__(2 * backward_keys(Size))
    attention_backward_kernel(const __grid_constant__ Attention call,
                              const __grid_constant__ AttentionGradients gradients,
                              const int tile_blocks) {
  const int problem = blockIdx.x / tile_blocks, keys = blockDim.x / 32 * kWarpRows;
  const Block<T, Size> block{
      call, gradients, sequence_at(call, problem / call.kv_heads), {shared_memory(), keys}};
  for (int first = blockIdx.x % tile_blocks * keys; first < greater(block.sequence.keys, 1);
       first += tile_blocks * keys)
    block.run_tile(problem % call.kv_heads, first);
}

}  // namespace

// With one worker, a single block takes all of a head's key tiles, so their sums are repeatable.
void attention_backward(const Attention& call, const AttentionGradients& gradients, Launch where) {
  with_type_and_size(call, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    const int keys = clamped(round_up(call.max_keys, kWarpRows), kWarpRows, backward_keys(kSize));
    const bool spread = gradients.d_q.dtype == DType::kFloat32 && where.workers > 1;
    const int tile_blocks = spread ? greater(ceil_div(call.max_keys, keys), 1) : 1;
    launch(attention_backward_kernel<decltype(type)::value, kSize>, where,
           call.sequences * call.kv_heads * tile_blocks, keys / kWarpRows * 32,
           Buffers<kSize>{nullptr, keys}.bytes(), call, gradients, tile_blocks);
  });
}

}  // namespace ff
