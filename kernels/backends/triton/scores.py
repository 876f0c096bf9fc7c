"""From rows of queries and keys to a tile of logits."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import HIDDEN, LOG2_E, dot, load, tanh
from fusedformer.kernels.backends.triton.tensors import Inputs, Rows, View, load_block, row_starts
from fusedformer.kernels.backends.triton.tiles import Layout, Sequence


@triton.jit
def to_units(x: tl.tensor, inputs: Inputs) -> tl.tensor:
    """Logits are in base 2, except with a bias, where the conversion could overflow."""
    if inputs.bias is None:
        return x * LOG2_E
    else:
        return x


@triton.jit
def from_units(x: tl.tensor, inputs: Inputs) -> tl.tensor:
    if inputs.bias is None:
        return x * (1 / LOG2_E)
    else:
        return x


@triton.jit
def exp_units(x: tl.tensor, inputs: Inputs) -> tl.tensor:
    if inputs.bias is None:
        return tl.exp2(x)
    else:
        return tl.exp2(x * LOG2_E)


@triton.jit
def row_products(
    a: tl.tensor, b: tl.tensor, a_rows: Rows, b_rows: Rows, WIDTH: tl.constexpr, layout: Layout
) -> tl.tensor:
    """a @ b.T. For a head that is cut into chunks, the rows are read again chunk by chunk."""
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    if layout.CHUNKS == 1:
        total = dot(a, tl.trans(b), total, layout.PRECISION)
    else:
        BLOCK: tl.constexpr = a.shape[1]
        for chunk in range((WIDTH + BLOCK - 1) // BLOCK):
            left = load_block(a_rows, chunk, WIDTH, BLOCK, layout.CHUNKS)
            right = load_block(b_rows, chunk, WIDTH, BLOCK, layout.CHUNKS)
            total = dot(left, tl.trans(right), total, layout.PRECISION)
    return total


@triton.jit
def score_pointers(
    view: View, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    return row_starts(view, batch, head, query) + key.to(tl.int64) * view.column


@triton.jit
def make_logits(
    products: tl.tensor,
    inputs: Inputs,
    sequence: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    valid: tl.tensor,
    key: tl.tensor,
    layout: Layout,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The logits, and the softcap's derivative. The indices broadcast to the tile either way up."""
    if layout.SOFTCAP:
        squashed = tanh(products * (inputs.scale / inputs.softcap))
        logits, slopes = squashed * to_units(inputs.softcap, inputs), 1 - squashed * squashed
    else:
        logits, slopes = products * to_units(inputs.scale, inputs), 1.0
    if MASKED:
        inside = valid & (key < sequence.keys)
        visible = inside & (key >= query + sequence.lower) & (key <= query + sequence.upper)
        if inputs.bias is not None:
            logits += load(score_pointers(inputs.bias, sequence.batch, head, query, key), inside)
        if inputs.mask is not None:
            mask = tl.load(score_pointers(inputs.mask, sequence.batch, head, query, key), inside, 0)
            visible = visible & (mask != 0)
        logits = tl.where(visible, logits, HIDDEN)
    return logits, slopes
