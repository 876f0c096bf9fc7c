"""Masked softmax with dropout. A row that fits in registers is read once, a wider one twice."""

from typing import Any

import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import SoftmaxBackwardCall, SoftmaxCall
from fusedformer.kernels.backends.triton.arithmetic import NEG_INF, exp, inverse_or_zero, shift_for
from fusedformer.kernels.backends.triton.launch import Operand, Plan, planned
from fusedformer.kernels.backends.triton.philox import Dropout, dropout_argument
from fusedformer.kernels.backends.triton.rows import (
    SIZES,
    Block,
    RowTiling,
    block_at,
    block_pointers,
    dropped,
    read,
    row_tiling,
    sizes_of,
    tensor_rows,
    write,
)
from fusedformer.kernels.backends.triton.tensors import View, view_of

_WIDEST = 16384


@triton.jit
def _logits(x: View, mask: View, scale: tl.tensor, reach: tl.tensor, block: Block) -> tl.tensor:
    last, columns = (block.own.row + reach)[:, None], block.columns[None, :]
    # Whole vectors past a row's last visible column are never read.
    needed = block.inside & (columns // 16 * 16 <= last)
    logits = tl.load(block_pointers(x, block), needed, 0).to(tl.float32) * scale
    visible = needed & (columns <= last)
    if mask is not None:
        values = tl.load(block_pointers(mask, block), needed, 0)
        if values.dtype.is_floating():
            logits += values.to(tl.float32)
        else:
            visible &= values
    return tl.where(visible, logits, NEG_INF)


@triton.jit
def _write_weights(
    out: View, undropped: View, weights: tl.tensor, total: tl.tensor, dropout: Dropout, block: Block
) -> None:
    probabilities = weights * inverse_or_zero(total)[:, None]
    write(out, block, dropped(probabilities, dropout, block))
    write(undropped, block, probabilities)


@triton.jit(do_not_specialize=[*SIZES, "reach"])
def softmax_kernel(
    x: View,
    mask: View,
    out: View,
    undropped: View,
    scale: tl.tensor,
    dropout: Dropout,
    reach: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
) -> None:
    """Row i sees columns up to i + reach."""
    own = tensor_rows(heads, rows, all_rows, width, tiling)
    if tiling.ONE_BLOCK:
        block = block_at(own, 0, tiling.COLUMNS)
        logits = _logits(x, mask, scale, reach, block)
        weights = exp(logits - shift_for(tl.max(logits, 1))[:, None])
        _write_weights(out, undropped, weights, tl.sum(weights, 1), dropout, block)
    else:
        row_max = tl.full((tiling.ROWS,), NEG_INF, tl.float32)
        total = tl.zeros((tiling.ROWS,), tl.float32)
        for first in range(0, width, tiling.COLUMNS):
            logits = _logits(x, mask, scale, reach, block_at(own, first, tiling.COLUMNS))
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            total *= exp(row_max - shift_for(new_max))
            total += tl.sum(exp(logits - shift_for(new_max)[:, None]), 1)
            row_max = new_max
        for first in range(0, width, tiling.COLUMNS):
            block = block_at(own, first, tiling.COLUMNS)
            weights = exp(_logits(x, mask, scale, reach, block) - shift_for(row_max)[:, None])
            _write_weights(out, undropped, weights, total, dropout, block)


@triton.jit(do_not_specialize=SIZES)
def softmax_backward_kernel(
    probabilities: View,
    d_out: View,
    d_x: View,
    scale: tl.tensor,
    dropout: Dropout,
    heads: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
) -> None:
    own = tensor_rows(heads, rows, all_rows, width, tiling)
    if tiling.ONE_BLOCK:
        block = block_at(own, 0, tiling.COLUMNS)
        p, d_p = read(probabilities, block), dropped(read(d_out, block), dropout, block)
        write(d_x, block, (d_p - tl.sum(p * d_p, 1)[:, None]) * p * scale)
    else:
        delta = tl.zeros((tiling.ROWS,), tl.float32)
        for first in range(0, width, tiling.COLUMNS):
            block = block_at(own, first, tiling.COLUMNS)
            d_p = dropped(read(d_out, block), dropout, block)
            delta += tl.sum(read(probabilities, block) * d_p, 1)
        for first in range(0, width, tiling.COLUMNS):
            block = block_at(own, first, tiling.COLUMNS)
            d_p = dropped(read(d_out, block), dropout, block)
            write(d_x, block, (d_p - delta[:, None]) * read(probabilities, block) * scale)


def _launch(plan: Plan, kernel: triton.JITFunction, like: Operand, **arguments: Any) -> None:
    sizes, tiling = sizes_of(like), row_tiling(like.shape[-1], _WIDEST)
    grid = (tiling.programs(sizes["all_rows"]),)
    plan.launch(kernel, grid, warps=tiling.warps, tiling=tiling, **sizes, **arguments)


@planned
def softmax_forward(plan: Plan, call: SoftmaxCall, out: Operand, undropped: Operand | None) -> None:
    rows, width = (1, *out.shape)[-2:]
    _launch(
        plan,
        softmax_kernel,
        out,
        x=view_of(call.x),
        mask=view_of(call.mask),
        out=view_of(out),
        undropped=view_of(undropped),
        scale=call.scale,
        dropout=dropout_argument(call),
        reach=min(width - rows + call.right, width),
    )


@planned
def softmax_backward(plan: Plan, call: SoftmaxBackwardCall, d_x: Operand) -> None:
    _launch(
        plan,
        softmax_backward_kernel,
        d_x,
        probabilities=view_of(call.probabilities),
        d_out=view_of(call.d_out),
        d_x=view_of(d_x),
        scale=call.scale,
        dropout=dropout_argument(call),
    )
