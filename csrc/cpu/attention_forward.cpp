// Attention's forward pass: an online softmax over blocks of keys.
#include <algorithm>
#include <cmath>

#include "cpu/attention_tiles.h"
#include "cpu/attention_tokens.h"
#include "cpu/dropout.h"

namespace ff {
namespace {

// A chunk's rows after some of the keys: the largest logit, and the weights and weighted values
// summed relative to it.
struct Running {
  Panel values;
  float *maxima, *sums;

  Running(Scratch& scratch, int64_t rows, int value_dim)
      : values(make_panel(scratch, rows, value_dim)),
        maxima(scratch.take(rows + kLanes)),
        sums(scratch.take(rows)) {}

  Running from(int64_t row) const {
    Running rest = *this;
    rest.values = values.from(row);
    rest.maxima += row;
    rest.sums += row;
    return rest;
  }

  // Moves row r to a larger maximum.
  FF_INLINE void rescale(int r, int value_dim, float factor) const {
    sums[r] *= factor;
    float* row = values.row(r);
    for (int column = 0; column < value_dim; column += kLanes)
      store(row + column, load(row + column) * factor);
  }

  void absorb(const Running& other, int rows, int value_dim) const {
    for (int r = 0; r < rows; ++r) {
      const float joint = greater(maxima[r], other.maxima[r]), shift = shift_for(joint);
      rescale(r, value_dim, std::exp(maxima[r] - shift));
      const float factor = std::exp(other.maxima[r] - shift);
      add_scaled(other.values.from(r), 1, value_dim, factor, values.from(r));
      sums[r] += factor * other.sums[r];
      maxima[r] = joint;
    }
  }
};

class Forward {
 public:
  Forward(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        call_(problem.call),
        queries_(make_panel(scratch, problem.most_chunk_rows(), call_.dim)),
        // A run of keys may start anywhere, and its products are written in whole vectors.
        scores_(make_panel(scratch, problem.most_tile_rows(), problem.most_block_keys() + kLanes)),
        keys_(problem, problem.most_block_keys(), call_.dim, call_.scale, scratch),
        values_(problem, problem.most_block_keys(), call_.value_dim, 1.f, scratch) {}

  void attend(const Chunk& chunk, Span range, const Running& running) {
    std::fill_n(running.maxima, chunk.rows, kHidden);
    std::fill_n(running.sums, chunk.rows, 0.f);
    bool started[kChunkTiles] = {};
    problem_.walk(
        chunk, range,
        [&](Span keys) {
          if (problem_.few_rows) return;
          keys_.load_for_products(call_.k, keys);
          values_.load(call_.v, keys, true);
        },
        [&](const Tile& tile, Visit visit) {
          const bool first = !std::exchange(started[&tile - chunk.tiles], true);
          if (first) problem_.pack_tile(call_.q, tile, call_.dim, queries_.from(tile.slot));
          step(tile, visit, running.from(tile.slot), first);
        });
    for (const Tile& tile : chunk)
      if (!started[&tile - chunk.tiles])
        zero(running.values.from(tile.slot), tile.rows(), call_.value_dim);
  }

 private:
  void step(const Tile& tile, Visit visit, Running running, bool first) {
    const int rows = tile.rows(), width = visit.keys.size();
    keys_.for_each_part(call_.k, visit.keys, [&](Span part, int column) {
      keys_.products(queries_.from(tile.slot), rows, part, scores_.from(0, column));
    });
    problem_.make_logits(tile, visit, scores_);

    // Each stage runs over all rows, so that the latencies of different rows overlap.
    float shifts[kQueryTile], factors[kQueryTile] = {};
    for (int r = 0; r < rows; ++r) {
      const float previous = running.maxima[r];
      running.maxima[r] = row_maximum(scores_.row(r), width, previous);
      shifts[r] = shift_for(running.maxima[r]);
      factors[r] = previous - shifts[r];
    }
    if (!first) {
      for (int r = 0; r < rows; r += kLanes) store(factors + r, exp_nonpositive(load(factors + r)));
      for (int r = 0; r < rows; ++r) running.rescale(r, call_.value_dim, factors[r]);
    }
    for (int r = 0; r < rows; ++r)
      running.sums[r] += lane_sum(exponentiate(scores_.row(r), width, shifts[r], [](int) {}));
    if (call_.dropout) drop(tile, visit.keys);
    values_.for_each_part(call_.v, visit.keys, [&](Span part, int column) {
      values_.mix(scores_.from(0, column), rows, part, running.values,
                  first && !column ? Into::kOverwrite : Into::kAdd);
    });
  }

  void drop(const Tile& tile, Span keys) const {
    float buffer[multiplier_floats(kKeyBlock)];
    tile.for_each_head([&](int head, int first_row) {
      const int64_t first_id = problem_.row_id(head, tile);
      for (int r = 0; r < tile.queries.size(); ++r) {
        const float* multipliers = draw_multipliers(call_.dropout, first_id + r, keys, buffer);
        float* row = scores_.row(first_row + r);
        for (int column = 0; column < keys.size(); column += kLanes)
          store(row + column, load(row + column) * load(multipliers + column));
      }
    });
  }

  const Problem& problem_;
  const Attention& call_;
  const Panel queries_, scores_;
  KeyBlock keys_, values_;
};

// Adds the sinks, normalises, and writes the output and the statistics.
void finish(const Problem& problem, const Chunk& chunk, const Running& running) {
  const Attention& call = problem.call;
  for (const Tile& tile : chunk) {
    tile.for_each_head([&](int head, int first_row) {
      const Running rows = running.from(tile.slot + first_row);
      const int64_t id = problem.row_id(head, tile);
      const int count = tile.queries.size();
      for (int r = 0; r < count && call.sinks; ++r) {
        const float joint = greater(call.sinks[head], rows.maxima[r]), shift = shift_for(joint);
        rows.rescale(r, call.value_dim, std::exp(rows.maxima[r] - shift));
        rows.sums[r] += std::exp(call.sinks[head] - shift);
        rows.maxima[r] = joint;
      }
      float inverse_sums[kQueryTile];
      for (int r = 0; r < count; ++r) inverse_sums[r] = inverse_or_zero(rows.sums[r]);
      for (int r = 0; r < count && call.row_max; ++r) {
        call.row_max[id + r] = shift_for(rows.maxima[r]);
        call.inverse_sum[id + r] = inverse_sums[r];
      }
      for (int r = 0; r < count && call.lse; ++r)
        call.lse[id + r] = call.row_max[id + r] + std::log(rows.sums[r]);
      unpack(rows.values, count, call.value_dim, inverse_sums, 1,
             problem.rows_of(call.out, head, tile));
    });
  }
}

void attend_whole(const Problem& problem) {
  problem.prefetch_successor({&problem.call.k, &problem.call.v},
                             {&problem.call.q, &problem.call.out}, true);
  Scratch scratch;
  Forward forward(problem, scratch);
  const Running running(scratch, problem.most_chunk_rows(), problem.call.value_dim);
  problem.for_each_chunk([&](const Chunk& chunk) {
    forward.attend(chunk, {0, problem.sequence.keys}, running);
    finish(problem, chunk, running);
  });
}

// For decoding: each thread takes some of the keys, and the partial softmaxes are merged.
void attend_in_parts(const Attention& call, const MaskSummary& summary, int parts, int threads) {
  const int64_t problems = call.sequences * call.kv_heads;
  const int rows = call.heads / call.kv_heads * call.queries;
  Scratch shared;
  const Running partial(shared, problems * parts * rows, call.value_dim);
  parallel_for(problems * parts, threads, [&](int64_t task) {
    // Heads come innermost: where they are stored side by side, they then share pages.
    const int kv_head = task % call.kv_heads, part = task / call.kv_heads % parts;
    const int64_t index = task / call.kv_heads / parts * call.kv_heads + kv_head;
    const Problem problem(call, summary, index, 0, 1);
    const Span visible = problem.sequence.keys_of_any({0, problem.sequence.queries});
    const int skipped = visible.begin / kKeyBlock;
    const Share blocks(greater(ceil_div(visible.end, kKeyBlock) - skipped, 0), part, parts);
    const Span range{int(skipped + blocks.begin) * kKeyBlock,
                     int(skipped + blocks.end) * kKeyBlock};
    if (range.size() == kKeyBlock && kv_head + 1 < call.kv_heads) {
      problem.successor = index + 1;
      problem.prefetch_keys(kv_head + 1, range.within(visible));
    }
    Scratch scratch;
    Forward forward(problem, scratch);
    const Running running = partial.from((index * parts + part) * rows);
    problem.for_each_chunk([&](const Chunk& chunk) { forward.attend(chunk, range, running); });
  });
  parallel_for(problems, threads, [&](int64_t index) {
    const Problem problem(call, summary, index, 0, 1);
    const Running merged = partial.from(index * parts * rows);
    problem.for_each_chunk([&](const Chunk& chunk) {
      for (int part = 1; part < parts; ++part)
        merged.absorb(merged.from(part * rows), chunk.rows, call.value_dim);
      finish(problem, chunk, merged);
    });
  });
}

int key_parts(const Attention& call, int threads) {
  const int64_t group_rows = call.heads / call.kv_heads * call.queries;
  const bool one_chunk = call.queries <= kQueryTile && group_rows <= kChunkTiles * kQueryTile / 2;
  if (!one_chunk) return 1;
  const int64_t longest = call.key_lengths
                              ? *std::max_element(call.key_lengths, call.key_lengths + call.batch)
                              : call.keys;
  const int64_t keys = lesser(longest, call.keys);
  // A few queries are bound by memory, which is best read in the order in which it lies.
  const bool small_pages = call.pages && call.pages.size <= kKeyBlock;
  const bool heads_side_by_side =
      call.kv_heads > 1 && (call.k.head_stride < call.k.row_stride || small_pages);
  if (!call.query_offsets && heads_side_by_side && group_rows <= kMemoryBoundRows)
    return ceil_div(keys, kKeyBlock);
  return pieces_for(busy_problems(call), threads, keys / kKeyBlock);
}

}  // namespace

void attention_forward(const Attention& call, Launch launch) {
  if (attend_to_tokens(call, launch)) return;
  const int threads = threads_for(call, launch);
  const MaskSummary summary(call, threads);
  const int64_t problems = call.sequences * call.kv_heads;

  if (const int parts = key_parts(call, threads); parts > 1)
    return attend_in_parts(call, summary, parts, threads);

  const int splits =
      pieces_for(busy_problems(call), threads, ceil_div(call.max_queries, kQueryTile));
  parallel_for(problems * splits, threads, [&](int64_t task) {
    attend_whole(Problem(call, summary, task / splits, task % splits, splits));
  });
}

}  // namespace ff
