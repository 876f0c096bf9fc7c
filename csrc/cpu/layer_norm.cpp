// Layer norm, with dropout and a residual fused in front. A row is read from memory once.
#include <algorithm>
#include <cmath>

#include "cpu/dropout.h"
#include "cpu/elements.h"
#include "cpu/panel.h"
#include "cpu/tuning.h"

namespace ff {
namespace {

struct TwoSums {
  Floats first, second;

  FF_INLINE void operator+=(TwoSums other) {
    first += other.first;
    second += other.second;
  }
};

const float* parameter_floats(Matrix parameter, int width, float if_absent, Scratch& scratch) {
  const Panel spare = make_panel(scratch, 1, width);
  if (parameter) return view_or_pack(parameter, 1, width, spare).data;
  std::fill_n(spare.data, round_up(width, kLanes), if_absent);
  return spare.data;
}

// Narrow rows go through each stage together, so that the latencies of their reductions overlap.
constexpr int kMostBatchRows = 8;
int batch_height(int width) { return clamped(kRowBatchFloats / width, 1, kMostBatchRows); }

// Calls body(Element of x, Element of the sum). They differ only for a 16-bit x on an fp32 residual.
template <class Body>
void with_elements(DType x, DType sum, Body body) {
  with_element(x, [&](auto element) {
    if (x == sum) body(element, element);
    else body(element, Float32{});
  });
}

// Puts row r's input to the norm in `row` and returns lanes that add up to its sum.
template <class X, class Sum>
FF_INLINE Floats gather_row(const LayerNorm& call, int64_t r, float* row, float* buffer) {
  const Row<X> x(call.x, r);
  const auto gather = [&](auto value_at) FF_LAMBDA {
    return sum_over(call.width, [&](int column, auto count) FF_LAMBDA {
      const Floats values = value_at(column, count);
      store(row + column, values);
      return values;
    });
  };
  if (!call.residual) return gather([&](int column, auto count) FF_LAMBDA { return x.read(column, count); });

  const Row<Sum> residual(call.residual, r), sum(call.sum, r);
  const bool keep_sum = bool(call.sum);
  const float* multipliers = call.dropout ? draw_multipliers(call.dropout, r, {0, call.width}, buffer) : nullptr;
  return gather([&](int column, auto count) FF_LAMBDA {
    Floats values = x.read(column, count);
    if (multipliers) values *= load(multipliers + column);
    // The backward pass sees the sum as it is stored, so that is what gets normalised.
    values = Sum::widen(Sum::narrow(values + residual.read(column, count)));
    if (keep_sum) sum.write(column, count, values);
    return values;
  });
}

template <class X, class Sum>
void forward_rows(const LayerNorm call, Share share, const float* weight, const float* bias) {
  const int width = call.width, height = batch_height(width);
  Scratch scratch;
  const Panel rows = make_panel(scratch, height, width);
  float* buffer = scratch.take(multiplier_floats(width));
  for (int64_t first = share.begin; first < share.end; first += height) {
    const int count = lesser<int64_t>(height, share.end - first);
    RowMoments* moments = call.moments + first;
    for (int r = 0; r < count; ++r)
      moments[r].mean = lane_sum(gather_row<X, Sum>(call, first + r, rows.row(r), buffer)) / width;

    for (int r = 0; r < count; ++r) {
      const float *row = rows.row(r), mean = moments[r].mean;
      const Row<X> ahead(call.x, first + height + r);
      const TwoSums sums = sum_over(width, [&](int column, auto lanes) FF_LAMBDA {
        ahead.prefetch(column);
        const Floats centred = padded(load(row + column) - mean, lanes, 0.f);
        return TwoSums{centred, centred * centred};
      });
      const float error = lane_sum(sums.first) / width;
      const float variance = greater(lane_sum(sums.second) / width - error * error, 0.f);
      moments[r] = {mean, error, 1.f / std::sqrt(variance + call.eps)};
    }

    for (int r = 0; r < count; ++r) {
      const float* row = rows.row(r);
      const RowMoments m = moments[r];
      const Row<Sum> out(call.out, first + r);
      for_each_vector(0, width, [&](int column, auto lanes) FF_LAMBDA {
        const Floats normalised = (load(row + column) - m.mean - m.mean_error) * m.inverse_deviation;
        out.write(column, lanes, normalised * load(weight + column) + load(bias + column));
      });
    }
  }
}

template <class X, class Sum>
void backward_rows(const LayerNormGradients call, Share share, const float* weight, float* partial) {
  const int width = call.width, height = batch_height(width);
  Scratch scratch;
  const Panel normalised = make_panel(scratch, height, width), scaled = make_panel(scratch, height, width);
  // The parameters' gradients are summed in two levels, to stay precise over many rows.
  constexpr int kChainRows = 256;
  const Panel chain = make_panel(scratch, 2, width), total = make_panel(scratch, 2, width);
  zero(chain, 2, width);
  zero(total, 2, width);
  float *d_weight = chain.row(0), *d_bias = chain.row(1), *buffer = scratch.take(multiplier_floats(width));

  int chained = 0;
  for (int64_t first = share.begin; first < share.end; first += height) {
    const int count = lesser<int64_t>(height, share.end - first);
    float slopes[kMostBatchRows], offsets[kMostBatchRows];
    for (int r = 0; r < count; ++r) {
      const Row<Sum> sum(call.sum, first + r), d_out(call.d_out, first + r);
      const RowMoments m = call.moments[first + r];
      float *normalised_row = normalised.row(r), *scaled_row = scaled.row(r);
      const TwoSums sums = sum_over(width, [&](int column, auto lanes) FF_LAMBDA {
        const Floats unit = padded((sum.read(column, lanes) - m.mean - m.mean_error) * m.inverse_deviation, lanes, 0.f);
        const Floats gradient = d_out.read(column, lanes), d_unit = gradient * load(weight + column);
        store(d_weight + column, load(d_weight + column) + gradient * unit);
        store(d_bias + column, load(d_bias + column) + gradient);
        store(normalised_row + column, unit);
        store(scaled_row + column, d_unit);
        return TwoSums{d_unit * unit, d_unit};
      });
      slopes[r] = lane_sum(sums.first) / width;
      offsets[r] = lane_sum(sums.second) / width;
    }

    for (int r = 0; r < count; ++r) {
      const int64_t id = first + r;
      const Row<Sum> d_sum(call.d_sum, id), d_sum_out(call.d_sum_out, id);
      const Row<Sum> next_sum(call.sum, id + height), next_d_out(call.d_out, id + height);
      const Row<X> d_x(call.d_x, id);
      const float *normalised_row = normalised.row(r), *scaled_row = scaled.row(r);
      const float slope = slopes[r], offset = offsets[r], inverse_deviation = call.moments[id].inverse_deviation;
      const float* multipliers = call.dropout ? draw_multipliers(call.dropout, id, {0, width}, buffer) : nullptr;
      for_each_vector(0, width, [&](int column, auto lanes) FF_LAMBDA {
        next_sum.prefetch(column);
        next_d_out.prefetch(column);
        Floats gradient = (load(scaled_row + column) - offset - load(normalised_row + column) * slope) * inverse_deviation;
        if (call.d_sum_out) gradient += d_sum_out.read(column, lanes);
        d_sum.write(column, lanes, gradient);
        if (call.d_x) d_x.write(column, lanes, multipliers ? gradient * load(multipliers + column) : gradient);
      });
    }

    if ((chained += count) >= kChainRows || first + count == share.end) {
      add_scaled(chain, 2, width, 1.f, total);
      zero(chain, 2, width);
      chained = 0;
    }
  }
  for (int r = 0; r < 2 && partial; ++r) std::copy_n(total.row(r), width, partial + int64_t(r) * width);
}

int threads_for(int64_t rows, int width, Launch launch) {
  return rows * width < kParallelElements ? 1 : launch.workers;
}

}  // namespace

void layer_norm_forward(const LayerNorm& call, Launch launch) {
  Scratch scratch;
  const float* weight = parameter_floats(call.weight, call.width, 1.f, scratch);
  const float* bias = parameter_floats(call.bias, call.width, 0.f, scratch);
  const int threads = threads_for(call.rows, call.width, launch);
  with_elements(call.x.dtype, call.out.dtype, [&]<class X, class Sum>(X, Sum) {
    parallel_for(threads, threads, [&](int64_t task) {
      forward_rows<X, Sum>(call, Share(call.rows, task, threads), weight, bias);
    });
  });
}

void layer_norm_backward(const LayerNormGradients& call, Launch launch) {
  Scratch scratch;
  const float* weight = parameter_floats(call.weight, call.width, 1.f, scratch);
  const int threads = threads_for(call.rows, call.width, launch), parts = call.partials ? call.parts : threads;
  with_elements((call.d_x ? call.d_x : call.sum).dtype, call.sum.dtype, [&]<class X, class Sum>(X, Sum) {
    parallel_for(parts, threads, [&](int64_t part) {
      float* partial = call.partials ? call.partials + 2 * part * call.width : nullptr;
      backward_rows<X, Sum>(call, Share(call.rows, part, parts), weight, partial);
    });
  });
}

}  // namespace ff
