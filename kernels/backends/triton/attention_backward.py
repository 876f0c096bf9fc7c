"""Attention's backward pass, with the probabilities recomputed.

One kernel owns tiles of queries and another owns tiles of keys, so no gradient but a broadcast
bias's needs atomics. Short sequences take the second kernel alone.
"""

import torch
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton.attention_setup import inputs_of, layout_of, lengths_of
from fusedformer.kernels.backends.triton.gradients import Gradients
from fusedformer.kernels.backends.triton.key_gradients import keys_kernel
from fusedformer.kernels.backends.triton.launch import ceil_div, launch
from fusedformer.kernels.backends.triton.mask_summary import NO_SUMMARY, summarise
from fusedformer.kernels.backends.triton.query_gradients import queries_kernel
from fusedformer.kernels.backends.triton.tensors import View, view_of
from fusedformer.kernels.backends.triton.tuning import Tiling, run_fitting, tiling_for

_SHORT_KEYS = 64
_SHORT_QUERIES = 128


def attention_backward(
    call: AttentionCall,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    bias_gradient: bool,
    d_q: Tensor,
    d_k: Tensor,
    d_v: Tensor,
    d_bias: Tensor | None,
    delta: Tensor,
) -> None:
    inputs, lengths = inputs_of(call), lengths_of(call)
    packed = call.query_offsets is not None
    views = (view_of(x, packed) for x in (out, d_out, d_q, d_k, d_v))
    sequences, heads, kv_heads = lengths[0], call.q.shape[1], call.k.shape[1]
    bias_view = view_of(d_bias)
    bias_facts = _bias_facts(bias_view, (sequences, heads, *lengths[1:3]))
    gradients = Gradients._make((*views, bias_view, stats, d_lse, delta, *bias_facts))

    def run_queries(tiling: Tiling) -> None:
        layout = layout_of(call, tiling, tiling.rows)
        tile_programs = max(ceil_div(call.max_queries, tiling.rows), 1)
        launch(
            queries_kernel, (sequences * heads * tile_programs, layout.CHUNKS.value), out,
            inputs, *lengths, *summarise(call, inputs, layout, heads), tile_programs, gradients,
            layout, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip

    def run_keys(tiling: Tiling) -> None:
        layout = layout_of(call, tiling, tiling.rows)
        alone = (
            call.max_keys <= min(tiling.keys, _SHORT_KEYS)
            and call.max_queries <= _SHORT_QUERIES
            and layout.CHUNKS.value == 1
        )
        if not alone:
            run_fitting(run_queries, tiling_for("queries", call, call.max_queries), "queries", call)
        summary = NO_SUMMARY if alone else summarise(call, inputs, layout, heads)
        tile_programs = max(ceil_div(call.max_keys, tiling.keys), 1)
        if gradients.BIAS_ORDERED.value and gradients.BIAS_OVER_KEYS.value:
            tile_programs = 1
        for first, step, count in _waves(gradients, sequences, kv_heads):
            launch(
                keys_kernel, (count * tile_programs, layout.CHUNKS.value), out,
                inputs, *lengths, *summary, tile_programs, first, step, gradients, layout,
                alone, num_warps=tiling.warps, num_stages=tiling.stages,
            )  # fmt: skip

    run_fitting(run_keys, tiling_for("keys", call, call.max_queries), "keys", call)


def _bias_facts(d_bias: View | None, shape: tuple[int, ...]) -> list[tl.constexpr]:
    strides = (1, 1, 1, 1) if d_bias is None else d_bias[1:]
    summed = [size > 1 and not stride for size, stride in zip(shape, strides, strict=True)]
    ordered = any(summed) and torch.are_deterministic_algorithms_enabled()
    return [tl.constexpr(fact) for fact in (any(summed), *summed[2:], ordered)]


def _waves(gradients: Gradients, sequences: int, kv_heads: int) -> list[tuple[int, int, int]]:
    """Launches, as (first, step, count) over the pairs of a sequence and a KV head.

    For bitwise repeatable sums, pairs that share a slice of the bias go in separate launches.
    """
    over_batch = gradients.BIAS_ORDERED.value and not gradients.d_bias.batch
    over_heads = gradients.BIAS_ORDERED.value and not gradients.d_bias.head
    if over_batch and over_heads:
        return [(first, 1, 1) for first in range(sequences * kv_heads)]
    if over_batch:
        return [(batch * kv_heads, 1, kv_heads) for batch in range(sequences)]
    if over_heads:
        return [(head, kv_heads, sequences) for head in range(kv_heads)]
    return [(0, 1, sequences * kv_heads)]
