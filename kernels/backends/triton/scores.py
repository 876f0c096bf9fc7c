"""From rows of queries and keys to a tile of logits, the same bit for bit in every kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import (
    LOG2_E,
    NEG_INF,
    dot,
    load,
    round_to,
    soft_cap,
)
from fusedformer.kernels.backends.triton.attention_setup import Inputs, Traits
from fusedformer.kernels.backends.triton.tensors import (
    Rows,
    View,
    Width,
    element_pointers,
    load_block,
)
from fusedformer.kernels.backends.triton.tiles import QueryTile, Sequence


class Factor(NamedTuple):
    """One side of a product: the program's own block of some rows, and where they lie."""

    block: Any
    rows: Any


class Cells(NamedTuple):
    """The positions in a tile of scores. They broadcast to it, whichever way up it is."""

    head: Any
    query: Any
    valid: Any  # the query exists
    first_key: Any
    key: Any  # counted from `first_key`


@triton.jit
def load_factor(rows: Rows, chunk: tl.tensor, width: Width) -> Factor:
    return Factor(load_block(rows, chunk, width), rows)


@triton.jit
def row_products(
    a: Factor, b: Factor, width: Width, traits: Traits, SWAPPED: tl.constexpr = False
) -> tl.tensor:
    """a @ b.T, SWAPPED if `a` is on the keys' side. A head cut into chunks is read again."""
    if width.CHUNKS == 1:
        total = dot(a.block[0], tl.trans(b.block[0]), None, traits.PRECISION, SWAPPED)
        if width.TAIL:
            total = dot(a.block[1], tl.trans(b.block[1]), total, traits.PRECISION, SWAPPED)
    else:
        total = tl.zeros((a.block[0].shape[0], b.block[0].shape[0]), tl.float32)
        for chunk in range((width.SIZE + width.MAIN - 1) // width.MAIN):
            left, right = load_block(a.rows, chunk, width)[0], load_block(b.rows, chunk, width)[0]
            total = dot(left, tl.trans(right), total, traits.PRECISION, SWAPPED)
    return total


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, block: tl.tuple, traits: Traits) -> tl.tuple:
    """total + weights @ block."""
    weights = round_to(weights, block[0].dtype)
    main = dot(weights, block[0], total[0], traits.PRECISION)
    if len(block) == 2:
        return main, dot(weights, block[1], total[1], traits.PRECISION)
    else:
        return (main,)


@triton.jit
def logit_unit(inputs: Inputs, traits: Traits) -> tl.tensor:
    """What `make_logits` leaves its results to be multiplied by."""
    return inputs.scale if traits.UNSCALED else 1.0


@triton.jit
def exponent_unit(inputs: Inputs, traits: Traits) -> tl.tensor:
    """Turns a difference of logits into a power of two."""
    return logit_unit(inputs, traits) * LOG2_E


@triton.jit
def cells_by_query(tile: QueryTile, first_key: tl.tensor, traits: Traits) -> Cells:
    key = tl.arange(0, traits.TILE_KEYS)[None, :]
    return Cells(tile.head[:, None], tile.query[:, None], tile.valid[:, None], first_key, key)


@triton.jit
def _before(column: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """column < bound, in one instruction for each cell and with no register for each column.

    On tensor cores, bits 1 and 2 of a column come from the thread, and the rest are constants.
    """
    return (column & -7) < bound - (column & 6)


@triton.jit
def band_by_query(cells: Cells, sequence: Sequence, traits: Traits) -> tl.tensor:
    """Which cells the band shows."""
    end = tl.minimum(cells.query + sequence.upper + 1, sequence.keys)
    visible = _before(cells.key, end - cells.first_key)
    if traits.TWO_SIDED:
        visible &= ~_before(cells.key, cells.query + sequence.lower - cells.first_key)
    return visible


@triton.jit
def band_by_key(
    cells: Cells, first_query: tl.tensor, sequence: Sequence, traits: Traits
) -> tl.tensor:
    """The same with a row for each key. Queries past the last may show; their rows are zeros."""
    key, query = cells.first_key + cells.key, tl.arange(0, traits.TILE_ROWS)[None, :]
    begin = tl.where(key < sequence.keys, key - sequence.upper - first_query, traits.TILE_ROWS)
    visible = ~_before(query, begin)
    if traits.TWO_SIDED:
        end = tl.minimum(key - sequence.lower + 1, sequence.queries)
        visible &= _before(query, end - first_query)
    return visible


@triton.jit
def _load_scores(view: View, sequence: Sequence, cells: Cells, PER_KEY: tl.constexpr) -> tl.tensor:
    key = cells.first_key + cells.key
    inside = key < sequence.capacity
    if PER_KEY:
        return tl.load(element_pointers(view, sequence.batch, 0, 0, key), inside, 0)
    else:
        pointers = element_pointers(view, sequence.batch, cells.head, cells.query, key)
        return tl.load(pointers, inside & cells.valid, 0)


@triton.jit
def load_slopes(inputs: Inputs, sequence: Sequence, head: tl.tensor, traits: Traits) -> tl.tensor:
    """ALiBi's slopes for some heads, or zero."""
    if inputs.alibi_slopes is None:
        return 0.0
    else:
        pointers = element_pointers(inputs.alibi_slopes, 0, 0, sequence.number, head)
        return load(pointers, head < traits.HEADS)


@triton.jit
def make_logits(
    products: tl.tensor,
    inputs: Inputs,
    sequence: Sequence,
    cells: Cells,
    slopes: tl.tensor,
    in_band: tl.tensor,
    traits: Traits,
) -> tl.tuple:
    """The logits, and the softcap's derivative. `in_band` is None for a whole tile."""
    logits, derivative = products, 1.0
    if not traits.UNSCALED:
        logits *= inputs.scale
    if inputs.softcap is not None:
        logits, derivative = soft_cap(logits, inputs.softcap)
    if inputs.alibi_slopes is not None:
        diagonal = (cells.query + sequence.diagonal - cells.first_key).to(tl.float32)
        logits = tl.fma(tl.abs(cells.key.to(tl.float32) - diagonal), -slopes, logits)
    if in_band is not None:
        if inputs.bias is not None:
            logits += _load_scores(inputs.bias, sequence, cells, traits.BIAS_PER_KEY).to(tl.float32)
        if inputs.mask is not None:
            in_band &= _load_scores(inputs.mask, sequence, cells, traits.MASK_PER_KEY)
        logits = tl.where(in_band, logits, NEG_INF)
    return logits, derivative
