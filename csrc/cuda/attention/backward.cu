// Attention's backward pass on mma.sync, in five products a step. A block holds a tile of keys, 16
// to a warp, and streams the queries past them. The product for d_q needs every warp's d_scores, so
// it runs one step late, which leaves one barrier a step.
#include "cuda/attention/mma.cuh"
#include "cuda/attention/score_gradients.cuh"

namespace ff {
namespace {

template <DType T, int Size, bool Small>
struct Backward {
  static constexpr BlockShape kShape = backward_shape(Size, Small);
  static constexpr int kQueries = kShape.queries, kKeys = kShape.keys, kThreads = 32 * kShape.warps;
  // A warp's share of a step's d_q is 16 rows of this many columns.
  static constexpr int kRowWarps = kQueries / 16, kQueryColumns = Size * kRowWarps / kShape.warps;
  using Walk = TileWalk<Along::kQueries, kQueries>;

  struct Stage {
    Tile<kQueries, Size> q, d_out;
  };
  struct Shared {
    Tile<kKeys, Size> k;
    Stage stages[2];
    Tile<kKeys, kQueries> d_scores[2];
    RowTerms terms[2][kQueries];
    Work work;

    // The values pass through here on their way to registers, before the first step.
    FF_DEVICE Tile<kKeys, Size>& v() { return reinterpret_cast<Tile<kKeys, Size>&>(stages[1]); }
    static_assert(sizeof(k) <= sizeof(Stage) + sizeof(d_scores));
  };

  const Attention& call;
  const AttentionGradients& gradients;
  const BackwardPlan& plan;
  Shared& shared;
  const Work& work;
  Sums<16, Size> d_k = {}, d_v = {};
  Factor<16, Size> v;
  int stage = 0, last_head = -1, last_query = 0;  // the step whose d_q is still to do

  FF_DEVICE int own_key() const { return work.keys.begin + 16 * warp_id(); }

  FF_DEVICE void fetch_keys(Tile<kKeys, Size>& tile, const View& view) {
    fetch<kThreads>(tile, view, key_row(view, work.sequence, work.kv_head, work.keys.begin),
                    work.sequence.keys - work.keys.begin);
  }

  FF_DEVICE void fetch_queries(int into, int head, int query) {
    const auto fetch_rows = [&](Tile<kQueries, Size>& tile, const View& view, int stream) {
      const uint16_t* first =
          work.streams[stream] + head * view.head_stride + query * view.row_stride;
      fetch<kThreads>(tile, view, first, work.sequence.queries - query);
    };
    fetch_rows(shared.stages[into].q, call.q, 0);
    fetch_rows(shared.stages[into].d_out, gradients.d_out, 1);
    if (threadIdx.x < kQueries)
      copy_async(&shared.terms[into][threadIdx.x],
                 plan.terms + work.buffer_row(plan, head, query) + threadIdx.x, true);
  }

  template <bool Plain>
  FF_DEVICE void add_query_gradient() {
    const int row = warp_id() % kRowWarps * 16, column = warp_id() / kRowWarps * kQueryColumns;
    Sums<16, kQueryColumns> d_q = {};
    add_product<T, kKeys>(d_q, columns_of(shared.d_scores[stage ^ 1], row),
                          columns_of(shared.k, column));
    const int query = last_query + row;
    if (!Plain && uniform(work.sequence.keys <= plan.direct_keys)) {
      d_q.scale(call.scale);
      return d_q.template store<T>(
          query_row(gradients.d_q, work.sequence, last_head, query) + column,
          gradients.d_q.row_stride, work.sequence.queries - query, call.dim - column);
    }
    float* const sums = block_sums(plan, work.buffer_row(plan, last_head, query), column);
    d_q.each([&](float& x, int r, int c) { add_atomically(sums + sum_index(1, r, c), x); });
  }

  template <bool Plain>
  FF_DEVICE void step(Walk& walk) {
    const KeyPosition position{call, work, walk.head(), walk.position(), own_key(), walk.whole()};
    walk.advance();
    if (!Plain) walk.look_ahead();
    await_tiles();  // this step's queries, and the last step's d_scores
    if (Plain || !walk.done()) fetch_queries(stage ^ 1, walk.head(), walk.position());
    if (Plain || uniform(last_head >= 0)) add_query_gradient<Plain>();

    const Stage& rows = shared.stages[stage];
    ScoreGradients<kQueries> scores{};
    scores.template draw<Plain>(position);
    add_product<T, Size>(scores.weights, rows_of(shared.k, 16 * warp_id()), rows_of(rows.q));
    scores.weights.template make_logits<Plain>(position);
    scores.find_weights(shared.terms[stage]);
    add_product<T, Size>(scores.d_scores, v, rows_of(rows.d_out));
    const auto weights =
        scores.template differentiate<T, Plain>(position, shared.terms[stage], gradients.d_bias);
    add_product<T, kQueries>(d_v, weights, columns_of(rows.d_out));
    if (!Plain && call.softcap != 0.f) {
      Sums<16, kQueries> products = {};
      add_product<T, Size>(products, rows_of(shared.k, 16 * warp_id()), rows_of(rows.q));
      scores.through_softcap(call, products);
    }
    const auto d_scores = scores.d_scores.template narrowed<T>();
    shared.d_scores[stage].put(16 * warp_id(), d_scores);
    add_product<T, kQueries>(d_k, d_scores, columns_of(rows.q));
    stage ^= 1;
    last_head = position.first_head;
    last_query = position.first_query;
  }

  FF_DEVICE void run() {
    Walk walk(call, plan, work);
    if (!walk.done()) {
      __syncthreads();  // the terms are written
      fetch_keys(shared.k, call.k);
      fetch_keys(shared.v(), call.v);
      fetch_queries(0, walk.head(), walk.position());
      await_tiles();
      unrolled<Size / 16>([&](int depth) {
        v.blocks[0][depth] = rows_of(shared.v(), 16 * warp_id()).left(0, depth);
      });
      do {
        step<false>(walk);
        if constexpr (!Small)
          if (uniform(work.sequence.keys > plan.direct_keys))
            while (walk.plain() & walk.knows_next()) step<true>(walk);
      } while (!walk.done());
      __syncthreads();  // the last step's d_scores
      add_query_gradient<false>();
    }
    write_key_gradients<T>(call, gradients, work, own_key(), d_k, d_v);
  }
};

// The grid is (sequence and KV head, tile of keys).
template <DType T, int Size, bool Small>
__global__ void __launch_bounds__(Backward<T, Size, Small>::kThreads,
                                  Small ? (Size <= 64 ? 3 : 2) : 1)
    attention_backward_kernel(const __grid_constant__ Attention call,
                              const __grid_constant__ AttentionGradients gradients,
                              const __grid_constant__ BackwardPlan plan) {
  using Block = Backward<T, Size, Small>;
  auto& shared = *shared_memory<typename Block::Shared>();
  Work& work = shared.work;
  const int problem = blockIdx.x / plan.tile_blocks;
  const auto start_tile = [&](int index, int kv_head, int key) {
    publish(work, key_tile<Block::kKeys>(call, gradients, plan, index, kv_head, key));
  };
  const auto for_own_queries = [&](auto body) {
    FF_ROLLED
    for (int head = work.heads.begin; uniform(head < work.heads.end); ++head)
      for_query_blocks(call, gradients, plan, work.sequence, work.index, head, warp_id(),
                       Block::kShape.warps, body);
  };

  start_tile(problem / call.kv_heads, problem % call.kv_heads,
             blockIdx.x % plan.tile_blocks * Block::kKeys);
  if (plan.single_kernel) for_own_queries([](const QueryBlock& block) { block.prepare<T>(); });
  while (uniform(work.keys.begin < keys_with_gradients(call, work.sequence))) {
    Block{call, gradients, plan, shared, work}.run();
    const int next = work.keys.begin + plan.tile_blocks * Block::kKeys;
    if (uniform(next >= keys_with_gradients(call, work.sequence))) break;
    start_tile(work.index, work.kv_head, next);
  }
  // Only a packed sequence that is longer than its hint has sums to finish here.
  if (!plan.single_kernel || uniform(work.sequence.keys <= plan.direct_keys)) return;
  __syncthreads();  // every warp has added its share
  for_own_queries([](const QueryBlock& block) { block.finish<T>(); });
}

template <DType T, int Size, bool Small>
void launch_shape(const Attention& call, const AttentionGradients& gradients,
                  const BackwardPlan& plan, Launch where) {
  using Block = Backward<T, Size, Small>;
  launch(attention_backward_kernel<T, Size, Small>, where, plan.blocks, Block::kThreads,
         sizeof(typename Block::Shared), call, gradients, plan);
}

}  // namespace

void launch_backward(const Attention& call, const AttentionGradients& gradients,
                     const BackwardPlan& plan, bool small, Launch where) {
  with_type_and_size(call, [&]<DType T, int Size>() {
    (small ? launch_shape<T, Size, true> : launch_shape<T, Size, false>)(call, gradients, plan,
                                                                         where);
  });
}

}  // namespace ff
