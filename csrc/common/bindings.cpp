// Turns the arguments of a TVM FFI call into parameter structs. They arrive in the order of the
// tuples in kernels/calls.py, followed by the outputs and the worker count.
#include "common/arguments.h"

namespace ff {
namespace {

// A norm's tensor is a matrix with any row stride, or contiguous with any number of axes.
Matrix rows_of(Tensor tensor) {
  Matrix rows = view_of(tensor);
  if (tensor && tensor->ndim > 2) rows.row_stride = size_at(tensor, 1);
  return rows;
}

int64_t count_rows(Tensor tensor) {
  int64_t rows = 1;
  for (int axis = 2; axis <= tensor->ndim; ++axis) rows *= size_at(tensor, axis);
  return rows;
}

Dropout read_dropout(Arguments& args) {
  return {data_of<int64_t>(args.tensor()), int(args.integer()), args.real()};
}

Attention read_attention(Arguments& args) {
  Attention call{};
  const Tensor q = args.tensor(), k = args.tensor(), v = args.tensor();
  call.mask = view_of(args.tensor());
  call.bias = view_of(args.tensor());
  call.sinks = data_of<float>(args.tensor());
  const Tensor offsets = args.tensor();
  call.query_offsets = data_of<int32_t>(offsets);
  call.key_offsets = data_of<int32_t>(args.tensor());
  call.max_queries = args.integer();
  call.max_keys = args.integer();
  call.band = args.band();
  call.scale = args.real();
  call.softcap = args.real();
  const bool with_lse = args.integer();
  call.dropout = read_dropout(args);

  const bool packed = offsets != nullptr;
  const int row_axis = packed ? 3 : 2, head_axis = packed ? 2 : 3;
  call.q = view_of(q, packed);
  call.k = view_of(k, packed);
  call.v = view_of(v, packed);
  call.out = view_of(args.tensor(), packed);
  call.batch = size_at(q, 4);
  call.sequences = packed ? size_at(offsets, 1) + 1 : call.batch;
  call.heads = size_at(q, head_axis);
  call.kv_heads = size_at(k, head_axis);
  call.queries = size_at(q, row_axis);
  call.keys = size_at(k, row_axis);
  call.dim = size_at(q, 1);
  call.value_dim = size_at(v, 1);

  const int64_t rows = call.batch * call.heads * call.queries;
  call.row_max = data_of<float>(args.tensor());
  call.inverse_sum = call.row_max ? call.row_max + rows : nullptr;
  call.lse = with_lse ? call.inverse_sum + rows : nullptr;
  return call;
}

template <class Call>
View read_rows(Arguments& args, Call& call) {
  const Tensor tensor = args.tensor();
  call.batch = size_at(tensor, 4);
  call.heads = size_at(tensor, 3);
  call.rows = size_at(tensor, 2);
  call.width = size_at(tensor, 1);
  return view_of(tensor);
}

void bind_attention_forward(Arguments args) {
  const Attention call = read_attention(args);
  attention_forward(call, args.launch());
}

void bind_attention_backward(Arguments args) {
  const Attention call = read_attention(args);
  const bool packed = call.query_offsets != nullptr;
  AttentionGradients gradients{};
  gradients.d_out = view_of(args.tensor(), packed);
  gradients.d_lse = data_of<float>(args.tensor());
  args.integer();  // whether the bias needs a gradient, which its buffer also tells
  gradients.d_q = view_of(args.tensor(), packed);
  gradients.d_k = view_of(args.tensor(), packed);
  gradients.d_v = view_of(args.tensor(), packed);
  gradients.d_bias = view_of(args.tensor());
  gradients.delta = data_of<float>(args.tensor());
  attention_backward(call, gradients, args.launch());
}

void bind_softmax_forward(Arguments args) {
  Softmax call{};
  call.x = read_rows(args, call);
  call.mask = view_of(args.tensor());
  call.band = args.band();
  call.scale = args.real();
  args.integer();  // whether to keep the undropped probabilities, which their buffer also tells
  call.dropout = read_dropout(args);
  call.out = view_of(args.tensor());
  call.undropped = view_of(args.tensor());
  softmax_forward(call, args.launch());
}

void bind_softmax_backward(Arguments args) {
  SoftmaxGradients call{};
  call.probabilities = read_rows(args, call);
  call.d_out = view_of(args.tensor());
  call.scale = args.real();
  call.dropout = read_dropout(args);
  call.d_x = view_of(args.tensor());
  softmax_backward(call, args.launch());
}

void bind_layer_norm_forward(Arguments args) {
  LayerNorm call{};
  const Tensor x = args.tensor();
  call.x = rows_of(x);
  call.width = size_at(x, 1);
  call.rows = count_rows(x);
  call.residual = rows_of(args.tensor());
  call.weight = rows_of(args.tensor());
  call.bias = rows_of(args.tensor());
  call.eps = args.real();
  args.integer();  // whether to keep the sum, which its buffer also tells
  call.dropout = read_dropout(args);
  call.out = rows_of(args.tensor());
  call.sum = rows_of(args.tensor());
  call.moments = data_of<RowMoments>(args.tensor());
  layer_norm_forward(call, args.launch());
}

void bind_layer_norm_backward(Arguments args) {
  LayerNormGradients call{};
  const Tensor sum = args.tensor();
  call.sum = rows_of(sum);
  call.width = size_at(sum, 1);
  call.rows = count_rows(sum);
  call.weight = rows_of(args.tensor());
  call.moments = data_of<RowMoments>(args.tensor());
  call.d_out = rows_of(args.tensor());
  call.d_sum_out = rows_of(args.tensor());
  args.integer();  // these two say which buffers to allocate
  args.integer();
  call.dropout = read_dropout(args);
  call.d_sum = rows_of(args.tensor());
  call.d_x = rows_of(args.tensor());
  const Tensor partials = args.tensor();
  call.partials = data_of<float>(partials);
  call.parts = partials ? size_at(partials, 3) : 0;
  layer_norm_backward(call, args.launch());
}

}  // namespace
}  // namespace ff

FF_EXPORT(attention_forward)
FF_EXPORT(attention_backward)
FF_EXPORT(softmax_forward)
FF_EXPORT(softmax_backward)
FF_EXPORT(layer_norm_forward)
FF_EXPORT(layer_norm_backward)
