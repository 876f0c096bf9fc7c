// Masked softmax with dropout. A row is read from memory once and finished in the cache.
#include "cpu/dropout.h"
#include "cpu/scores.h"
#include "cpu/tuning.h"

namespace ff {
namespace {

// Consecutive rows of one matrix. Narrow rows go through each stage together, so that the
// latencies of their reductions overlap.
struct Batch {
  int64_t batch, head, first_id;
  int row, rows;

  Matrix of(const View& view) const { return view.matrix(batch, head).from(row); }
};

constexpr int kMostBatchRows = kRowBatchFloats / kLanes;

// Calls body(batch, a panel for its rows, room for a row's dropout multipliers).
template <class Call, class Body>
void for_each_batch(const Call& call, Launch launch, Body body) {
  const int64_t total = call.batch * call.heads * call.rows;
  const int threads = total * call.width < kParallelElements ? 1 : launch.workers;
  const int64_t tasks = threads == 1 ? 1 : lesser<int64_t>(total, 4 * threads);
  const int height = clamped(kRowBatchFloats / call.width, 1, kMostBatchRows);
  parallel_for(tasks, threads, [&](int64_t task) {
    Scratch scratch;
    const Panel panel = make_panel(scratch, height, call.width);
    float* buffer = scratch.take(multiplier_floats(call.width));
    const Share share(total, task, tasks);
    for (int64_t id = share.begin; id < share.end;) {
      const int64_t matrix = id / call.rows, row = id % call.rows;
      const int rows = lesser<int64_t>(height, lesser(call.rows - row, share.end - id));
      body(Batch{matrix / call.heads, matrix % call.heads, id, int(row), rows}, panel, buffer);
      id += rows;
    }
  });
}

template <class Element>
void forward_batch(const Softmax& call, Batch batch, Panel scores, float* buffer) {
  const Diagonals diagonals = diagonals_of(call.band, call.rows, call.width);
  // Columns that no row of the batch sees are never read.
  const int width = greater(diagonals.keys_of_any({batch.row, batch.row + batch.rows}).end, 0);
  const Matrix x = batch.of(call.x), out = batch.of(call.out), undropped = batch.of(call.undropped);
  const float scale = call.scale;
  for (int r = 0; r < batch.rows; ++r) {
    const Row<Element> source(x, r);
    float* row = scores.row(r);
    for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
      store(row + column, source.read(column, count) * scale);
    });
  }
  if (call.mask)
    (call.mask.dtype == DType::kBool ? apply_mask : add_bias)(scores, batch.rows, width,
                                                              batch.of(call.mask));

  float shifts[kMostBatchRows], inverse_sums[kMostBatchRows];
  for (int r = 0; r < batch.rows; ++r) {
    hide_outside(scores.row(r), width, diagonals.keys_of(batch.row + r));
    shifts[r] = shift_for(row_maximum(scores.row(r), width, kHidden));
  }
  for (int r = 0; r < batch.rows; ++r) {
    // exp keeps the processor busy while the next batch's input and this one's output arrive.
    const Row<Element> ahead(x, batch.rows + r), target(out, r);
    const Floats sums = exponentiate(scores.row(r), width, shifts[r], [&](int column) FF_LAMBDA {
      ahead.prefetch(column);
      target.prefetch(column);
    });
    inverse_sums[r] = inverse_or_zero(lane_sum(sums));
  }

  const int computed = lesser(round_up(width, kLanes), call.width);
  for (int r = 0; r < batch.rows; ++r) {
    const float *row = scores.row(r), inverse_sum = inverse_sums[r];
    const auto write = [&](Row<Element> target, auto factor_at) FF_LAMBDA {
      for_each_vector(0, computed, [&](int column, auto count) FF_LAMBDA {
        target.write(column, count, load(row + column) * factor_at(column));
      });
      // Zero, or NaN in a row that is NaN.
      for_each_vector(computed, call.width, [&](int column, auto count) FF_LAMBDA {
        target.write(column, count, splat(0.f * inverse_sum));
      });
    };
    if (undropped || !call.dropout)
      write({call.dropout ? undropped : out, r}, [&](int) FF_LAMBDA { return inverse_sum; });
    if (!call.dropout) continue;
    const float* multipliers =
        draw_multipliers(call.dropout, batch.first_id + r, {0, width}, buffer);
    write({out, r}, [&](int column) FF_LAMBDA { return load(multipliers + column) * inverse_sum; });
  }
}

template <class Element>
void backward_batch(const SoftmaxGradients& call, Batch batch, Panel products, float* buffer) {
  const Matrix probabilities = batch.of(call.probabilities), d_out = batch.of(call.d_out),
               d_x = batch.of(call.d_x);
  const int width = call.width;
  const float scale = call.scale;
  float deltas[kMostBatchRows];
  for (int r = 0; r < batch.rows; ++r) {
    const Row<Element> p(probabilities, r), gradient(d_out, r), target(d_x, r);
    const float* multipliers =
        call.dropout ? draw_multipliers(call.dropout, batch.first_id + r, {0, width}, buffer)
                     : nullptr;
    float* row = products.row(r);
    deltas[r] = lane_sum(sum_over(width, [&](int column, auto count) FF_LAMBDA {
      Floats d_p = gradient.read(column, count);
      if (multipliers) d_p *= load(multipliers + column);
      store(row + column, d_p);
      target.prefetch(column);
      return d_p * p.read(column, count);
    }));
  }
  for (int r = 0; r < batch.rows; ++r) {
    const Row<Element> p(probabilities, r), target(d_x, r);
    const Row<Element> next_p(probabilities, batch.rows + r), next_gradient(d_out, batch.rows + r);
    const float *row = products.row(r), delta = deltas[r];
    for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
      next_p.prefetch(column);
      next_gradient.prefetch(column);
      target.write(column, count, (load(row + column) - delta) * p.read(column, count) * scale);
    });
  }
}

}  // namespace

void softmax_forward(const Softmax& call, Launch launch) {
  with_element(call.x.dtype, [&]<class Element>(Element) {
    for_each_batch(call, launch, [&](auto... work) { forward_batch<Element>(call, work...); });
  });
}

void softmax_backward(const SoftmaxGradients& call, Launch launch) {
  with_element(call.probabilities.dtype, [&]<class Element>(Element) {
    for_each_batch(call, launch, [&](auto... work) { backward_batch<Element>(call, work...); });
  });
}

}  // namespace ff
