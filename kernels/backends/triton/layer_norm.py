"""Layer norm, with dropout and a residual fused in front. A row that fits is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import LayerNormBackwardCall, LayerNormCall
from fusedformer.kernels.backends.dropout import dropout_of
from fusedformer.kernels.backends.triton import launch as device
from fusedformer.kernels.backends.triton.arithmetic import load, narrow, store
from fusedformer.kernels.backends.triton.launch import ceil_div, launch
from fusedformer.kernels.backends.triton.philox import dropped
from fusedformer.kernels.backends.triton.tensors import View, view_of
from fusedformer.kernels.backends.triton.tuning import row_tiling

_WIDEST_FORWARD = 16384
_WIDEST_BACKWARD = 8192


@triton.jit
def _block(
    ids: tl.tensor, rows: tl.tensor, first: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Some columns of some rows: (row ids, first column, columns, which exist, width)."""
    columns = first + tl.arange(0, COLUMNS)
    return ids, first, columns, (ids < rows)[:, None] & (columns < width)[None, :], width


@triton.jit
def _at(view: View, block: tl.tuple) -> tl.tensor:
    return view.data + block[0][:, None] * view.row + block[2].to(tl.int64)[None, :] * view.column


@triton.jit
def _parameter(view: View, block: tl.tuple) -> tl.tensor:
    return load(view.data + block[2].to(tl.int64) * view.column, block[2] < block[4])[None, :]


@triton.jit
def _gather(x: View, residual: View, dropout: tl.tuple, block: tl.tuple) -> tl.tensor:
    values = load(_at(x, block), block[3])
    if residual is not None:
        values = dropped(values, dropout, block[0], block[1]) + load(_at(residual, block), block[3])
        # The backward pass sees the sum as it is stored, so that is what gets normalised.
        values = narrow(values, residual.data.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _spread(values: tl.tensor, mean: tl.tensor, block: tl.tuple) -> tl.tuple:
    centred = tl.where(block[3], values - mean[:, None], 0.0)
    return tl.sum(centred, 1), tl.sum(centred * centred, 1)


@triton.jit
def _moments(mean: tl.tensor, spread: tl.tuple, width: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """The mean, what its rounding lost, and the inverse deviation."""
    error = spread[0] / width
    return mean, error, 1 / tl.sqrt_rn(tl.maximum(spread[1] / width - error * error, 0.0) + eps)


@triton.jit
def _normalise(values: tl.tensor, moments: tl.tuple, block: tl.tuple) -> tl.tensor:
    centred = values - moments[0][:, None] - moments[1][:, None]
    return tl.where(block[3], centred * moments[2][:, None], 0.0)


@triton.jit
def _write(
    values: tl.tensor,
    moments: tl.tuple,
    weight: View,
    bias: View,
    out: View,
    total: View,
    block: tl.tuple,
) -> None:
    if total is not None:
        store(_at(total, block), values, block[3])
    values = _normalise(values, moments, block)
    if weight is not None:
        values *= _parameter(weight, block)
    if bias is not None:
        values += _parameter(bias, block)
    store(_at(out, block), values, block[3])


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    x: View,
    residual: View,
    weight: View,
    bias: View,
    out: View,
    total: View,
    saved: tl.tensor,
    eps: tl.tensor,
    dropout: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    ids = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if RESIDENT:
        block = _block(ids, rows, 0, width, COLUMNS)
        values = _gather(x, residual, dropout, block)
        mean = tl.sum(values, 1) / width
        moments = _moments(mean, _spread(values, mean, block), width, eps)
        _write(values, moments, weight, bias, out, total, block)
    else:
        mean = tl.zeros((ROWS,), tl.float32)
        for first in range(0, width, COLUMNS):
            mean += tl.sum(
                _gather(x, residual, dropout, _block(ids, rows, first, width, COLUMNS)), 1
            )
        mean /= width
        linear, squared = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, width, COLUMNS):
            block = _block(ids, rows, first, width, COLUMNS)
            spread = _spread(_gather(x, residual, dropout, block), mean, block)
            linear, squared = linear + spread[0], squared + spread[1]
        moments = _moments(mean, (linear, squared), width, eps)
        for first in range(0, width, COLUMNS):
            block = _block(ids, rows, first, width, COLUMNS)
            _write(_gather(x, residual, dropout, block), moments, weight, bias, out, total, block)
    for index in tl.static_range(3):
        tl.store(saved + 3 * ids + index, moments[index], ids < rows)


@triton.jit
def _read_gradient(
    total: View, weight: View, d_out: View, moments: tl.tuple, block: tl.tuple
) -> tl.tuple:
    """The normalised input, the output's gradient, and the normalised input's gradient."""
    unit = _normalise(load(_at(total, block), block[3]), moments, block)
    gradient = load(_at(d_out, block), block[3])
    d_unit = gradient
    if weight is not None:
        d_unit *= _parameter(weight, block)
    return unit, gradient, d_unit


@triton.jit
def _write_gradient(
    d_centred: tl.tensor,
    moments: tl.tuple,
    d_sum_out: View,
    d_sum: View,
    d_x: View,
    dropout: tl.tuple,
    block: tl.tuple,
) -> None:
    gradient = d_centred * moments[2][:, None]
    if d_sum_out is not None:
        gradient += load(_at(d_sum_out, block), block[3])
    store(_at(d_sum, block), gradient, block[3])
    if d_x is not None:
        store(_at(d_x, block), dropped(gradient, dropout, block[0], block[1]), block[3])


@triton.jit(do_not_specialize=["rows"])
def layer_norm_backward_kernel(
    total: View,
    weight: View,
    d_out: View,
    d_sum_out: View,
    d_sum: View,
    d_x: View,
    saved: tl.tensor,
    partials: tl.tensor,
    dropout: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """A program strides over the rows, and sums the parameters' gradients in its own partials."""
    own = tl.program_id(0).to(tl.int64) * 2 * width
    d_weight, d_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for row_block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        ids = tl.cast(row_block, tl.int64) * ROWS + tl.arange(0, ROWS)
        at, valid = saved + 3 * ids, ids < rows
        moments = (load(at, valid), load(at + 1, valid), load(at + 2, valid))
        if RESIDENT:
            block = _block(ids, rows, 0, width, COLUMNS)
            unit, gradient, d_unit = _read_gradient(total, weight, d_out, moments, block)
            slope, offset = tl.sum(d_unit * unit, 1) / width, tl.sum(d_unit, 1) / width
            d_centred = d_unit - offset[:, None] - unit * slope[:, None]
            _write_gradient(d_centred, moments, d_sum_out, d_sum, d_x, dropout, block)
            d_weight, d_bias = tl.fma(gradient, unit, d_weight), d_bias + gradient
        else:
            slope, offset = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
            for first in range(0, width, COLUMNS):
                block = _block(ids, rows, first, width, COLUMNS)
                unit, gradient, d_unit = _read_gradient(total, weight, d_out, moments, block)
                slope, offset = slope + tl.sum(d_unit * unit, 1), offset + tl.sum(d_unit, 1)
            for first in range(0, width, COLUMNS):
                block = _block(ids, rows, first, width, COLUMNS)
                unit, gradient, d_unit = _read_gradient(total, weight, d_out, moments, block)
                d_centred = d_unit - (offset / width)[:, None] - unit * (slope / width)[:, None]
                _write_gradient(d_centred, moments, d_sum_out, d_sum, d_x, dropout, block)
                if partials is not None:
                    sums, inside = partials + own + block[2], block[2] < width
                    tl.store(sums, load(sums, inside) + tl.sum(gradient * unit, 0), inside)
                    tl.store(sums + width, load(sums + width, inside) + tl.sum(gradient, 0), inside)
            tl.debug_barrier()
    if RESIDENT and partials is not None:
        columns = tl.arange(0, COLUMNS)
        tl.store(partials + own + columns, tl.sum(d_weight, 0), columns < width)
        tl.store(partials + own + width + columns, tl.sum(d_bias, 0), columns < width)


def _row_views(*tensors: Tensor | None) -> list[View | None]:
    return [view_of(x if x is None or x.dim() <= 2 else x.flatten(0, -2)) for x in tensors]


def layer_norm_forward(
    call: LayerNormCall, out: Tensor, total: Tensor | None, moments: Tensor
) -> None:
    rows, width = moments.shape[0], out.shape[-1]
    tiling = row_tiling(width, _WIDEST_FORWARD)
    launch(
        layer_norm_kernel, (ceil_div(rows, tiling.rows),), out,
        *_row_views(*call[:4], out, total), moments, call.eps, dropout_of(call), rows, width,
        tiling.rows, tiling.columns, tiling.resident, num_warps=tiling.warps,
    )  # fmt: skip


def layer_norm_backward(
    call: LayerNormBackwardCall, d_sum: Tensor, d_x: Tensor | None, d_parameters: Tensor | None
) -> None:
    rows, width = call.moments.shape[0], d_sum.shape[-1]
    tiling = row_tiling(width, _WIDEST_BACKWARD)
    # Enough programs to keep 16 warps on every multiprocessor.
    resident_programs = device.chip_of(d_sum.device).multiprocessors * (16 // tiling.warps)
    programs = min(ceil_div(rows, tiling.rows), resident_programs)
    partials = None
    if d_parameters is not None:
        allocate = d_parameters.new_empty if tiling.resident else d_parameters.new_zeros
        partials = allocate((programs, 2, width))
    views = _row_views(call.sum, call.weight, call.d_out, call.d_sum_out, d_sum, d_x)
    launch(
        layer_norm_backward_kernel, (programs,), d_sum, *views, call.moments, partials,
        dropout_of(call), rows, width, tiling.rows, tiling.columns, tiling.resident,
        num_warps=tiling.warps,
    )  # fmt: skip
    if partials is not None:
        torch.sum(partials, 0, out=d_parameters)
