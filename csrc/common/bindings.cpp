// Turns the arguments of the kernels that every library has into their parameter structs.
#include "common/arguments.h"

namespace ff {
namespace {

Attention read_attention(Arguments& args) {
  Attention call{};
  const Tensor q = args.tensor("q"), k = args.tensor("k"), v = args.tensor("v");
  call.mask = view_of(args.optional("mask"));
  call.bias = view_of(args.optional("bias"));
  call.sinks = args.array<float>("sinks");
  const Tensor offsets = args.flat<int32_t>("query_offsets");
  call.query_offsets = data_of<int32_t>(offsets);
  call.key_offsets = args.array<int32_t>("key_offsets");
  call.max_queries = args.integer("max_queries");
  call.max_keys = args.integer("max_keys");
  call.band = args.band();
  call.scale = args.real("scale");
  call.softcap = args.real("softcap");
  const bool with_lse = args.flag("with_lse");
  call.dropout = args.dropout();
  const Tensor slopes = args.flat<float>("alibi_slopes");
  call.alibi_slopes = data_of<float>(slopes);
  call.alibi_stride = slopes && slopes->ndim == 2 ? size_at(slopes, 1) : 0;
  call.key_lengths = args.array<int32_t>("key_lengths");
  const Tensor table = args.flat<int32_t>("block_table");
  args.skip("contiguous_out");

  const bool packed = offsets != nullptr;
  const int row_axis = packed ? 3 : 2, head_axis = packed ? 2 : 3;
  call.q = view_of(q, packed);
  call.k = view_of(k, packed);
  call.v = view_of(v, packed);
  call.out = view_of(args.tensor("out"), packed);
  call.batch = size_at(q, 4);
  call.sequences = packed ? size_at(offsets, 1) + 1 : call.batch;
  call.heads = size_at(q, head_axis);
  call.kv_heads = size_at(k, head_axis);
  call.queries = size_at(q, row_axis);
  call.keys = size_at(k, row_axis);
  call.dim = size_at(q, 1);
  call.value_dim = size_at(v, 1);
  if (table) {
    call.pages = {data_of<int32_t>(table), int(size_at(table, 1)), int(call.keys),
                  int(lesser<int64_t>(size_at(k, 4), INT32_MAX))};
    call.keys *= call.pages.blocks;
  }

  const int64_t rows = call.batch * call.heads * call.queries;
  call.row_max = args.array<float>("stats");
  call.inverse_sum = call.row_max ? call.row_max + rows : nullptr;
  call.lse = with_lse ? call.inverse_sum + rows : nullptr;
  return call;
}

template <class Call>
View read_rows(Tensor tensor, Call& call) {
  call.batch = size_at(tensor, 4);
  call.heads = size_at(tensor, 3);
  call.rows = size_at(tensor, 2);
  call.width = size_at(tensor, 1);
  return view_of(tensor);
}

void bind_attention_forward(Arguments& args) {
  const Attention call = read_attention(args);
  args.run(attention_forward, call);
}

void bind_attention_backward(Arguments& args) {
  const Attention call = read_attention(args);
  const bool packed = call.query_offsets != nullptr;
  AttentionGradients gradients{};
  gradients.d_out = view_of(args.tensor("d_out"), packed);
  gradients.d_lse = args.array<float>("d_lse");
  args.skip("bias_gradient");
  gradients.d_q = view_of(args.tensor("d_q"), packed);
  gradients.d_k = view_of(args.tensor("d_k"), packed);
  gradients.d_v = view_of(args.tensor("d_v"), packed);
  gradients.d_bias = view_of(args.optional("d_bias"));
  gradients.delta = args.array<float>("delta");
  attention_backward(call, gradients, args.launch());
}

void bind_softmax_forward(Arguments& args) {
  Softmax call{};
  call.x = read_rows(args.tensor("x"), call);
  call.mask = view_of(args.optional("mask"));
  call.band = args.band();
  call.scale = args.real("scale");
  args.skip("keep_undropped");
  call.dropout = args.dropout();
  call.out = view_of(args.tensor("out"));
  call.undropped = view_of(args.optional("undropped"));
  softmax_forward(call, args.launch());
}

void bind_softmax_backward(Arguments& args) {
  SoftmaxGradients call{};
  call.probabilities = read_rows(args.tensor("probabilities"), call);
  call.d_out = view_of(args.tensor("d_out"));
  call.scale = args.real("scale");
  call.dropout = args.dropout();
  call.d_x = view_of(args.tensor("d_x"));
  softmax_backward(call, args.launch());
}

void bind_layer_norm_forward(Arguments& args) {
  LayerNorm call{};
  const Tensor x = args.tensor("x");
  call.x = rows_of(x);
  call.width = size_at(x, 1);
  call.rows = count_rows(x);
  call.residual = rows_of(args.optional("residual"));
  call.weight = rows_of(args.optional("weight"));
  call.bias = rows_of(args.optional("bias"));
  call.eps = args.real("eps");
  args.skip("keep_sum");
  call.dropout = args.dropout();
  call.rms = args.flag("rms");
  call.out = rows_of(args.tensor("out"));
  call.sum = rows_of(args.optional("sum"));
  call.moments = data_of<RowMoments>(args.flat<float>("moments"));
  args.run(layer_norm_forward, call);
}

void bind_layer_norm_backward(Arguments& args) {
  LayerNormGradients call{};
  const Tensor sum = args.tensor("sum");
  call.sum = rows_of(sum);
  call.width = size_at(sum, 1);
  call.rows = count_rows(sum);
  call.weight = rows_of(args.optional("weight"));
  call.moments = data_of<RowMoments>(args.flat<float>("moments"));
  call.d_out = rows_of(args.tensor("d_out"));
  call.d_sum_out = rows_of(args.optional("d_sum_out"));
  args.skip("d_x_dtype");
  args.skip("parameter_gradients");
  call.dropout = args.dropout();
  call.rms = args.flag("rms");
  call.d_sum = rows_of(args.tensor("d_sum"));
  call.d_x = rows_of(args.optional("d_x"));
  const Tensor partials = args.flat<float>("d_parameters");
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
