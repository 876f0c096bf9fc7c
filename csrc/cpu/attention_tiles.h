// How both passes cut attention into tiles, skip the hidden ones and compute a tile's scores.
#pragma once

#include <initializer_list>

#include "cpu/gemm.h"
#include "cpu/mask_summary.h"
#include "cpu/scores.h"
#include "cpu/tuning.h"

namespace ff {

// The same queries of one or more heads, head by head. `slot` is its first row in a chunk's panels.
struct Tile {
  int head, heads, slot;
  Span queries;

  int rows() const { return heads * queries.size(); }
  // Calls body(head, index of that head's first row in the tile).
  template <class Body>
  FF_INLINE void for_each_head(Body body) const {
    for (int index = 0; index < heads; ++index) body(head + index, index * queries.size());
  }
};

// The tiles that share one pass over the keys.
struct Chunk {
  Tile tiles[kChunkTiles];
  int count = 0, rows = 0;

  const Tile* begin() const { return tiles; }
  const Tile* end() const { return tiles + count; }
};

// The keys of one block that a tile must compute. They start on a vector's boundary.
struct Visit {
  Span keys;
  uint8_t flags;
};

// One sequence's KV head with all its query heads, or every `splits`-th query block of that.
class Problem {
 public:
  Problem(const Attention& call, const MaskSummary& summary, int64_t index, int split, int splits)
      : call(call),
        sequence(sequence_at(call, index / call.kv_heads)),
        kv_head(index % call.kv_heads),
        group(call.heads / call.kv_heads),
        few_rows(int64_t(group) * sequence.queries <= kFewRows),
        in_bf16(call.q.dtype == DType::kBFloat16 && !few_rows && multiplies_bf16()),
        summary_(summary),
        sequence_index_(index / call.kv_heads),
        split_(split),
        splits_(splits),
        tile_heads_(clamped(kQueryTile / greater(sequence.queries, 1), 1, group)),
        head_blocks_(ceil_div(group, tile_heads_)),
        tiles_(head_blocks_ * ceil_div(ceil_div(sequence.queries, kQueryTile) - split, splits)) {}

  const Attention& call;
  const Sequence sequence;
  const int kv_head, group;
  const bool few_rows, in_bf16;
  mutable Prefetcher ahead;
  // The problem whose keys follow these in this thread's work, if it is known.
  mutable int64_t successor = -1;

  // Threads take neighbouring problems, so a short one fetches the next one's rows as it works.
  void prefetch_successor(std::initializer_list<const View*> by_key,
                          std::initializer_list<const View*> by_query, bool streams = false) const {
    const bool same_sequence = kv_head + 1 < call.kv_heads;
    if (!same_sequence && sequence_index_ + 1 == call.sequences) return;
    const Sequence next = same_sequence ? sequence : sequence_at(call, sequence_index_ + 1);
    if (call.pages || next.keys > kKeyBlock || int64_t(group) * next.queries > kKeyBlock) return;
    const int head = same_sequence ? kv_head + 1 : 0;
    if (few_rows && streams) successor = sequence_index_ * call.kv_heads + kv_head + 1;
    else
      for (const View* view : by_key)
        ahead.queue(next.key_rows(*view, head), next.keys, view->width);
    for (const View* view : by_query)
      for (int member = 0; member < group; ++member)
        ahead.queue(next.query_rows(*view, head * group + member), next.queries, view->width);
  }

  void multiply(const Factor& a, Panel b, int rows, int width, int depth, Panel c,
                Into into) const {
    gemm(a, b, rows, width, depth, c,
         {into, 1.f, in_bf16 ? Rounding::kBothFactors : Rounding::kNone}, ahead);
  }

  int most_tile_rows() const { return tile_heads_ * lesser(sequence.queries, kQueryTile); }
  int most_chunk_rows() const { return lesser(tiles_, kChunkTiles) * most_tile_rows(); }
  int most_block_keys() const { return lesser(sequence.keys, kKeyBlock); }

  template <class Body>
  FF_INLINE void for_each_chunk(Body body) const {
    const int chunks = ceil_div(tiles_, kChunkTiles);
    for (int index = 0; index < chunks; ++index) {
      const Share share(tiles_, index, chunks);
      Chunk chunk;
      for (int t = share.begin; t < share.end; ++t) {
        const int head = t % head_blocks_ * tile_heads_;
        const int query = (split_ + t / head_blocks_ * splits_) * kQueryTile;
        const Tile tile{kv_head * group + head,
                        lesser(tile_heads_, group - head),
                        chunk.rows,
                        {query, lesser(query + kQueryTile, sequence.queries)}};
        chunk.tiles[chunk.count++] = tile;
        chunk.rows += tile.rows();
      }
      body(chunk);
    }
  }

  // For each key block within `range`: prepare(the keys that any tile needs), then
  // compute(tile, visit) for each tile that needs some.
  template <class Prepare, class Compute>
  FF_INLINE void walk(const Chunk& chunk, Span range, Prepare prepare, Compute compute) const {
    const Span queries{chunk.tiles[0].queries.begin, chunk.tiles[chunk.count - 1].queries.end};
    range = range.within(sequence.keys_of_any(queries));
    for (int block = range.begin / kKeyBlock * kKeyBlock; block < range.end; block += kKeyBlock) {
      Visit visits[kChunkTiles];
      Span needed{range.end, 0};
      for (int t = 0; t < chunk.count; ++t) {
        visits[t] = visit(chunk.tiles[t], range.within({block, block + kKeyBlock}));
        const Span keys = visits[t].keys;
        if (!keys.empty())
          needed = {lesser(needed.begin, keys.begin), greater(needed.end, keys.end)};
      }
      if (needed.empty()) continue;
      prepare(needed);
      if (needed.end == block + kKeyBlock)
        prefetch_keys(kv_head, range.within({needed.end, needed.end + kKeyBlock}));
      for (int t = 0; t < chunk.count; ++t) {
        if (visits[t].keys.empty()) continue;
        if (visits[t].flags & kNeedsBias)
          prefetch_scores(call.bias, chunk.tiles[t], visits[t].keys);
        compute(chunk.tiles[t], visits[t]);
      }
    }
  }

  int64_t row_id(int head, const Tile& tile) const {
    return sequence.row_id(call, head, tile.queries.begin);
  }
  Matrix rows_of(const View& view, int head, const Tile& tile) const {
    return sequence.query_rows(view, head).from(tile.queries.begin);
  }
  Matrix rows_of(const View& view, Span keys) const {
    return sequence.key_rows(view, kv_head).from(keys.begin);
  }

  // Calls body(rows, the keys that they hold) for each stretch of `keys` that lies in one place.
  template <class Body>
  FF_INLINE void for_each_run(const View& view, int head, Span keys, Body body) const {
    if (!call.pages) return body(sequence.key_rows(view, head).from(keys.begin), keys);
    const int size = call.pages.size;
    for (int block = keys.begin / size, key = keys.begin; key < keys.end; ++block) {
      const Span run{key, lesser((block + 1) * size, keys.end)};
      body(view.matrix(call.pages.at(sequence.batch, block), head).from(key - block * size), run);
      key = run.end;
    }
  }

  void prefetch_keys(int head, Span keys) const {
    if (few_rows) return;  // they prefetch as they read
    for (const View* view : {&call.k, &call.v})
      for_each_run(*view, head, keys, [&](const Matrix& rows, Span run) FF_LAMBDA {
        ahead.queue(rows, run.size(), view->width);
      });
  }

  // How many bytes lie between the rows that start at `key` and those that are read a while later.
  int64_t lead_of(const View& view, const Matrix& rows, int key) const {
    if (successor >= 0 && successor / call.kv_heads == sequence_index_)
      return view.head_stride * size_of(view.dtype);
    if (successor >= 0)
      return sequence_at(call, sequence_index_ + 1).key_rows(view, 0).from(key).data - rows.data;
    int64_t lead = 0;
    if (const int later_key = key + kStreamedKeys; later_key < sequence.keys)
      for_each_run(view, kv_head, {later_key, later_key + 1},
                   [&](const Matrix& later, Span) FF_LAMBDA { lead = later.data - rows.data; });
    return lead;
  }

  void prefetch_scores(const View& view, const Tile& tile, Span keys) const {
    ahead.queue(rows_of(view, tile.head, tile).from(0, keys.begin), tile.queries.size(),
                keys.size());
  }

  void pack_tile(const View& view, const Tile& tile, int width, Panel target) const {
    tile.for_each_head([&](int head, int row) FF_LAMBDA {
      pack(rows_of(view, head, tile), tile.queries.size(), width, target.from(row));
    });
  }

  // Turns scaled products into logits: softcap, bias, ALiBi, then hiding. With a softcap, `slopes`
  // receives its derivative unless it is null.
  void make_logits(const Tile& tile, Visit visit, Panel scores, Panel slopes = {}) const {
    const int width = visit.keys.size(), queries = tile.queries.size();
    if (call.softcap) apply_softcap(scores, tile.rows(), width, call.softcap, slopes);
    const bool interior =
        width % kLanes == 0 && sequence.keys_of_all(tile.queries).covers(visit.keys);
    tile.for_each_head([&](int head, int row) FF_LAMBDA {
      const Panel rows = scores.from(row);
      if (visit.flags & kNeedsBias)
        add_bias(rows, queries, width, rows_of(call.bias, head, tile).from(0, visit.keys.begin));
      if (call.alibi_slopes) {
        const float slope = alibi_slope(call, sequence_index_, head);
        const int shift = call.band.align_end ? sequence.keys - sequence.queries : 0;
        for (int r = 0; r < queries; ++r)
          add_alibi(rows.row(r), width, slope, visit.keys.begin - (tile.queries.begin + r + shift));
      }
      if (visit.flags & kNeedsMask)
        apply_mask(rows, queries, width, rows_of(call.mask, head, tile).from(0, visit.keys.begin));
      if (interior) return;
      for (int r = 0; r < queries; ++r) {
        const Span keys = sequence.keys_of(tile.queries.begin + r).within(visit.keys);
        hide_outside(rows.row(r), width,
                     {keys.begin - visit.keys.begin, keys.end - visit.keys.begin});
      }
    });
  }

 private:
  Visit visit(const Tile& tile, Span block) const {
    Span keys = sequence.keys_of_any(tile.queries).within(block);
    if (keys.empty()) return {};
    keys.begin -= keys.begin % kLanes;
    if (!summary_) return {keys, 0};

    constexpr int kCells = kKeyBlock / kCellKeys;
    const int base = keys.begin / kCellKeys;
    uint8_t cells[kCells] = {};
    Span used{0, ceil_div(keys.end, kCellKeys) - base};
    tile.for_each_head([&](int head, int) FF_LAMBDA {
      summary_.add_flags(sequence.batch, head, tile.queries.begin / kQueryTile,
                         {base, base + used.end}, cells);
    });
    while (!used.empty() && !(cells[used.begin] & kAnyVisible)) ++used.begin;
    while (!used.empty() && !(cells[used.end - 1] & kAnyVisible)) --used.end;
    uint8_t flags = 0;
    for (int cell = used.begin; cell < used.end; ++cell) flags |= cells[cell];
    return {keys.within({(base + used.begin) * kCellKeys, (base + used.end) * kCellKeys}), flags};
  }

  const MaskSummary& summary_;
  const int64_t sequence_index_;
  const int split_, splits_, tile_heads_, head_blocks_, tiles_;
};

// A block of keys or values, ready for scaled dot products with a tile's rows.
class KeyBlock {
 public:
  KeyBlock(const Problem& problem, int capacity, int width, float scale, Scratch& scratch)
      : problem_(problem),
        by_dots_(problem.few_rows),
        width_(width),
        scale_(scale),
        spare_(make_panel(scratch, capacity, width)),
        columns_(by_dots_ ? Panel{} : make_panel(scratch, round_up(width, 4), capacity)),
        narrow_rows_(problem.in_bf16 ? make_panel(scratch, ceil_div(capacity, 2), width) : Panel{}),
        narrow_columns_(problem.in_bf16 ? make_panel(scratch, ceil_div(width, 2), capacity)
                                        : Panel{}) {}

  // Rows that a product reads many times are copied, because a large stride thrashes the cache.
  void load_rows(const Matrix& source, Span keys, bool reread) {
    first_ = keys.begin;
    if (reread && !by_dots_) pack(source, keys.size(), width_, rows_ = spare_);
    else rows_ = view_or_pack(source, keys.size(), width_, spare_);
  }
  void load(const View& view, Span keys, bool reread) {
    problem_.for_each_run(view, problem_.kv_head, keys, [&](const Matrix& source, Span run) {
      if (run.size() == keys.size()) return load_rows(source, keys, reread);
      first_ = keys.begin;
      rows_ = spare_;
      pack(source, run.size(), width_, spare_.from(run.begin - keys.begin));
    });
    if (reread && problem_.in_bf16) narrow(rows_, keys.size(), width_, narrow_rows_);
  }
  void load_for_products(const View& view, Span keys, bool reread = false) {
    load(view, keys, reread);
    prepare_products(keys);
  }
  void prepare_products(Span keys) const {
    if (!by_dots_) transpose(rows_, keys.size(), width_, columns_);
    if (problem_.in_bf16) narrow(columns_, width_, keys.size(), narrow_columns_);
  }

  // Calls body(part of the keys, where it starts among them) with that part loaded. A few rows
  // read each key once, so they take the keys where they lie, or convert a few at a time.
  template <class Body>
  FF_INLINE void for_each_part(const View& view, Span keys, Body body) {
    if (!by_dots_) return body(keys, 0);
    problem_.for_each_run(view, problem_.kv_head, keys, [&](const Matrix& source, Span run) {
      for (int key = run.begin; key < run.end; key += kStreamedKeys) {
        const Span part{key, lesser(key + kStreamedKeys, run.end)};
        const Matrix rows = source.from(key - run.begin);
        const int64_t lead = problem_.lead_of(view, rows, key);
        first_ = key;
        rows_ = view_or_pack(rows, part.size(), width_, spare_, lead);
        problem_.ahead.lead = rows_.data == spare_.data ? 0 : lead;
        body(part, key - keys.begin);
      }
    });
    problem_.ahead.lead = 0;
  }

  // result = scale * left * the transpose of these keys' rows
  void products(Panel left, int count, Span keys, Panel result) const {
    const int skipped = keys.begin - first_;
    if (by_dots_)
      return dot_rows(left, rows_.from(skipped), count, keys.size(), width_, scale_, result,
                      problem_.ahead);
    const Panel right = problem_.in_bf16 ? narrow_columns_ : columns_;
    gemm(plain(left), right.from(0, skipped), count, keys.size(), width_, result,
         {Into::kOverwrite, scale_, rounding()}, problem_.ahead);
  }

  // result = or += weights * these keys' rows, which were loaded to be reread
  void mix(Panel weights, int count, Span keys, Panel result, Into into) const {
    const int skipped = keys.begin - first_;  // whole vectors, and so whole pairs
    gemm(plain(weights), problem_.in_bf16 ? narrow_rows_.from(skipped / 2) : rows_.from(skipped),
         count, width_, keys.size(), result, {into, 1.f, rounding()}, problem_.ahead);
  }

 private:
  Rounding rounding() const { return problem_.in_bf16 ? Rounding::kLeftFactor : Rounding::kNone; }

  const Problem& problem_;
  const bool by_dots_;
  const int width_;
  const float scale_;
  const Panel spare_, columns_;
  const Panel narrow_rows_, narrow_columns_;  // in bf16, rounded once for all the tiles
  Panel rows_{};
  int first_ = 0;
};

inline int threads_for(const Attention& call, Launch launch) {
  const double scores = double(call.batch * call.heads * call.queries) * call.max_keys;
  return scores * (call.dim + call.value_dim) < kParallelMultiplies ? 1 : launch.workers;
}

// Leaves out the two stand-ins for tokens outside every packed sequence.
inline int64_t busy_problems(const Attention& call) {
  return greater<int64_t>(call.sequences - (call.query_offsets ? 2 : 0), 1) * call.kv_heads;
}

// Into how many pieces, at most `limit`, to cut each of `tasks` so that few threads end up idle.
inline int pieces_for(int64_t tasks, int threads, int64_t limit) {
  int pieces = 1;
  while (pieces < limit && 8 * tasks * pieces < 7 * round_up(tasks * pieces, threads)) ++pieces;
  return pieces;
}

}  // namespace ff
