// Attention's forward pass on Hopper. Each warpgroup owns 64 queries. Its softmax of one tile runs
// while the tensor cores weigh the values of the tile before, and then serve the other warpgroup.
#include "cuda/attention/hopper/pipeline.cuh"
#include "cuda/attention/hopper/wgmma.cuh"
#include "cuda/attention/online_softmax.cuh"

namespace ff {
namespace {

constexpr int kQueries = hopper_forward_shape().queries, kKeys = hopper_forward_shape().keys;
using Walk = TileWalk<Along::kKeys, kKeys>;
using QueryPosition = ScorePosition<Layout::kQueryRows>;

struct Maps {
  QueryMap<kQueries> q;
  KeyMap<kKeys> k, v;
};

template <int Size>
struct Shared {
  Ring<Tile<kQueries, Size>, 2> q;
  Ring<Tile<kKeys, Size>, 2> k, v;
  Work work[kConsumerWarps + 1];

  FF_DEVICE void initialise() {
    q.initialise();
    k.initialise();
    v.initialise();
  }
};

// Calls body(walk) with `work` set to each of the block's tiles of queries.
template <class Body>
FF_DEVICE void for_each_tile(const Attention& call, const ForwardPlan& plan, Work& work,
                             Body body) {
  for (unsigned item = blockIdx.x; item < unsigned(plan.blocks); item += gridDim.x) {
    // The last tiles see the most keys under causality, so they start first.
    for (int tile = plan.tile_blocks - 1 - item % plan.tile_blocks;; tile += plan.tile_blocks) {
      const unsigned problem = item / plan.tile_blocks;
      const int head = problem % call.heads;
      publish_to_warp(work, query_tile<kQueries>(call, problem / call.heads, {head, head + 1},
                                                 tile * kQueries));
      if (uniform(work.queries.empty())) break;
      Walk walk(call, plan, work);
      body(walk);
    }
  }
}

template <int Size>
FF_DEVICE void produce(const Attention& call, const ForwardPlan& plan, const Maps& maps,
                       Shared<Size>& shared, Work& work) {
  unsigned query_turn = 0, key_turn = 0;
  for_each_tile(call, plan, work, [&](Walk& walk) {
    if (walk.done()) return;
    shared.q.fill(query_turn++, [&](auto& tile, Barrier& full) {
      maps.q.fetch(tile, work, work.heads.begin, work.first_row, full);
    });
    for (; !walk.done(); walk.advance(), walk.look_ahead(), ++key_turn) {
      const int key = walk.position();
      shared.k.fill(key_turn,
                    [&](auto& tile, Barrier& full) { maps.k.fetch(tile, work, key, full); });
      shared.v.fill(key_turn,
                    [&](auto& tile, Barrier& full) { maps.v.fetch(tile, work, key, full); });
    }
  });
}

// The two warpgroups take turns to start their products, so that one's softmax falls in the
// other's.
struct TensorCores {
  int group;

  FF_DEVICE void take() const { sync_at(1 + group, kConsumerThreads); }
  FF_DEVICE void pass() const { arrive_at(2 - group, kConsumerThreads); }
};

template <DType T, int Size>
struct Consumer {
  const Attention& call;
  Shared<Size>& shared;
  const Work& work;
  const int warp;
  unsigned& turn;  // of the keys whose weights are in hand, or else of the next
  OnlineSoftmax<Layout::kQueryRows, 16> softmax = {};
  Sums<16, Size> values = {};
  Factor<16, kKeys> weights;

  FF_DEVICE QueryPosition position(int key = 0, bool whole = false) const {
    return {call, work, work.heads.begin, work.first_row + 16 * warp, key, whole};
  }

  FF_DEVICE void start_weighing() {
    start_adding<T>(values, weights, columns_of(shared.v.acquire(turn)));
  }
  FF_DEVICE void finish_weighing() {
    await<0>(values);
    shared.v.release(turn++);
  }

  // Leaves a tile's weights in hand. A plain step meanwhile uses up those of the step before.
  template <bool Plain>
  FF_DEVICE void step(Walk& walk, const Tile<kQueries, Size>& q) {
    const QueryPosition here = position(walk.position(), walk.whole());
    walk.advance();
    const TensorCores cores{warp / 4};
    Scores<Layout::kQueryRows, 16, kKeys> scores;
    const auto& k = shared.k.acquire(turn + Plain);
    cores.take();
    start_product<T, Size>(scores, rows_of(q, 64 * cores.group), rows_of(k));
    if (Plain) start_weighing();
    cores.pass();

    await<Plain>(scores);
    shared.k.release(turn + Plain);
    softmax.template step<Plain>(here, scores);
    if (Plain) finish_weighing();
    values.scale_rows(softmax.corrections);
    weights = scores.template narrowed<T>();
  }

  FF_DEVICE void run(Walk& walk, unsigned& query_turn) {
    if (!walk.done()) {
      const auto& q = shared.q.acquire(query_turn);
      do {
        step<false>(walk, q);
        while (walk.plain()) step<true>(walk, q);
        start_weighing();
        finish_weighing();
        walk.look_ahead();
      } while (!walk.done());
      shared.q.release(query_turn++);
    }
    softmax.template finish<T>(position(), values);
  }
};

template <DType T, int Size>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    hopper_forward_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Attention call,
                          const __grid_constant__ ForwardPlan plan) {
  auto& shared = *shared_memory<Shared<Size>>();
  const auto consume = [&](int warp) {
    const TensorCores cores{warp / 4};
    unsigned query_turn = 0, key_turn = 0;
    if (cores.group == 1) cores.pass();
    for_each_tile(call, plan, shared.work[warp], [&](Walk& walk) {
      Consumer<T, Size>{call, shared, shared.work[warp], warp, key_turn}.run(walk, query_turn);
    });
    if (cores.group == 0) cores.take();  // leaves no arrival unanswered
  };
  run_pipeline<40>(
      shared, [&](int warp) { produce(call, plan, maps, shared, shared.work[warp]); }, consume);
}

}  // namespace

void launch_hopper_forward(const Attention& call, const ForwardPlan& plan, Launch where) {
  const OnDevice guard(where.device);  // for the tensor maps
  const Maps maps{{call, call.q}, {call, call.k}, {call, call.v}};
  // Where all tiles cost the same, a block stays for many, and loads the next during the last's
  // epilogue. Otherwise the chip's own scheduler balances them better.
  const bool even = !call.query_offsets && !call.key_lengths && !call.mask && !call.bias &&
                    diagonals_of(call.band, call.queries, call.keys)
                        .keys_of_all({0, int(call.queries)})
                        .covers({0, int(call.keys)});
  with_type_and_size<64>(call, [&]<DType T, int Size>() {
    launch(hopper_forward_kernel<T, Size>, where,
           even ? lesser<int64_t>(plan.blocks, where.workers) : plan.blocks, kPipelineThreads,
           sizeof(Shared<Size>), maps, call, plan);
  });
}

}  // namespace ff
