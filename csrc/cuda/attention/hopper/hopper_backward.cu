// Attention's backward pass on Hopper, in five products a step. Each warpgroup holds the gradients
// of 64 keys and values while the queries stream past, and computes half of each step's d_q.
#include "cuda/attention/hopper/pipeline.cuh"
#include "cuda/attention/hopper/wgmma.cuh"
#include "cuda/attention/score_gradients.cuh"

namespace ff {
namespace {

template <int Size>
struct Backward {
  static constexpr int kQueries = hopper_backward_shape(Size).queries;
  static constexpr int kKeys = hopper_backward_shape(Size).keys;
  using Walk = TileWalk<Along::kQueries, kQueries>;

  struct Maps {
    QueryMap<kQueries> q, d_out;
    KeyMap<kKeys> k, v;
  };
  struct Keys {
    Tile<kKeys, Size> k, v;
  };
  struct Queries {
    Tile<kQueries, Size> q, d_out;
    RowTerms terms[kQueries];
  };
  struct Shared {
    Ring<Keys, 1> keys;
    Ring<Queries, 2> queries;
    Tile<kKeys, 64> d_scores[2][kQueries / 64];
    Work work[kConsumerWarps + 1];

    FF_DEVICE void initialise() {
      keys.initialise();
      queries.initialise();
    }
  };

  const Attention& call;
  const AttentionGradients& gradients;
  const BackwardPlan& plan;
  Shared& shared;
  const int warp;
  Work& work = shared.work[warp];
  unsigned key_turn = 0, query_turn = 0;

  FF_DEVICE int own_half() const { return 64 * (warp / 4); }

  // Calls body(walk) with `work` set to each of the block's tiles of keys. The grid is (sequence
  // and KV head, tile).
  template <class Body>
  FF_DEVICE void for_each_tile(Body body) {
    const auto start_tile = [&](int index, int kv_head, int key) {
      publish_to_warp(work, key_tile<kKeys>(call, gradients, plan, index, kv_head, key));
    };
    const unsigned problem = blockIdx.x / plan.tile_blocks;
    start_tile(problem / call.kv_heads, problem % call.kv_heads,
               blockIdx.x % plan.tile_blocks * kKeys);
    while (uniform(work.keys.begin < keys_with_gradients(call, work.sequence))) {
      Walk walk(call, plan, work);
      body(walk);
      start_tile(work.index, work.kv_head, work.keys.begin + plan.tile_blocks * kKeys);
    }
  }

  FF_DEVICE void produce(const Maps& maps) {
    for_each_tile([&](Walk& walk) {
      if (walk.done()) return;
      shared.keys.fill(key_turn++, [&](Keys& keys, Barrier& full) {
        maps.k.fetch(keys.k, work, work.keys.begin, full);
        maps.v.fetch(keys.v, work, work.keys.begin, full);
      });
      for (; !walk.done(); walk.advance(), walk.look_ahead()) {
        shared.queries.fill(query_turn++, [&](Queries& rows, Barrier& full) {
          const int head = walk.head(), query = walk.position();
          maps.q.fetch(rows.q, work, head, query, full);
          maps.d_out.fetch(rows.d_out, work, head, query, full);
          copy_bytes(rows.terms, plan.terms + work.buffer_row(plan, head, query),
                     sizeof(rows.terms), full);
        });
      }
    });
  }

  // Takes 64 of a step's queries, starts their share of d_v, and returns their d_scores.
  template <DType T, bool Plain>
  FF_DEVICE Factor<16, 64> differentiate(KeyPosition position, const Keys& keys,
                                         const Queries& rows, int first, Sums<16, Size>& d_v) {
    position.first_query += first;
    ScoreGradients<64> scores;
    const auto start_d_weights = [&] {
      start_product<T, Size>(scores.d_scores, rows_of(keys.v, own_half()),
                             rows_of(rows.d_out, first));
    };
    // Masks need the registers that the second product would fill.
    start_product<T, Size>(scores.weights, rows_of(keys.k, own_half()), rows_of(rows.q, first));
    if (Plain) start_d_weights();
    scores.template draw<Plain>(position);
    await<Plain>(scores.weights);
    scores.weights.template make_logits<Plain>(position);
    if (!Plain) start_d_weights();
    scores.find_weights(rows.terms + first);
    await<0>(scores.d_scores);
    auto weights =
        scores.template differentiate<T, Plain>(position, rows.terms + first, gradients.d_bias);

    const auto d_scores = scores.d_scores.template narrowed<T>();
    start_adding<T>(d_v, weights, columns_of(rows.d_out, 0, first));
    shared.d_scores[query_turn % 2][first / 64].put(16 * warp, d_scores);
    return d_scores;
  }

  template <DType T, bool Plain>
  FF_DEVICE void step(Walk& walk, const Keys& keys, Sums<16, Size>& d_k, Sums<16, Size>& d_v) {
    const KeyPosition position{
        call, work, walk.head(), walk.position(), work.keys.begin + 16 * warp, walk.whole()};
    walk.advance();
    const Queries& rows = shared.queries.acquire(query_turn);
    auto d_scores = differentiate<T, Plain>(position, keys, rows, 0, d_v);
    if constexpr (kQueries > 64) {
      start_adding<T>(d_k, d_scores, columns_of(rows.q));
      d_scores = differentiate<T, Plain>(position, keys, rows, 64, d_v);
    }
    fence_for_async_proxy();
    sync_at(1, kConsumerThreads);  // both warpgroups' d_scores are in place

    // The warpgroups share out whichever side of d_q is 128 long.
    const int row = kQueries > 64 ? own_half() : 0, column = Size > 64 ? own_half() : 0;
    Sums<16, 64> d_q;
    start_product<T, kKeys>(d_q, columns_of(shared.d_scores[query_turn % 2][row / 64]),
                            columns_of(keys.k, column));
    start_adding<T>(d_k, d_scores, columns_of(rows.q, 0, kQueries - 64));
    await<1>(d_v, d_q);
    const int query = position.first_query + row + 16 * (warp % 4);
    float* const sums = block_sums(plan, work.buffer_row(plan, position.first_head, query), column);
    unrolled<8>([&](int pair) {
      const int c = 2 * pair;
      add_four_atomically(sums + sum_index(4, 0, c), d_q.x[0][c], d_q.x[0][c + 1], d_q.x[1][c],
                          d_q.x[1][c + 1]);
    });
    await<0>(d_k);
    shared.queries.release(query_turn++);
  }

  template <DType T>
  FF_DEVICE void consume() {
    for_each_tile([&](Walk& walk) {
      Sums<16, Size> d_k = {}, d_v = {};
      if (!walk.done()) {
        const Keys& keys = shared.keys.acquire(key_turn);
        do {
          while (walk.plain()) step<T, true>(walk, keys, d_k, d_v);
          if (!walk.done()) step<T, false>(walk, keys, d_k, d_v);
          walk.look_ahead();
        } while (!walk.done());
        shared.keys.release(key_turn++);
      }
      write_key_gradients<T>(call, gradients, work, work.keys.begin + 16 * warp, d_k, d_v);
    });
  }
};

template <DType T, int Size>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_backward_kernel(const __grid_constant__ typename Backward<Size>::Maps maps,
                           const __grid_constant__ Attention call,
                           const __grid_constant__ AttentionGradients gradients,
                           const __grid_constant__ BackwardPlan plan) {
  auto& shared = *shared_memory<typename Backward<Size>::Shared>();
  const auto role = [&](int warp) { return Backward<Size>{call, gradients, plan, shared, warp}; };
  run_pipeline<40>(
      shared, [&](int warp) { role(warp).produce(maps); },
      [&](int warp) { role(warp).template consume<T>(); });
}

}  // namespace

void launch_hopper_backward(const Attention& call, const AttentionGradients& gradients,
                            const BackwardPlan& plan, Launch where) {
  const OnDevice guard(where.device);  // for the tensor maps
  with_type_and_size<64>(call, [&]<DType T, int Size>() {
    launch(hopper_backward_kernel<T, Size>, where, plan.blocks, kPipelineThreads,
           sizeof(typename Backward<Size>::Shared),
           {{call, call.q}, {call, gradients.d_out}, {call, call.k}, {call, call.v}}, call,
           gradients, plan);
  });
}

}  // namespace ff
