// Layer norm and RMS norm, with dropout and a residual in front. A row is read from memory once.
#include <algorithm>
#include <cmath>

#include "cpu/dropout.h"
#include "cpu/elements.h"
#include "cpu/panel.h"
#include "cpu/rows.h"

namespace ff {
namespace {

struct TwoSums {
  Floats first, second;

  FF_INLINE void operator+=(TwoSums other) {
    first += other.first;
    second += other.second;
  }
};

template <class Element>
using DenseRow = Row<Element, true>;
using Parameter = DenseRow<Float32>;

Parameter as_floats(const Matrix& parameter, int width, float if_absent, Scratch& scratch) {
  if (parameter && parameter.dtype == DType::kFloat32 && parameter.column_stride == 1)
    return {parameter, 0};
  const Panel spare = make_panel(scratch, 1, width);
  if (parameter) pack(parameter, 1, width, spare);
  else std::fill_n(spare.data, width, if_absent);
  return {Matrix{reinterpret_cast<char*>(spare.data)}, 0};
}

// Narrow rows go through each stage together, so that the latencies of their reductions overlap.
constexpr int kMostBatchRows = 8;
int batch_height(int width) { return clamped(kRowBatchFloats / width, 1, kMostBatchRows); }

// Calls body(Element of x, Element of the sum). They differ only for a 16-bit x on an fp32
// residual.
template <class Body>
void with_elements(DType x, DType sum, Body body) {
  with_element(x, [&](auto element) {
    if (x == sum) body(element, element);
    else body(element, Float32{});
  });
}

// One pass about a guess at the mean. A guess more than a deviation off would cost precision, so
// then the pass is repeated about the mean that it found.
template <class Element>
FF_INLINE RowMoments moments_of(DenseRow<Element> row, int width, float eps) {
  const float share = 1.f / width;
  float centre = width >= kLanes ? lane_sum(row.read(0, Whole{})) / kLanes : row.read(0, 1)[0];
  for (bool again = false;; again = true) {
    const TwoSums sums = sum_over(width, [&](int column, auto count) FF_LAMBDA {
      const Floats centred = padded(row.read(column, count) - centre, count, 0.f);
      return TwoSums{centred, centred * centred};
    });
    const float offset = lane_sum(sums.first) * share;
    const float variance = greater(lane_sum(sums.second) * share - offset * offset, 0.f);
    if (again || offset * offset <= variance)
      return {centre, offset, 1.f / std::sqrt(variance + eps)};
    centre += offset;
  }
}

template <class Element>
FF_INLINE RowMoments moments_about_zero(DenseRow<Element> row, int width, float eps) {
  const Floats squares = sum_over(width, [&](int column, auto count) FF_LAMBDA {
    const Floats x = row.read(column, count);
    return x * x;
  });
  return {0.f, 0.f, 1.f / std::sqrt(lane_sum(squares) / width + eps)};
}

FF_INLINE Floats normalised(Floats x, RowMoments m) {
  return multiply_add(x - m.centre, splat(m.inverse_deviation),
                      splat(-m.offset * m.inverse_deviation));
}

template <class X, class Sum>
FF_INLINE void add_residual(const LayerNorm& call, int64_t r, DenseRow<Sum> sum, float* buffer) {
  const DenseRow<X> x(call.x, r);
  const DenseRow<Sum> residual(call.residual, r);
  const float* multipliers =
      call.dropout ? draw_multipliers(call.dropout, r, {0, call.width}, buffer) : nullptr;
  for_each_vector(0, call.width, [&](int column, auto count) FF_LAMBDA {
    Floats values = x.read(column, count);
    if (multipliers) values *= load(multipliers + column);
    sum.write(column, count, values + residual.read(column, count));
  });
}

template <class X, class Sum>
void forward_rows(const LayerNorm call, Share share, Parameter weight, Parameter bias) {
  const int width = call.width, height = batch_height(width);
  Scratch scratch;
  float* buffer = scratch.take(multiplier_floats(width));
  // A sum that is not kept waits in the output. Either way it is normalised as stored, which is
  // how the backward pass sees it.
  const Matrix input = !call.residual ? call.x : call.sum ? call.sum : call.out;
  for (int64_t first = share.begin; first < share.end; first += height) {
    const int64_t last = lesser(first + height, share.end);
    for (int64_t r = first; r < last && call.residual; ++r)
      add_residual<X, Sum>(call, r, {input, r}, buffer);
    RowMoments unsaved[kMostBatchRows];
    RowMoments* moments = call.moments ? call.moments + first : unsaved;
    for (int64_t r = first; r < last; ++r)
      moments[r - first] = call.rms ? moments_about_zero<Sum>({input, r}, width, call.eps)
                                    : moments_of<Sum>({input, r}, width, call.eps);
    for (int64_t r = first; r < last; ++r) {
      const DenseRow<Sum> source(input, r), out(call.out, r);
      const DenseRow<X> ahead(call.x, r + height);
      const RowMoments m = moments[r - first];
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        ahead.prefetch(column);
        const Floats unit = normalised(source.read(column, count), m);
        out.write(column, count, unit * weight.read(column, count) + bias.read(column, count));
      });
    }
  }
}

// Without `kExtras` there is no dropout, no gradient for the returned sum, and no separate d_x.
template <class X, class Sum, bool kExtras>
void backward_rows(const LayerNormGradients call, Share share, Parameter weight, Panel total) {
  const int width = call.width, height = batch_height(width);
  Scratch scratch;
  // The parameters' gradients are summed in two levels, to stay precise over many rows.
  constexpr int kChainRows = 256;
  const Panel chain = make_panel(scratch, 2, width);
  zero(chain, 2, width);
  zero(total, 2, width);
  float *d_weight = chain.row(0), *d_bias = chain.row(1),
        *buffer = scratch.take(multiplier_floats(width));

  int chained = 0;
  for (int64_t first = share.begin; first < share.end; first += height) {
    const int rows = lesser<int64_t>(height, share.end - first);
    float slopes[kMostBatchRows], means[kMostBatchRows];
    for (int r = 0; r < rows; ++r) {
      const DenseRow<Sum> sum(call.sum, first + r), d_out(call.d_out, first + r);
      const RowMoments m = call.moments[first + r];
      const TwoSums sums = sum_over(width, [&](int column, auto count) FF_LAMBDA {
        const Floats d_unit = d_out.read(column, count) * weight.read(column, count);
        return TwoSums{d_unit * (sum.read(column, count) - m.centre), d_unit};
      });
      means[r] = call.rms ? 0.f : lane_sum(sums.second) / width;
      slopes[r] = (lane_sum(sums.first) / width - m.offset * means[r]) * m.inverse_deviation;
    }

    for (int r = 0; r < rows; ++r) {
      const int64_t id = first + r;
      const DenseRow<Sum> sum(call.sum, id), d_out(call.d_out, id), d_sum(call.d_sum, id),
          d_sum_out(call.d_sum_out, id);
      const DenseRow<Sum> next_sum(call.sum, id + height), next_d_out(call.d_out, id + height);
      const DenseRow<X> d_x(call.d_x, id);
      const RowMoments m = call.moments[id];
      const float slope = slopes[r], mean = means[r];
      // One element normalises to zero whatever it is; eps must not blow a rounding error up.
      const float factor = width == 1 && !call.rms ? 0.f : m.inverse_deviation;
      const float* multipliers =
          call.dropout ? draw_multipliers(call.dropout, id, {0, width}, buffer) : nullptr;
      for_each_vector(0, width, [&](int column, auto count) FF_LAMBDA {
        next_sum.prefetch(column);
        next_d_out.prefetch(column);
        const Floats unit = normalised(sum.read(column, count), m);
        const Floats incoming = d_out.read(column, count);
        Floats gradient = (incoming * weight.read(column, count) - mean - unit * slope) * factor;
        store(d_weight + column, load(d_weight + column) + incoming * unit);
        store(d_bias + column, load(d_bias + column) + incoming);
        if (kExtras && call.d_sum_out) gradient += d_sum_out.read(column, count);
        d_sum.write(column, count, gradient);
        if (kExtras && call.d_x)
          d_x.write(column, count, multipliers ? gradient * load(multipliers + column) : gradient);
      });
    }

    if ((chained += rows) >= kChainRows || first + rows == share.end) {
      add_scaled(chain, 2, width, 1.f, total);
      zero(chain, 2, width);
      chained = 0;
    }
  }
}

}  // namespace

void layer_norm_forward(const LayerNorm& call, Launch launch) {
  if (!call.residual && call.rows * (call.width + kNormRowCost) < kParallelNormElements)
    launch.workers = 1;
  Scratch scratch;
  const Parameter weight = as_floats(call.weight, call.width, 1.f, scratch);
  const Parameter bias = as_floats(call.bias, call.width, 0.f, scratch);
  with_elements(call.x.dtype, call.out.dtype, [&]<class X, class Sum>(X, Sum) {
    share_rows(call.rows, call.width, launch,
               [&](Share share) { forward_rows<X, Sum>(call, share, weight, bias); });
  });
}

void layer_norm_backward(const LayerNormGradients& call, Launch launch) {
  Scratch scratch;
  const Parameter weight = as_floats(call.weight, call.width, 1.f, scratch);
  const int threads = threads_for_rows(call.rows, call.width, launch);
  const Panel totals = make_panel(scratch, 2 * threads, call.width);
  const DType x = (call.d_x ? call.d_x : call.sum).dtype;
  with_elements(x, call.sum.dtype, [&]<class X, class Sum>(X, Sum) {
    const bool extras = call.d_x || call.d_sum_out;
    const auto rows = extras ? backward_rows<X, Sum, true> : backward_rows<Sum, Sum, false>;
    parallel_for(threads, threads, [&](int64_t task) {
      rows(call, Share(call.rows, task, threads), weight, totals.from(2 * task));
    });
  });
  if (!call.partials) return;
  // The threads' sums are few, so they are added up here, into a single part.
  for (int task = 1; task < threads; ++task)
    add_scaled(totals.from(2 * task), 2, call.width, 1.f, totals);
  for (int r = 0; r < 2; ++r)
    std::copy_n(totals.row(r), call.width, call.partials + int64_t(r) * call.width);
}

}  // namespace ff
