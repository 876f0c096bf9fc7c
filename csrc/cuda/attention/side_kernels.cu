// The small kernels that run before and after attention's main ones.
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/queries.cuh"

namespace ff {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

// A warp reads one cell, eight rows at a time, and stops once the flags can no longer change. For a
// dense bias that is at once.
__global__ void __launch_bounds__(kThreads)
    summary_kernel(const View view, const int queries, const int keys, const MaskSummary summary,
                   const int64_t cells) {
  const int64_t cell = int64_t(blockIdx.x) * kWarps + warp_id();
  if (cell >= cells) return;
  int64_t rest = cell;
  const auto take = [&](int64_t stride) {
    const int64_t index = stride ? rest / stride : 0;
    rest -= index * stride;
    return index;
  };
  const int64_t batch = take(summary.batch_stride), head = take(summary.head_stride);
  const int first_row = kCell * take(summary.row_stride), first_column = kCell * rest;
  const int last_row = summary.row_stride ? lesser(first_row + kCell, queries) - 1 : 0;
  const Matrix matrix = view.matrix(batch, head);

  bool visible = false, altered = false;
  for (int rows = first_row; rows <= last_row && !(visible && altered); rows += 8) {
    unrolled<8 * kCell / 32>([&](int i) {
      const int row = lesser(rows + i % 8, last_row);
      const int column = lesser(first_column + i / 8 * 32 + lane_id(), keys - 1);
      float term = read_one(matrix, row, column);
      if (view.dtype == DType::kBool) term = term ? 0.f : kHidden;
      visible |= term != kHidden;
      altered |= term != 0.f;
    });
    visible = __any_sync(kWholeWarp, visible);
    altered = __any_sync(kWholeWarp, altered);
  }
  if (lane_id() == 0)
    summary.cells[cell] = visible * MaskSummary::kVisible | altered * MaskSummary::kAltered;
}

// A block merges one row's splits, a thread to each pair of columns.
template <DType T>
__global__ void merge_kernel(const __grid_constant__ Attention call, const ForwardPlan plan) {
  const int64_t id = blockIdx.x, rows = count_rows(call), matrix = id / call.queries;
  const int head = matrix % call.heads, column = lesser<int>(2 * threadIdx.x, call.value_dim - 2);
  RowState row{kNoMaximum, 0.f};
  float2 values{};
#pragma unroll 8
  for (int split = 0; split < plan.splits; ++split) {
    const int64_t index = split * rows + id;
    const RowState state = in_global(plan.split_states)[index];
    const float2 share =
        *in_global(reinterpret_cast<float2*>(plan.split_values + index * call.value_dim + column));
    const float max = fmaxf(row.max, state.max);
    const float earlier = weight_of(row.max, max), later = weight_of(state.max, max);
    row = {max, row.sum * earlier + state.sum * later};
    values = {values.x * earlier + share.x * later, values.y * earlier + share.y * later};
  }
  const float factor = finish_row(call, row, head, id, threadIdx.x == 0);
  const Matrix out = call.out.matrix(matrix / call.heads, head);
  if (column == 2 * threadIdx.x)
    *reinterpret_cast<uint32_t*>(element<uint16_t>(out, id % call.queries, column)) =
        pack_pair<T>(values.x * factor, values.y * factor);
}

// The grid is (sequence and head, some blocks of queries).
template <DType T, bool Finish>
__global__ void __launch_bounds__(kThreads)
    queries_kernel(const __grid_constant__ Attention call,
                   const __grid_constant__ AttentionGradients gradients,
                   const __grid_constant__ BackwardPlan plan, const int head_blocks) {
  const int problem = blockIdx.x / head_blocks, index = problem / call.heads;
  for_query_blocks(
      call, gradients, plan, sequence_at(call, index), index, problem % call.heads,
      blockIdx.x % head_blocks * kWarps + warp_id(), head_blocks * kWarps,
      [](const QueryBlock& block) { Finish ? block.finish<T>() : block.prepare<T>(); });
}

template <bool Finish>
void launch_over_queries(const Attention& call, const AttentionGradients& gradients,
                         const BackwardPlan& plan, Launch where) {
  const int head_blocks = greater(ceil_div(call.max_queries, 16 * kWarps), 1);
  with_half_type(call, [&]<DType T>(Type<T>) {
    launch(queries_kernel<T, Finish>, where, call.sequences * call.heads * head_blocks, kThreads, 0,
           call, gradients, plan, head_blocks);
  });
}

}  // namespace

void summarise(const Attention& call, const View& view, const MaskSummary& summary, int64_t cells,
               Launch where) {
  launch(summary_kernel, where, ceil_div(cells, kWarps), kThreads, 0, view, call.queries, call.keys,
         summary, cells);
}

void merge_splits(const Attention& call, const ForwardPlan& plan, Launch where) {
  with_half_type(call, [&]<DType T>(Type<T>) {
    launch(merge_kernel<T>, where, count_rows(call), round_up(call.value_dim / 2, 32), 0, call,
           plan);
  });
}

void prepare_queries(const Attention& call, const AttentionGradients& gradients,
                     const BackwardPlan& plan, Launch where) {
  launch_over_queries<false>(call, gradients, plan, where);
}

void finish_queries(const Attention& call, const AttentionGradients& gradients,
                    const BackwardPlan& plan, Launch where) {
  launch_over_queries<true>(call, gradients, plan, where);
}

}  // namespace ff
