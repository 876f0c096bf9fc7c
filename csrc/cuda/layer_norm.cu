// Layer norm and RMS norm, with dropout and a residual fused in front. T is the dtype of the sum; x
// may be narrower.
#include "cuda/rows.cuh"

namespace ff {
namespace {

template <DType T>
FF_DEVICE float as_stored(float x) {
  if constexpr (T == DType::kFloat32) return x;
  else return widen<T>(uint16_t(pack_pair<T>(x, 0.f)));
}

FF_DEVICE float normalised(float x, RowMoments moments) {
  return (x - moments.centre - moments.offset) * moments.inverse_deviation;
}

template <DType T, bool Resident>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    layer_norm_kernel(const LayerNorm call, const RowPlan plan) {
  const int64_t row = int64_t(blockIdx.x) * plan.block_rows + plan.slot();
  const int limit = row < call.rows ? call.width : 0;
  Slice x, other;
  const auto gather = [&](int first) {
    if (!call.residual) return plan.fetch<T>(call.x.from(row), first, limit).into(x);
    const SliceLoad<T> residual = plan.fetch<T>(call.residual.from(row), first, limit);
    if (call.x.dtype == T) plan.fetch<T>(call.x.from(row), first, limit).into(x);
    else plan.read_any(call.x.from(row), first, limit, x);
    residual.into(other);
    plan.drop(call.dropout, row, first, x);
    // The backward pass sees the sum as it is stored, so that is what gets normalised.
    plan.for_each_element(
        first, [&](int run, int i, int) { x[run][i] = as_stored<T>(x[run][i] + other[run][i]); });
  };

  float total = 0.f, linear = 0.f, squared = 0.f;
  plan.for_each_segment<Resident>([&](int first) {
    gather(first);
    if (call.sum) plan.write<T>(call.sum.from(row), first, limit, x);
    plan.for_each_element(first, [&](int run, int i, int) { total += x[run][i]; });
  });
  const float centre = call.rms ? 0.f : plan.sum(total) / call.width;
  plan.for_each_segment<Resident>([&](int first) {
    if (!Resident) gather(first);
    plan.for_each_element(first, [&](int run, int i, int column) {
      const float centred = column < limit ? x[run][i] - centre : 0.f;
      linear += centred;
      squared += centred * centred;
    });
  });
  const float offset = call.rms ? 0.f : plan.sum(linear) / call.width;
  const float variance = greater(plan.sum(squared) / call.width - offset * offset, 0.f);
  const RowMoments moments{centre, offset, 1.f / sqrtf(variance + call.eps)};
  if (limit && plan.member() == 0) call.moments[row] = moments;

  plan.for_each_segment<Resident>([&](int first) {
    if (!Resident) gather(first);
    if (call.weight) plan.read_any(call.weight, first, limit, other);
    plan.for_each_element(first, [&](int run, int i, int) {
      x[run][i] = normalised(x[run][i], moments) * (call.weight ? other[run][i] : 1.f);
    });
    if (call.bias) {
      plan.read_any(call.bias, first, limit, other);
      plan.for_each_element(first, [&](int run, int i, int) { x[run][i] += other[run][i]; });
    }
    plan.write<T>(call.out.from(row), first, limit, x);
  });
}

// Adds up what the block's rows hold, column by column.
FF_DEVICE void write_block_sum(const RowPlan& plan, const Slice& x, float* target) {
  float* staged = reinterpret_cast<float*>(shared_memory() + RowPlan::kReductionBytes);
  // Element-major, so that neighbouring threads use neighbouring banks.
  plan.for_each_element(0, [&](int run, int i, int) {
    staged[(run * kRun + i) * blockDim.x + threadIdx.x] = x[run][i];
  });
  __syncthreads();
  for (int index = threadIdx.x; index < plan.segment(); index += blockDim.x) {
    const int own = index / plan.row_threads, member = index % plan.row_threads;
    const int column = (own / kRun * plan.row_threads + member) * kRun + own % kRun;
    float sum = 0.f;
    for (int slot = 0; slot < plan.block_rows; ++slot)
      sum += staged[own * blockDim.x + slot * plan.row_threads + member];
    if (column < plan.width) target[column] = sum;
  }
  __syncthreads();
}

// A block strides over the rows, and sums the parameters' gradients into its own partials.
template <DType T, bool Resident>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    layer_norm_backward_kernel(const LayerNormGradients call, const RowPlan plan) {
  float* partial = call.partials ? call.partials + 2 * int64_t(blockIdx.x) * call.width : nullptr;
  Slice d_weight = {}, d_bias = {};
  for (int64_t base = int64_t(blockIdx.x) * plan.block_rows; base < call.rows;
       base += int64_t(gridDim.x) * plan.block_rows) {
    const int64_t row = base + plan.slot();
    const int limit = row < call.rows ? call.width : 0;
    const RowMoments moments = limit ? call.moments[row] : RowMoments{};
    Slice unit, gradient;
    const auto read = [&](int first) {
      const SliceLoad<T> sum = plan.fetch<T>(call.sum.from(row), first, limit);
      plan.fetch<T>(call.d_out.from(row), first, limit).into(gradient);
      sum.into(unit);
      plan.for_each_element(first, [&](int run, int i, int column) {
        unit[run][i] = column < limit ? normalised(unit[run][i], moments) : 0.f;
      });
    };
    const auto apply_weight = [&](int first) {
      FF_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        if (!call.weight) break;
        Run weight;
        read_any_run(call.weight, plan.column(first, run), limit, weight);
        FF_UNROLL
        for (int i = 0; i < kRun; ++i) gradient[run][i] = __fmul_rn(gradient[run][i], weight[i]);
      }
    };

    float slope = 0.f, mean = 0.f;
    plan.for_each_segment<Resident>([&](int first) {
      read(first);
      plan.for_each_element(first, [&](int run, int i, int column) {
        const float for_weight = gradient[run][i] * unit[run][i], for_bias = gradient[run][i];
        if (Resident) {
          d_weight[run][i] += for_weight;
          d_bias[run][i] += for_bias;
        } else if (partial && column < limit) {
          // One row to a block here, so the same thread always has this column.
          const bool fresh = base == blockIdx.x;
          partial[column] = for_weight + (fresh ? 0.f : partial[column]);
          partial[call.width + column] = for_bias + (fresh ? 0.f : partial[call.width + column]);
        }
      });
      apply_weight(first);
      plan.for_each_element(first, [&](int run, int i, int) {
        slope += gradient[run][i] * unit[run][i];
        mean += gradient[run][i];
      });
    });
    slope = plan.sum(slope) / call.width;
    mean = call.rms ? 0.f : plan.sum(mean) / call.width;

    plan.for_each_segment<Resident>([&](int first) {
      if (!Resident) {
        read(first);
        apply_weight(first);
      }
      plan.for_each_element(first, [&](int run, int i, int) {
        gradient[run][i] =
            (gradient[run][i] - mean - unit[run][i] * slope) * moments.inverse_deviation;
      });
      if (call.d_sum_out) {
        plan.fetch<T>(call.d_sum_out.from(row), first, limit).into(unit);
        plan.for_each_element(first,
                              [&](int run, int i, int) { gradient[run][i] += unit[run][i]; });
      }
      plan.write<T>(call.d_sum.from(row), first, limit, gradient);
      if (!call.d_x) return;
      plan.drop(call.dropout, row, first, gradient);
      if (call.d_x.dtype == T) plan.write<T>(call.d_x.from(row), first, limit, gradient);
      else if (call.d_x.dtype == DType::kBFloat16)
        plan.write<DType::kBFloat16>(call.d_x.from(row), first, limit, gradient);
      else plan.write<DType::kFloat16>(call.d_x.from(row), first, limit, gradient);
    });
  }
  if (Resident && partial) {
    write_block_sum(plan, d_weight, partial);
    write_block_sum(plan, d_bias, partial + call.width);
  }
}

}  // namespace

void layer_norm_forward(const LayerNorm& call, Launch where) {
  const RowPlan plan(call.width);
  with_type(call.out.dtype, [&]<DType T>(Type<T>) {
    launch(plan.resident() ? layer_norm_kernel<T, true> : layer_norm_kernel<T, false>, where,
           ceil_div(call.rows, plan.block_rows), plan.threads(), RowPlan::kReductionBytes, call,
           plan);
  });
}

void layer_norm_backward(const LayerNormGradients& call, Launch where) {
  const RowPlan plan(call.width);
  const int64_t blocks = call.partials ? call.parts : ceil_div(call.rows, plan.block_rows);
  with_type(call.sum.dtype, [&]<DType T>(Type<T>) {
    launch(plan.resident() ? layer_norm_backward_kernel<T, true>
                           : layer_norm_backward_kernel<T, false>,
           where, blocks, plan.threads(), RowPlan::kReductionBytes + plan.threads() * sizeof(Slice),
           call, plan);
  });
}

}  // namespace ff
