// Attention's forward pass on mma.sync. Each warp owns some queries and keeps an online softmax in
// registers, while the block streams keys and values through shared memory: the values arrive
// during the first product, and the next keys during the second.
#include "cuda/attention/mma.cuh"
#include "cuda/attention/online_softmax.cuh"

namespace ff {
namespace {

template <DType T, int Size, bool Small>
struct Forward {
  static constexpr BlockShape kShape = forward_shape(Small);
  static constexpr int kQueries = kShape.queries, kKeys = kShape.keys, kThreads = 32 * kShape.warps;
  static constexpr int kWarpRows = kQueries / kShape.warps;
  static constexpr Layout kOrder = Small ? Layout::kGroupedRows : Layout::kQueryRows;
  using Walk = TileWalk<Along::kKeys, kKeys>;

  struct Shared {
    Tile<kQueries, Size> q;
    Tile<kKeys, Size> k, v;
    Work work;
  };

  const Attention& call;
  const ForwardPlan& plan;
  Shared& shared;
  const Work& work;
  const int warp = uniform_warp_id();
  OnlineSoftmax<kOrder, kWarpRows> softmax = {};
  Sums<kWarpRows, Size> values = {};

  FF_DEVICE ScorePosition<kOrder> position(int key = 0, bool whole = false) const {
    return {call, work, work.heads.begin, work.first_row + warp * kWarpRows, key, whole};
  }

  FF_DEVICE void fetch_queries() {
    gather<kThreads>(shared.q, call.dim, [&](int row) {
      const int group = position().group(), query = (work.first_row + row) / group;
      const int head = work.heads.begin + (work.first_row + row) % group;
      return query < work.sequence.queries ? query_row(call.q, work.sequence, head, query)
                                           : nullptr;
    });
  }

  // A plain call has no pages.
  template <bool Plain, bool Values>
  FF_DEVICE void fetch_keys(int key) {
    const Sequence& sequence = work.sequence;
    const View& view = Values ? call.v : call.k;
    Tile<kKeys, Size>& tile = Values ? shared.v : shared.k;
    if (Plain || !call.pages)
      return fetch<kThreads>(tile, view, work.streams[Values] + key * view.row_stride,
                             sequence.keys - key);
    gather<kThreads>(tile, view.width, [&](int row) {
      if (key + row >= sequence.keys) return static_cast<uint16_t*>(nullptr);
      const unsigned block = unsigned(key + row) / call.pages.size;
      return row_in(view, call.pages.at(sequence.batch, block), work.kv_head,
                    key + row - block * call.pages.size);
    });
  }

  template <bool Plain>
  FF_DEVICE void step(Walk& walk) {
    const int key = walk.position();
    const bool whole = walk.whole();
    await_tiles();  // the keys
    fetch_keys<Plain, true>(key);
    walk.advance();
    if (!Plain) walk.look_ahead();
    Scores<kOrder, kWarpRows, kKeys> scores = {};
    add_product<T, Size>(scores, rows_of(shared.q, warp * kWarpRows), rows_of(shared.k));

    await_tiles();  // the values
    if (Plain || !walk.done()) fetch_keys<Plain, false>(walk.position());
    softmax.template step<Plain>(position(key, whole), scores);
    values.scale_rows(softmax.corrections);
    add_product<T, kKeys>(values, scores.template narrowed<T>(), columns_of(shared.v));
  }

  FF_DEVICE void run(int split) {
    Walk walk(call, plan, work);
    if (!walk.done()) {
      fetch_queries();
      fetch_keys<false, false>(walk.position());
    }
    while (!walk.done()) {
      // A small block waits for memory, not for arithmetic.
      if constexpr (!Small)
        while (walk.plain() & walk.knows_next()) step<true>(walk);
      step<false>(walk);
    }
    if (plan.splits > 1) softmax.write_split(position(), values, plan, split);
    else softmax.template finish<T>(position(), values);
  }
};

// An even share of the tiles that `keys` touches.
template <int Keys>
FF_DEVICE Span share_of(Span keys, int split, int splits) {
  const int first = keys.begin / Keys, tiles = ceil_div(ceil_div(keys.end, Keys) - first, splits);
  const Span share =
      keys.within({(first + split * tiles) * Keys, (first + (split + 1) * tiles) * Keys});
  return share.empty() ? Span{} : share;
}

// The grid is (sequence and head, tile of queries) along x, and the split along y.
template <DType T, int Size, bool Small>
__global__ void __launch_bounds__(Forward<T, Size, Small>::kThreads, Small ? 8 : 2)
    attention_forward_kernel(const __grid_constant__ Attention call,
                             const __grid_constant__ ForwardPlan plan) {
  using Block = Forward<T, Size, Small>;
  auto& shared = *shared_memory<typename Block::Shared>();
  Work& work = shared.work;
  const int tile_heads = Small ? call.heads / call.kv_heads : 1;
  const int problem = blockIdx.x / plan.tile_blocks, problems = call.heads / tile_heads;
  const int head = problem % problems * tile_heads;

  const auto start_tile = [&](int index, Span heads, int first_row) {
    Work tile = query_tile<Block::kQueries>(call, index, heads, first_row);
    tile.keys = share_of<Block::kKeys>(tile.keys, blockIdx.y, plan.splits);
    publish(work, tile);
  };

  // The last tiles see the most keys under causality, so they start first.
  start_tile(problem / problems, {head, head + tile_heads},
             (plan.tile_blocks - 1 - blockIdx.x % plan.tile_blocks) * Block::kQueries);
  while (uniform(!work.queries.empty())) {
    Block{call, plan, shared, work}.run(blockIdx.y);
    const int next = work.first_row + plan.tile_blocks * Block::kQueries;
    if (uniform(next >= work.sequence.queries * work.heads.size())) return;
    start_tile(work.index, work.heads, next);
  }
}

template <DType T, int Size, bool Small>
void launch_shape(const Attention& call, const ForwardPlan& plan, Launch where) {
  using Block = Forward<T, Size, Small>;
  launch(attention_forward_kernel<T, Size, Small>, where, {plan.blocks, plan.splits},
         Block::kThreads, sizeof(typename Block::Shared), call, plan);
}

}  // namespace

void launch_forward(const Attention& call, const ForwardPlan& plan, bool small, Launch where) {
  with_type_and_size(call, [&]<DType T, int Size>() {
    (small ? launch_shape<T, Size, true> : launch_shape<T, Size, false>)(call, plan, where);
  });
}

}  // namespace ff
