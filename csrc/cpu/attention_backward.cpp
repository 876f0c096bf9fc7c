// Attention's backward pass: five matrix products per tile, with the probabilities recomputed.
#include <algorithm>

#include "cpu/backward_plan.h"
#include "cpu/dropout.h"

namespace ff {
namespace {

// fp32 sums for the keys and values of one problem.
struct KeyGradients {
  Panel d_k, d_v;

  KeyGradients(Scratch& scratch, const Attention& call, int64_t keys)
      : d_k(make_panel(scratch, keys, call.dim)), d_v(make_panel(scratch, keys, call.value_dim)) {}

  void write(const Problem& problem, const AttentionGradients& gradients, Span keys) const {
    const Attention& call = problem.call;
    const float one = 1.f;
    unpack(d_k.from(keys.begin), keys.size(), call.dim, &call.scale, 0,
           problem.rows_of(gradients.d_k, keys));
    unpack(d_v.from(keys.begin), keys.size(), call.value_dim, &one, 0,
           problem.rows_of(gradients.d_v, keys));
  }
};

class Backward {
 public:
  Backward(const Problem& problem, const AttentionGradients& gradients, KeyGradients sums,
           Scratch& scratch)
      : problem_(problem),
        call_(problem.call),
        gradients_(gradients),
        sums_(sums),
        one_block_(problem.sequence.keys <= kKeyBlock),
        queries_(make_panel(scratch, problem.most_chunk_rows(), call_.dim)),
        d_queries_(make_panel(scratch, problem.most_chunk_rows(), call_.dim)),
        d_outs_(make_panel(scratch, problem.most_chunk_rows(), call_.value_dim)),
        weights_(tile_panel(scratch)),
        d_logits_(tile_panel(scratch)),
        slopes_(call_.softcap ? tile_panel(scratch) : Panel{}),
        keys_(problem, problem.most_block_keys(), call_.dim, call_.scale, scratch),
        values_(problem, problem.most_block_keys(), call_.value_dim, 1.f, scratch) {}

  void run() {
    const int keys = problem_.sequence.keys;
    if (one_block_) {
      for (const View* view : {&gradients_.d_k, &gradients_.d_v})
        problem_.ahead.queue(problem_.rows_of(*view, {0, keys}), keys, view->width);
    }
    problem_.prefetch_successor({&call_.k, &call_.v}, {&call_.q, &gradients_.d_out});
    problem_.for_each_chunk([&](const Chunk& chunk) {
      bool started[kChunkTiles] = {};
      for (const Tile& tile : chunk) start_deltas(tile);
      problem_.walk(
          chunk, {0, keys},
          [&](Span block) {
            keys_.load_for_products(call_.k, block, true);
            values_.load_for_products(call_.v, block);
          },
          [&](const Tile& tile, Visit visit) {
            const bool first = !std::exchange(started[&tile - chunk.tiles], true);
            if (first) start(tile);
            step(tile, visit, first);
          });
      for (const Tile& tile : chunk) finish(tile, started[&tile - chunk.tiles]);
    });
    clear_sums_up_to(keys);
  }

 private:
  Panel tile_panel(Scratch& scratch) const {
    return make_panel(scratch, problem_.most_tile_rows(), problem_.most_block_keys());
  }

  void start_deltas(const Tile& tile) const {
    tile.for_each_head([&](int head, int) {
      const int64_t id = problem_.row_id(head, tile);
      for (int r = 0; r < tile.queries.size(); ++r)
        gradients_.delta[id + r] = gradients_.d_lse ? -gradients_.d_lse[id + r] : 0.f;
    });
  }

  void start(const Tile& tile) const {
    problem_.pack_tile(call_.q, tile, call_.dim, queries_.from(tile.slot));
    problem_.pack_tile(gradients_.d_out, tile, call_.value_dim, d_outs_.from(tile.slot));
    if (!one_block_) add_output_products(tile);
  }

  // delta += d_out . out, through the routine that computes d_out . v. Where one key has all the
  // weight the two then cancel exactly, instead of leaving a rounding error for huge keys to scale.
  void add_output_products(const Tile& tile) const {
    Scratch scratch;
    KeyBlock outputs(problem_, kLanes, call_.value_dim, 1.f, scratch);
    const Panel products = make_panel(scratch, kLanes, kLanes);
    tile.for_each_head([&](int head, int first_row) {
      float* delta = gradients_.delta + problem_.row_id(head, tile);
      for (int r = 0; r < tile.queries.size(); r += kLanes) {
        const Span rows{0, lesser(kLanes, tile.queries.size() - r)};
        outputs.load_rows(problem_.rows_of(call_.out, head, tile).from(r), rows, false);
        outputs.prepare_products(rows);
        outputs.products(d_outs_.from(tile.slot + first_row + r), rows.size(), rows, products);
        for (int i = 0; i < rows.size(); ++i) delta[r + i] += products.row(i)[i];
      }
    });
  }

  void step(const Tile& tile, Visit visit, bool first) {
    const Span keys = visit.keys;
    const int rows = tile.rows(), width = keys.size();
    const Panel queries = queries_.from(tile.slot), d_outs = d_outs_.from(tile.slot);
    if (one_block_)
      problem_.ahead.queue(problem_.rows_of(gradients_.d_q, tile.head, tile), tile.queries.size(),
                           call_.dim);
    if (gradients_.d_bias) problem_.prefetch_scores(gradients_.d_bias, tile, keys);
    keys_.products(queries, rows, keys, weights_);
    problem_.make_logits(tile, visit, weights_, slopes_);
    values_.products(d_outs, rows, keys, d_logits_);
    tile.for_each_head([&](int head, int row) {
      const int64_t id = problem_.row_id(head, tile);
      if (call_.dropout) differentiate<true>(row, tile.queries.size(), id, keys);
      else differentiate<false>(row, tile.queries.size(), id, keys);
      if (gradients_.d_bias) add_to_bias(tile, head, d_logits_.from(row), keys);
    });
    for (int r = 0; r < rows && call_.softcap; ++r)
      for (int column = 0; column < width; column += kLanes)
        store(d_logits_.row(r) + column,
              load(d_logits_.row(r) + column) * load(slopes_.row(r) + column));

    // Sums are zeroed only as they are reached, and not at all where a product can overwrite them.
    const bool fresh = keys.begin >= cleared_;
    clear_sums_up_to(fresh ? keys.begin : keys.end);
    cleared_ = greater(cleared_, keys.end);
    const Into into = fresh ? Into::kOverwrite : Into::kAdd;
    problem_.multiply(transposed(weights_), d_outs, width, call_.value_dim, rows,
                      sums_.d_v.from(keys.begin), into);
    problem_.multiply(transposed(d_logits_), queries, width, call_.dim, rows,
                      sums_.d_k.from(keys.begin), into);
    keys_.mix(d_logits_, rows, keys, d_queries_.from(tile.slot),
              first ? Into::kOverwrite : Into::kAdd);
  }

  // Turns logits into the weights that met the values, and those weights' gradients into the
  // logits'.
  template <bool kDropout>
  void differentiate(int first_row, int rows, int64_t id, Span keys) const {
    const int width = keys.size();
    float buffer[multiplier_floats(kKeyBlock)];
    for (int r = 0; r < rows; ++r) {
      float *weights = weights_.row(first_row + r), *d_logits = d_logits_.row(first_row + r);
      const float shift = call_.row_max[id + r], inverse_sum = call_.inverse_sum[id + r];
      const float d_lse = gradients_.d_lse ? gradients_.d_lse[id + r] : 0.f;
      const float* multipliers =
          kDropout ? draw_multipliers(call_.dropout, id + r, keys, buffer) : nullptr;
      const auto kept = [&](Floats x, int column)
                            FF_LAMBDA { return kDropout ? x * load(multipliers + column) : x; };
      const auto sweep = [&](float delta, auto probability_at) FF_LAMBDA {
        for (int column = 0; column < width; column += kLanes) {
          const Floats probability = probability_at(column);
          Floats d_logit = probability * (kept(load(d_logits + column), column) - delta);
          // Where one key has all the weight, the two terms must cancel however they were rounded.
          if (inverse_sum == 1.f) d_logit = probability == 1.f ? splat(d_lse) : d_logit;
          store(d_logits + column, d_logit);
          store(weights + column, kept(probability, column));
        }
      };
      const auto recomputed = [&](int column) FF_LAMBDA {
        return exp_nonpositive(load(weights + column) - shift) * inverse_sum;
      };
      float& delta = gradients_.delta[id + r];
      if (!one_block_) {
        sweep(delta, recomputed);
        continue;
      }
      // With the whole row at hand, delta needs no pass over the output.
      Floats total{};
      for (int column = 0; column < width; column += kLanes) {
        const Floats probability = recomputed(column);
        store(weights + column, probability);
        total += probability * kept(load(d_logits + column), column);
      }
      sweep(delta += lane_sum(total), [&](int column) FF_LAMBDA { return load(weights + column); });
    }
  }

  void add_to_bias(const Tile& tile, int head, Panel d_logits, Span keys) const {
    const Matrix target = problem_.rows_of(gradients_.d_bias, head, tile).from(0, keys.begin);
    int rows = tile.queries.size();
    // Rows that share a target are added up first: one long chain of additions would lose
    // precision.
    float shared[kKeyBlock];
    if (target.row_stride == 0) {
      zero({shared, 0}, 1, keys.size());
      add_scaled(d_logits, std::exchange(rows, 1), keys.size(), 1.f, {shared, 0});
      d_logits = {shared, 0};
    }
    for (int r = 0; r < rows; ++r) {
      const float* source = d_logits.row(r);
      const auto term = [&](int column, auto) FF_LAMBDA { return load(source + column); };
      if (target.column_stride == 0) {
        *target.row<float>(r) += lane_sum(sum_over(keys.size(), term));
        continue;
      }
      const Row<Float32, true> row(target, r);
      for_each_vector(0, keys.size(), [&](int column, auto count) FF_LAMBDA {
        row.write(column, count, row.read(column, count) + term(column, count));
      });
    }
  }

  void clear_sums_up_to(int key) {
    zero(sums_.d_k.from(cleared_), key - cleared_, call_.dim);
    zero(sums_.d_v.from(cleared_), key - cleared_, call_.value_dim);
  }

  void finish(const Tile& tile, bool started) const {
    const Panel d_queries = d_queries_.from(tile.slot);
    if (!started) zero(d_queries, tile.rows(), call_.dim);
    tile.for_each_head([&](int head, int row) {
      unpack(d_queries.from(row), tile.queries.size(), call_.dim, &call_.scale, 0,
             problem_.rows_of(gradients_.d_q, head, tile));
    });
  }

  const Problem& problem_;
  const Attention& call_;
  const AttentionGradients& gradients_;
  const KeyGradients sums_;
  const bool one_block_;
  const Panel queries_, d_queries_, d_outs_, weights_, d_logits_, slopes_;
  KeyBlock keys_, values_;
  int cleared_ = 0;  // sums of earlier keys hold valid numbers
};

class Driver {
 public:
  Driver(const Attention& call, const AttentionGradients& gradients, int threads)
      : call_(call),
        gradients_(gradients),
        threads_(threads),
        summary_(call, threads),
        plan_(call, gradients.d_bias, threads),
        bias_size_(gradients.d_bias.elements),
        bias_copies_(plan_.copies_bias ? (plan_.teams * plan_.splits - 1) * bias_size_ : 0) {}

  void run() {
    if (plan_.splits == 1)
      parallel_for(plan_.teams, threads_, [&](int64_t team) { run_alone(team); });
    for (int64_t round = 0; round < plan_.rounds && plan_.splits > 1; ++round) run_split(round);
    float* d_bias = gradients_.d_bias.row<float>(0);
    for (size_t start = 0; start < bias_copies_.size(); start += bias_size_)
      std::transform(d_bias, d_bias + bias_size_, &bias_copies_[start], d_bias, std::plus<float>());
  }

 private:
  void run_member(const Problem& problem, int64_t member, KeyGradients sums) {
    AttentionGradients gradients = gradients_;
    if (plan_.copies_bias && member > 0)
      gradients.d_bias.data = reinterpret_cast<char*>(&bias_copies_[(member - 1) * bias_size_]);
    Scratch scratch;
    Backward(problem, gradients, sums, scratch).run();
  }

  void run_alone(int64_t team) {
    for (int64_t round = 0; round < plan_.rounds && plan_.problem(team, round) >= 0; ++round) {
      const Problem problem(call_, summary_, plan_.problem(team, round), 0, 1);
      Scratch scratch;
      const KeyGradients sums(scratch, call_, problem.sequence.keys);
      run_member(problem, team, sums);
      sums.write(problem, gradients_, {0, problem.sequence.keys});
    }
  }

  // Each member sums the keys' gradients over its own queries, then adds up a share of the keys.
  void run_split(int64_t round) {
    const int splits = plan_.splits;
    std::vector<Problem> problems;
    std::vector<KeyGradients> sums;
    Scratch scratch;
    for (int64_t team = 0; team < plan_.teams && plan_.problem(team, round) >= 0; ++team) {
      for (int split = 0; split < splits; ++split) {
        problems.emplace_back(call_, summary_, plan_.problem(team, round), split, splits);
        sums.emplace_back(scratch, call_, problems.back().sequence.keys);
      }
    }
    parallel_for(problems.size(), threads_,
                 [&](int64_t member) { run_member(problems[member], member, sums[member]); });
    parallel_for(problems.size(), threads_, [&](int64_t member) {
      const Share share(problems[member].sequence.keys, member % splits, splits);
      const Span keys{int(share.begin), int(share.end)};
      const KeyGradients* team = &sums[member - member % splits];
      for (int split = 1; split < splits; ++split) {
        add_scaled(team[split].d_k.from(keys.begin), keys.size(), call_.dim, 1.f,
                   team->d_k.from(keys.begin));
        add_scaled(team[split].d_v.from(keys.begin), keys.size(), call_.value_dim, 1.f,
                   team->d_v.from(keys.begin));
      }
      team->write(problems[member], gradients_, keys);
    });
  }

  const Attention& call_;
  const AttentionGradients& gradients_;
  const int threads_;
  const MaskSummary summary_;
  const BackwardPlan plan_;
  const int64_t bias_size_;
  std::vector<float> bias_copies_;
};

}  // namespace

void attention_backward(const Attention& call, const AttentionGradients& gradients, Launch launch) {
  Driver(call, gradients, threads_for(call, launch)).run();
}

}  // namespace ff
