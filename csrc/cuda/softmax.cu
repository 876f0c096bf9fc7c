// Masked softmax with dropout.
#include "common/sequence.h"
#include "cuda/rows.cuh"

namespace ff {
namespace {

// This thread's row. Past the last one, `limit` is 0.
struct RowPosition {
  int64_t id, batch, head;
  int row, limit;

  template <class Call>
  FF_DEVICE RowPosition(const Call& call, const RowPlan& plan)
      : id(int64_t(blockIdx.x) * plan.block_rows + plan.slot()) {
    const int64_t matrix = id / call.rows;
    row = id - matrix * call.rows;
    batch = matrix / call.heads;
    head = matrix - batch * call.heads;
    limit = batch < call.batch ? call.width : 0;
  }

  FF_DEVICE Matrix of(const View& view) const { return view.matrix(batch, head).from(row); }
};

template <DType T, bool Resident>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    softmax_kernel(const Softmax call, const RowPlan plan) {
  const RowPosition position(call, plan);
  const int visible = lesser(
      diagonals_of(call.band, call.rows, call.width).keys_of(position.row).end, position.limit);
  // Whole runs past the last visible column are never read.
  const int readable = lesser(round_up(greater(visible, 0), kRun), position.limit);
  Slice x;
  const auto read_logits = [&](int first) {
    Slice mask = {};
    const SliceLoad<T> scores = plan.fetch<T>(position.of(call.x), first, readable);
    if (call.mask) plan.read_any(position.of(call.mask), first, readable, mask);
    scores.into(x);
    const bool boolean = call.mask && call.mask.dtype == DType::kBool;
    plan.for_each_element(first, [&](int run, int i, int column) {
      const bool hidden = column >= visible || (boolean && mask[run][i] == 0.f);
      x[run][i] =
          hidden ? kHidden : __fmul_rn(x[run][i], call.scale) + (boolean ? 0.f : mask[run][i]);
    });
  };

  float largest = kHidden, sum = 0.f;
  plan.for_each_segment<Resident>([&](int first) {
    read_logits(first);
    plan.for_each_element(first, [&](int run, int i, int) { largest = fmaxf(largest, x[run][i]); });
  });
  const float shift = shift_for(plan.max(largest));
  const auto exponentiate = [&](int first) {
    if (!Resident) read_logits(first);
    plan.for_each_element(first,
                          [&](int run, int i, int) { x[run][i] = fast_exp(x[run][i] - shift); });
  };
  plan.for_each_segment<Resident>([&](int first) {
    exponentiate(first);
    plan.for_each_element(first, [&](int run, int i, int) { sum += x[run][i]; });
  });
  const float inverse_sum = inverse_or_zero(plan.sum(sum));
  plan.for_each_segment<Resident>([&](int first) {
    if (!Resident) exponentiate(first);
    plan.for_each_element(first, [&](int run, int i, int) { x[run][i] *= inverse_sum; });
    if (call.undropped) plan.write<T>(position.of(call.undropped), first, position.limit, x);
    plan.drop(call.dropout, position.id, first, x);
    plan.write<T>(position.of(call.out), first, position.limit, x);
  });
}

template <DType T, bool Resident>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    softmax_backward_kernel(const SoftmaxGradients call, const RowPlan plan) {
  const RowPosition position(call, plan);
  Slice p, d_p;
  const auto read = [&](int first) {
    const SliceLoad<T> probabilities =
        plan.fetch<T>(position.of(call.probabilities), first, position.limit);
    plan.fetch<T>(position.of(call.d_out), first, position.limit).into(d_p);
    probabilities.into(p);
    plan.drop(call.dropout, position.id, first, d_p);
  };
  float delta = 0.f;
  plan.for_each_segment<Resident>([&](int first) {
    read(first);
    plan.for_each_element(first, [&](int run, int i, int) { delta += p[run][i] * d_p[run][i]; });
  });
  delta = plan.sum(delta);
  plan.for_each_segment<Resident>([&](int first) {
    if (!Resident) read(first);
    plan.for_each_element(
        first, [&](int run, int i, int) { p[run][i] *= (d_p[run][i] - delta) * call.scale; });
    plan.write<T>(position.of(call.d_x), first, position.limit, p);
  });
}

template <class Call>
void launch_over_rows(void (*resident)(Call, RowPlan), void (*streaming)(Call, RowPlan),
                      const Call& call, Launch where) {
  const RowPlan plan(call.width);
  launch(plan.resident() ? resident : streaming, where,
         ceil_div(call.batch * call.heads * call.rows, plan.block_rows), plan.threads(),
         RowPlan::kReductionBytes, call, plan);
}

}  // namespace

void softmax_forward(const Softmax& call, Launch where) {
  with_type(call.x.dtype, [&]<DType T>(Type<T>) {
    launch_over_rows(softmax_kernel<T, true>, softmax_kernel<T, false>, call, where);
  });
}

void softmax_backward(const SoftmaxGradients& call, Launch where) {
  with_type(call.probabilities.dtype, [&]<DType T>(Type<T>) {
    launch_over_rows(softmax_backward_kernel<T, true>, softmax_backward_kernel<T, false>, call,
                     where);
  });
}

}  // namespace ff
