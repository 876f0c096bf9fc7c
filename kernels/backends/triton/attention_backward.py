"""Attention's backward pass, with the probabilities recomputed.

A program owns a tile of keys, and takes five products for each tile of queries that it meets. It
adds its share of the queries' gradient atomically, unless there is only one tile of keys. In
deterministic mode another kernel computes that gradient, at the price of two more products.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton.attention_setup import (
    inputs_of,
    lengths_of,
    tf32_allowed,
    traits_of,
)
from fusedformer.kernels.backends.triton.gradients import (
    Gradients,
    delta_kernel,
    round_sum_kernel,
)
from fusedformer.kernels.backends.triton.key_gradients import keys_kernel
from fusedformer.kernels.backends.triton.launch import Operand, Plan, ceil_div, constant, planned
from fusedformer.kernels.backends.triton.mask_summary import with_summaries
from fusedformer.kernels.backends.triton.query_gradients import queries_kernel
from fusedformer.kernels.backends.triton.tensors import View, view_of
from fusedformer.kernels.backends.triton.tuning import (
    WARP_GROUP_CHIPS,
    Tiling,
    plan_fitting,
    precision_for,
)

# For the kernels that run before and after the main ones.
_ROWS_PER_PROGRAM = 32


class Wave(NamedTuple):
    """One launch, over some pairs of a sequence and a KV head."""

    first: int
    step: int
    pairs: int


def _bias_facts(
    d_bias: View | None, shape: tuple[int, ...], deterministic: bool
) -> dict[str, tl.constexpr]:
    strides = (1,) * 4 if d_bias is None else (d_bias.batch, d_bias.head, d_bias.row, d_bias.column)
    summed = [size > 1 and not stride for size, stride in zip(shape, strides, strict=True)]
    return {
        "BIAS_SHARED": constant(any(summed)),
        "BIAS_OVER_QUERIES": constant(summed[2]),
        "BIAS_OVER_KEYS": constant(summed[3]),
        "BIAS_ORDERED": constant(any(summed) and deterministic),
    }


def _waves(gradients: Gradients, sequences: int, kv_heads: int) -> list[Wave]:
    """For bitwise repeatable sums, pairs that share a slice of the bias go in separate launches."""
    over_batch = gradients.BIAS_ORDERED.value and not gradients.d_bias.batch
    over_heads = gradients.BIAS_ORDERED.value and not gradients.d_bias.head
    if over_batch and over_heads:
        return [Wave(first, 1, 1) for first in range(sequences * kv_heads)]
    if over_batch:
        return [Wave(batch * kv_heads, 1, kv_heads) for batch in range(sequences)]
    if over_heads:
        return [Wave(head, kv_heads, sequences) for head in range(kv_heads)]
    return [Wave(0, 1, sequences * kv_heads)]


def _plan_queries(plan: Plan, call: AttentionCall, gradients: Gradients, precision: str) -> None:
    lengths, heads = lengths_of(call), call.q.shape[1]

    def with_tiling(tiling: Tiling) -> None:
        traits = traits_of(call, precision, tiling, tiling.rows)
        tile_programs = max(ceil_div(call.max_queries, tiling.rows), 1)
        plan.launch(
            queries_kernel,
            (lengths.sequences * heads * tile_programs, traits.v.CHUNKS.value),
            warps=tiling.warps,
            stages=tiling.stages,
            inputs=with_summaries(plan, inputs_of(call), lengths, traits, heads),
            **lengths._asdict(),
            tile_programs=tile_programs,
            gradients=gradients,
            traits=traits,
        )

    plan_fitting(plan, with_tiling, "queries", call, precision, rows=call.max_queries)


def _plan_keys(
    plan: Plan,
    call: AttentionCall,
    gradients: Gradients,
    precision: str,
    tiling: Tiling,
    deterministic: bool,
) -> None:
    inputs, lengths, packed = inputs_of(call), lengths_of(call), call.query_offsets is not None
    traits = traits_of(call, precision, tiling, tiling.rows)
    heads, rows, chunks = call.q.shape[1], gradients.out.data.rows, traits.v.CHUNKS.value
    one_tile = call.max_keys <= tiling.keys and chunks == 1
    # Hopper's and Blackwell's products take 64 rows at a time, and older ones 16 for each warp.
    by_row = tiling.keys >= (64 if plan.chip.name in WARP_GROUP_CHIPS else 16 * tiling.warps)
    gradients = gradients._replace(ONE_TILE=constant(one_tile), WARPS_BY_ROW=constant(by_row))
    # A packed sequence may be longer than its hint, and then has several tiles after all.
    if packed if one_tile else not deterministic:
        gradients = gradients._replace(d_q_sum=view_of(plan.scratch(*call.q.shape), packed))
    row_traits = traits.only("qk", "v", "HEADS", "PRECISION")
    row_traits = row_traits._replace(TILE_ROWS=constant(_ROWS_PER_PROGRAM))
    row_grid = (rows // lengths.queries * ceil_div(lengths.queries, _ROWS_PER_PROGRAM),)
    if not one_tile:
        plan.launch(
            delta_kernel,
            row_grid,
            out=gradients.out,
            d_out=gradients.d_out,
            d_lse=gradients.d_lse,
            delta=gradients.delta,
            d_q_sum=gradients.d_q_sum,
            queries=lengths.queries,
            traits=row_traits,
        )
        inputs = with_summaries(plan, inputs, lengths, traits, heads)
    tile_programs = max(ceil_div(call.max_keys, tiling.keys), 1)
    if gradients.BIAS_ORDERED.value and gradients.BIAS_OVER_KEYS.value:
        tile_programs = 1
    for first, step, count in _waves(gradients, lengths.sequences, call.k.shape[1]):
        plan.launch(
            keys_kernel,
            (count * tile_programs, chunks),
            warps=tiling.warps,
            stages=tiling.stages,
            inputs=inputs,
            **lengths._asdict(),
            tile_programs=tile_programs,
            first_problem=first,
            problem_step=step,
            gradients=gradients,
            traits=traits,
        )
    if not one_tile and deterministic:
        _plan_queries(plan, call, gradients, precision)
    elif not one_tile:
        plan.launch(
            round_sum_kernel,
            row_grid,
            d_q_sum=gradients.d_q_sum,
            d_q=gradients.d_q,
            scale=call.scale,
            queries=lengths.queries,
            traits=row_traits,
        )


@planned
def _plan_backward(
    plan: Plan,
    call: AttentionCall,
    out: Operand,
    stats: Operand,
    d_out: Operand,
    d_lse: Operand | None,
    d_q: Operand,
    d_k: Operand,
    d_v: Operand,
    d_bias: Operand | None,
    delta: Operand,
    tf32: bool,
    deterministic: bool,
) -> None:
    lengths, packed = lengths_of(call), call.query_offsets is not None
    scores_shape = (lengths.sequences, call.q.shape[1], lengths.queries, lengths.keys)
    gradients = Gradients(
        out=view_of(out, packed),
        d_out=view_of(d_out, packed),
        d_q=view_of(d_q, packed),
        d_k=view_of(d_k, packed),
        d_v=view_of(d_v, packed),
        d_bias=view_of(d_bias),
        d_q_sum=None,
        stats=stats,
        d_lse=d_lse,
        delta=delta,
        WARPS_BY_ROW=None,
        ONE_TILE=None,
        **_bias_facts(view_of(d_bias), scores_shape, deterministic),
    )
    precision = precision_for(plan, call, tf32)

    def with_tiling(tiling: Tiling) -> None:
        _plan_keys(plan, call, gradients, precision, tiling, deterministic)

    plan_fitting(plan, with_tiling, "keys", call, precision, rows=call.max_queries)


def attention_backward(
    call: AttentionCall,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    bias_gradient: bool,
    *buffers: Tensor | None,
) -> None:
    deterministic = torch.are_deterministic_algorithms_enabled()
    _plan_backward(call, out, stats, d_out, d_lse, *buffers, tf32_allowed(call), deterministic)
