"""Masked softmax with dropout. A row that fits in registers is read once, a wider one twice."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import SoftmaxBackwardCall, SoftmaxCall
from fusedformer.kernels.backends.dropout import dropout_of
from fusedformer.kernels.backends.triton.arithmetic import (
    HIDDEN,
    LOG2_E,
    inverse_or_zero,
    load,
    shift_for,
    store,
)
from fusedformer.kernels.backends.triton.launch import ceil_div, launch
from fusedformer.kernels.backends.triton.philox import dropped
from fusedformer.kernels.backends.triton.tensors import View, row_starts, view_of
from fusedformer.kernels.backends.triton.tuning import row_tiling

_WIDEST = 16384


class Place(NamedTuple):
    """The rows of one program."""

    ids: Any
    batch: Any
    head: Any
    row: Any
    valid: Any
    width: Any


@triton.jit
def _place(
    heads: tl.tensor, rows: tl.tensor, all_rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> Place:
    # Dividing in 32 bits is much cheaper, and `all_rows` has 64 only if it needs them.
    ids = tl.program_id(0).to(all_rows.dtype) * ROWS + tl.arange(0, ROWS)
    matrix = ids // rows
    return Place(
        ids.to(tl.int64), matrix // heads, matrix % heads, ids % rows, ids < all_rows, width
    )


@triton.jit
def _at(view: View, place: Place, columns: tl.tensor) -> tl.tuple:
    starts = row_starts(view, place.batch, place.head, place.row)
    inside = place.valid[:, None] & (columns < place.width)[None, :]
    return starts[:, None] + columns.to(tl.int64)[None, :] * view.column, inside


@triton.jit
def _logits(
    x: View, mask: View, scale: tl.tensor, last: tl.tensor, place: Place, columns: tl.tensor
) -> tl.tensor:
    pointers, inside = _at(x, place, columns)
    # Whole vectors past a row's last visible column are never read.
    inside = inside & ((columns // 16 * 16)[None, :] <= last[:, None])
    logits, visible = load(pointers, inside) * scale, inside & (columns[None, :] <= last[:, None])
    if mask is not None:
        values = tl.load(_at(mask, place, columns)[0], inside, 0)
        if values.dtype == tl.uint8:
            visible = visible & (values != 0)
        else:
            logits += values.to(tl.float32)
    return tl.where(visible, logits, HIDDEN)


@triton.jit
def _write(
    out: View, undropped: View, p: tl.tensor, dropout: tl.tuple, place: Place, first: tl.tensor
) -> None:
    columns = first + tl.arange(0, p.shape[1])
    pointers, inside = _at(out, place, columns)
    store(pointers, dropped(p, dropout, place.ids, first), inside)
    if undropped is not None:
        store(_at(undropped, place, columns)[0], p, inside)


@triton.jit(do_not_specialize=["heads", "rows", "all_rows", "reach"])
def softmax_kernel(
    x: View,
    mask: View,
    out: View,
    undropped: View,
    scale: tl.tensor,
    dropout: tl.tuple,
    reach: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    place, columns = _place(heads, rows, all_rows, width, ROWS), tl.arange(0, COLUMNS)
    last = place.row + reach
    if RESIDENT:
        logits = _logits(x, mask, scale, last, place, columns)
        weights = tl.exp2((logits - shift_for(tl.max(logits, 1))[:, None]) * LOG2_E)
        _write(
            out,
            undropped,
            weights * inverse_or_zero(tl.sum(weights, 1))[:, None],
            dropout,
            place,
            0,
        )
    else:
        row_max, total = tl.full((ROWS,), HIDDEN, tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, width, COLUMNS):
            logits = _logits(x, mask, scale, last, place, first + columns)
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            total *= tl.exp2((row_max - shift_for(new_max)) * LOG2_E)
            total += tl.sum(tl.exp2((logits - shift_for(new_max)[:, None]) * LOG2_E), 1)
            row_max = new_max
        for first in range(0, width, COLUMNS):
            logits = _logits(x, mask, scale, last, place, first + columns)
            weights = tl.exp2((logits - shift_for(row_max)[:, None]) * LOG2_E)
            _write(out, undropped, weights * inverse_or_zero(total)[:, None], dropout, place, first)


@triton.jit
def _read_gradient(
    probabilities: View,
    d_out: View,
    dropout: tl.tuple,
    place: Place,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    columns = first + tl.arange(0, COLUMNS)
    pointers, inside = _at(d_out, place, columns)
    d_p = dropped(load(pointers, inside), dropout, place.ids, first)
    return load(_at(probabilities, place, columns)[0], inside), d_p


@triton.jit(do_not_specialize=["heads", "rows", "all_rows"])
def softmax_backward_kernel(
    probabilities: View,
    d_out: View,
    d_x: View,
    scale: tl.tensor,
    dropout: tl.tuple,
    heads: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    place, columns = _place(heads, rows, all_rows, width, ROWS), tl.arange(0, COLUMNS)
    if RESIDENT:
        p, d_p = _read_gradient(probabilities, d_out, dropout, place, 0, COLUMNS)
        pointers, inside = _at(d_x, place, columns)
        store(pointers, (d_p - tl.sum(p * d_p, 1)[:, None]) * p * scale, inside)
    else:
        delta = tl.zeros((ROWS,), tl.float32)
        for first in range(0, width, COLUMNS):
            p, d_p = _read_gradient(probabilities, d_out, dropout, place, first, COLUMNS)
            delta += tl.sum(p * d_p, 1)
        for first in range(0, width, COLUMNS):
            p, d_p = _read_gradient(probabilities, d_out, dropout, place, first, COLUMNS)
            pointers, inside = _at(d_x, place, first + columns)
            store(pointers, (d_p - delta[:, None]) * p * scale, inside)


def _launch_over_rows(kernel: triton.JITFunction, like: Tensor, *arguments: Any) -> None:
    heads, rows, width = (1, 1, *like.shape)[-3:]
    all_rows = like.numel() // width
    tiling = row_tiling(width, _WIDEST)
    launch(
        kernel, (ceil_div(all_rows, tiling.rows),), like, *arguments, heads, rows, all_rows, width,
        tiling.rows, tiling.columns, tiling.resident, num_warps=tiling.warps,
    )  # fmt: skip


def softmax_forward(call: SoftmaxCall, out: Tensor, undropped: Tensor | None) -> None:
    mask = call.mask
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.view(torch.uint8)
    rows, width = (1, *out.shape)[-2:]
    reach = min(width - rows + call.right, width)
    views = map(view_of, (call.x, mask, out, undropped))
    _launch_over_rows(softmax_kernel, out, *views, call.scale, dropout_of(call), reach)


def softmax_backward(call: SoftmaxBackwardCall, d_x: Tensor) -> None:
    views = map(view_of, (call.probabilities, call.d_out, d_x))
    _launch_over_rows(softmax_backward_kernel, d_x, *views, call.scale, dropout_of(call))
