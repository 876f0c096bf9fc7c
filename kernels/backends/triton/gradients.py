"""What attention's backward kernels share, and the two small ones that run before and after."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import load
from fusedformer.kernels.backends.triton.attention_setup import Inputs, Traits
from fusedformer.kernels.backends.triton.scores import (
    Factor,
    exponent_unit,
    load_factor,
    row_products,
)
from fusedformer.kernels.backends.triton.tensors import (
    View,
    load_block,
    scale_block,
    store_block,
    zero_block,
)
from fusedformer.kernels.backends.triton.tiles import consecutive_rows


class Gradients(NamedTuple):
    out: Any
    d_out: Any
    d_q: Any
    d_k: Any
    d_v: Any
    d_bias: Any
    d_q_sum: Any  # fp32, where tiles of keys add up the queries' gradient before its scale
    stats: Any
    d_lse: Any
    delta: Any
    WARPS_BY_ROW: Any  # of the keys' kernel
    ONE_TILE: Any  # holds all the keys, so that one kernel is the whole pass
    # How tiles add up in the bias's gradient. As in `Inputs`, constants must come last.
    BIAS_SHARED: Any
    BIAS_OVER_QUERIES: Any
    BIAS_OVER_KEYS: Any
    BIAS_ORDERED: Any


class RowTerms(NamedTuple):
    """What the backward pass needs to know of each query."""

    shift: Any
    log_top_weight: Any
    delta: Any  # sum(d_out * out) - d_lse
    d_lse: Any


@triton.jit
def _choose_pointers(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """As integers, because Triton 3.6 cannot compile a choice among tensors' pointers for AMD."""
    return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(second.dtype)


@triton.jit
def load_row_terms(
    gradients: Gradients, first_id: tl.tensor, query: tl.tensor, valid: tl.tensor, plane: tl.tensor
) -> RowTerms:
    """For queries of one head. With ONE_TILE, nothing has written delta, and it is not read.

    Triton has every thread repeat a load that is smaller than the program. So the four vectors
    are read as one matrix, and more than once if that makes it large enough.
    """
    ROWS: tl.constexpr = valid.shape[0]
    COPIES: tl.constexpr = max(64 // ROWS, 1)
    term = tl.arange(0, 4 * COPIES) % 4
    starts = gradients.stats + tl.where(term == 1, plane, 0)
    if not gradients.ONE_TILE:
        starts = _choose_pointers(term == 2, gradients.delta, starts)
    if gradients.d_lse is not None:
        starts = _choose_pointers(term == 3, gradients.d_lse, starts)
    terms = load((starts + first_id)[:, None] + query[None, :], valid[None, :])
    for _ in tl.static_range(COPIES // 2):
        terms = tl.reshape(terms, (2, terms.shape[0] // 2, ROWS))
        terms = tl.split(tl.permute(terms, (1, 2, 0)))[0]
    even, odd = tl.split(tl.reshape(tl.trans(terms), (ROWS, 2, 2)))
    shift, delta = tl.split(even)
    log_top_weight, d_lse = tl.split(odd)
    if gradients.d_lse is None:
        d_lse = tl.zeros((ROWS,), tl.float32)
    return RowTerms(shift, log_top_weight, delta, d_lse)


@triton.jit
def spread(terms: RowTerms, AXIS: tl.constexpr) -> RowTerms:
    """The terms with a new axis, to broadcast over a tile's keys."""
    return RowTerms(
        tl.expand_dims(terms.shift, AXIS),
        tl.expand_dims(terms.log_top_weight, AXIS),
        tl.expand_dims(terms.delta, AXIS),
        tl.expand_dims(terms.d_lse, AXIS),
    )


@triton.jit
def probabilities_of(
    logits: tl.tensor, terms: RowTerms, inputs: Inputs, traits: Traits
) -> tl.tensor:
    unit = exponent_unit(inputs, traits)
    return tl.exp2(tl.fma(logits - terms.shift, unit, terms.log_top_weight))


@triton.jit
def output_products(out: Factor, d_out: Factor, traits: Traits) -> tl.tensor:
    """Each row's out . d_out, computed as v . d_out will be.

    Where one key has all the weight the two then cancel exactly, instead of leaving a rounding
    error for huge keys to scale.
    """
    row = tl.arange(0, traits.TILE_ROWS)
    products = row_products(d_out, out, traits.v, traits)
    return tl.sum(tl.where(row[:, None] == row[None, :], products, 0.0), 1)


@triton.jit
def logit_gradients(
    probabilities: tl.tensor,
    d_weights: tl.tensor,
    terms: RowTerms,
    inputs: Inputs,
    gradients: Gradients,
) -> tl.tensor:
    d_logits = probabilities * (d_weights - terms.delta)
    if inputs.dropout is not None:
        # The output was rounded after dropout's gain, so here nothing would cancel exactly.
        d_lse = 0.0 if gradients.d_lse is None else terms.d_lse
        d_logits = tl.where(probabilities == 1, d_lse, d_logits)
    return d_logits


@triton.jit
def _own_rows(queries: tl.tensor, traits: Traits) -> tl.tuple:
    """The batch, head and first query of a program's rows, and which exist."""
    tiles = tl.cdiv(queries, traits.TILE_ROWS)
    matrix, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * traits.TILE_ROWS
    valid = first + tl.arange(0, traits.TILE_ROWS) < queries
    return matrix // traits.HEADS, matrix % traits.HEADS, first, valid


@triton.jit(do_not_specialize=["queries"])
def delta_kernel(
    out: View,
    d_out: View,
    d_lse: tl.tensor,
    delta: tl.tensor,
    d_q_sum: View,
    queries: tl.tensor,
    traits: Traits,
) -> None:
    """Writes each row's delta, and clears its sum."""
    batch, head, first, valid = _own_rows(queries, traits)
    matrix = tl.cast(batch, tl.int64) * traits.HEADS + head
    ids = matrix * queries + first + tl.arange(0, traits.TILE_ROWS)
    products = output_products(
        load_factor(consecutive_rows(out, batch, head, first, valid), 0, traits.v),
        load_factor(consecutive_rows(d_out, batch, head, first, valid), 0, traits.v),
        traits,
    )
    if d_lse is not None:
        products -= load(d_lse + ids, valid)
    tl.store(delta + ids, products, valid)
    if d_q_sum is not None:
        rows = consecutive_rows(d_q_sum, batch, head, first, valid)
        for chunk in tl.static_range(traits.qk.CHUNKS):
            store_block(rows, chunk, zero_block(traits.TILE_ROWS, traits.qk), traits.qk)


@triton.jit(do_not_specialize=["queries"])
def round_sum_kernel(
    d_q_sum: View, d_q: View, scale: tl.tensor, queries: tl.tensor, traits: Traits
) -> None:
    batch, head, first, valid = _own_rows(queries, traits)
    for chunk in tl.static_range(traits.qk.CHUNKS):
        total = load_block(consecutive_rows(d_q_sum, batch, head, first, valid), chunk, traits.qk)
        rows = consecutive_rows(d_q, batch, head, first, valid)
        store_block(rows, chunk, scale_block(total, scale), traits.qk)
