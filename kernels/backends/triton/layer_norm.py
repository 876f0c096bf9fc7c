"""Layer norm and RMS norm, with dropout and a residual in front. A row that fits is read once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import LayerNormBackwardCall, LayerNormCall
from fusedformer.kernels.backends.triton.arithmetic import load, round_to
from fusedformer.kernels.backends.triton.launch import Operand, Plan, planned
from fusedformer.kernels.backends.triton.philox import Dropout, dropout_argument
from fusedformer.kernels.backends.triton.rows import (
    Block,
    RowTiling,
    block_at,
    dropped,
    matrix_rows,
    matrix_view,
    read,
    row_tiling,
    write,
)
from fusedformer.kernels.backends.triton.tensors import View, element_pointers

_WIDEST_FORWARD = 16384
_WIDEST_BACKWARD = 8192
_RESIDENT_WARPS = 16  # on each multiprocessor, in the backward pass


class Moments(NamedTuple):
    """What is saved of each row, in this order. RMS norm takes the first two to be zero."""

    mean: Any
    mean_error: Any  # what the mean's rounding lost
    inverse_deviation: Any


@triton.jit
def _parameter(view: View, block: Block) -> tl.tensor:
    pointers = element_pointers(view, 0, 0, 0, block.columns)
    return load(pointers, block.columns < block.own.width)[None, :]


@triton.jit
def _summed(x: View, residual: View, dropout: Dropout, block: Block) -> tl.tensor:
    values = read(x, block)
    if residual is not None:
        values = dropped(values, dropout, block) + read(residual, block)
        # The backward pass sees the sum as it is stored, so that is what gets normalised.
        values = round_to(values, residual.data.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _sums_about(values: tl.tensor, mean: tl.tensor, block: Block, RMS: tl.constexpr) -> tl.tuple:
    """The sum of each row's deviations, and of their squares."""
    if RMS:
        return tl.zeros(mean.shape, tl.float32), tl.sum(values * values, 1)
    else:
        centred = tl.where(block.inside, values - mean[:, None], 0.0)
        return tl.sum(centred, 1), tl.sum(centred * centred, 1)


@triton.jit
def _moments(
    mean: tl.tensor, linear: tl.tensor, squared: tl.tensor, width: tl.tensor, eps: tl.tensor
) -> Moments:
    error = linear / width
    variance = squared / width - error * error
    return Moments(mean, error, 1 / tl.sqrt_rn(tl.where(variance < 0, 0.0, variance) + eps))


@triton.jit
def _normalise(values: tl.tensor, moments: Moments, block: Block, RMS: tl.constexpr) -> tl.tensor:
    if not RMS:
        values = values - moments.mean[:, None] - moments.mean_error[:, None]
    return tl.where(block.inside, values * moments.inverse_deviation[:, None], 0.0)


@triton.jit
def _affine(unit: tl.tensor, weight: View, bias: View, block: Block) -> tl.tensor:
    if weight is not None:
        unit *= _parameter(weight, block)
    if bias is not None:
        unit += _parameter(bias, block)
    return unit


@triton.jit(do_not_specialize=["all_rows", "width"])
def layer_norm_kernel(
    x: View,
    residual: View,
    weight: View,
    bias: View,
    out: View,
    total: View,
    saved: tl.tensor,
    eps: tl.tensor,
    dropout: Dropout,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
    RMS: tl.constexpr,
) -> None:
    own = matrix_rows(tl.program_id(0), all_rows, width, tiling)
    mean = tl.zeros((tiling.ROWS,), tl.float32)
    if tiling.ONE_BLOCK:
        block = block_at(own, 0, tiling.COLUMNS)
        values = _summed(x, residual, dropout, block)
        if not RMS:
            mean = tl.sum(values, 1) / width
        linear, squared = _sums_about(values, mean, block, RMS)
        moments = _moments(mean, linear, squared, width, eps)
        write(total, block, values)
        write(out, block, _affine(_normalise(values, moments, block, RMS), weight, bias, block))
    else:
        linear, squared = mean, mean
        if not RMS:
            for first in range(0, width, tiling.COLUMNS):
                block = block_at(own, first, tiling.COLUMNS)
                mean += tl.sum(_summed(x, residual, dropout, block), 1)
            mean /= width
        for first in range(0, width, tiling.COLUMNS):
            block = block_at(own, first, tiling.COLUMNS)
            more, squares = _sums_about(_summed(x, residual, dropout, block), mean, block, RMS)
            linear, squared = linear + more, squared + squares
        moments = _moments(mean, linear, squared, width, eps)
        for first in range(0, width, tiling.COLUMNS):
            block = block_at(own, first, tiling.COLUMNS)
            values = _summed(x, residual, dropout, block)
            write(total, block, values)
            write(out, block, _affine(_normalise(values, moments, block, RMS), weight, bias, block))
    if saved is not None:
        for field in tl.static_range(3):
            tl.store(saved + 3 * own.ids + field, moments[field], own.valid)


class BlockGradient(NamedTuple):
    unit: Any  # the normalised input
    d_out: Any
    d_unit: Any


@triton.jit
def _read_gradient(
    total: View, weight: View, d_out: View, moments: Moments, block: Block, RMS: tl.constexpr
) -> BlockGradient:
    unit, gradient = _normalise(read(total, block), moments, block, RMS), read(d_out, block)
    return BlockGradient(unit, gradient, _affine(gradient, weight, None, block))


@triton.jit
def _sum_gradient(
    found: BlockGradient,
    slope: tl.tensor,
    offset: tl.tensor,
    moments: Moments,
    d_sum_out: View,
    block: Block,
    RMS: tl.constexpr,
) -> tl.tensor:
    """`slope` and `offset` are the rows' sums of d_unit * unit and of d_unit."""
    d_centred = found.d_unit if RMS else found.d_unit - (offset / block.own.width)[:, None]
    d_centred -= found.unit * (slope / block.own.width)[:, None]
    gradient = d_centred * moments.inverse_deviation[:, None]
    if d_sum_out is not None:
        gradient += read(d_sum_out, block)
    return gradient


@triton.jit(do_not_specialize=["all_rows", "width"])
def layer_norm_backward_kernel(
    total: View,
    weight: View,
    d_out: View,
    d_sum_out: View,
    d_sum: View,
    d_x: View,
    saved: tl.tensor,
    partials: tl.tensor,
    dropout: Dropout,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
    RMS: tl.constexpr,
) -> None:
    """A program strides over the rows, and sums the parameters' gradients in its own partials."""
    width = width // tiling.WIDTH_MULTIPLE * tiling.WIDTH_MULTIPLE
    own_partials = tl.program_id(0).to(tl.int64) * 2 * width
    d_weight = tl.zeros((tiling.ROWS, tiling.COLUMNS), tl.float32)
    d_bias = tl.zeros((tiling.ROWS, tiling.COLUMNS), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(all_rows, tiling.ROWS), tl.num_programs(0)):
        own = matrix_rows(index, all_rows, width, tiling)
        at = saved + 3 * own.ids
        moments = Moments(load(at, own.valid), load(at + 1, own.valid), load(at + 2, own.valid))
        if tiling.ONE_BLOCK:
            block = block_at(own, 0, tiling.COLUMNS)
            found = _read_gradient(total, weight, d_out, moments, block, RMS)
            slope, offset = tl.sum(found.d_unit * found.unit, 1), tl.sum(found.d_unit, 1)
            gradient = _sum_gradient(found, slope, offset, moments, d_sum_out, block, RMS)
            write(d_sum, block, gradient)
            write(d_x, block, dropped(gradient, dropout, block))
            d_weight, d_bias = tl.fma(found.d_out, found.unit, d_weight), d_bias + found.d_out
        else:
            slope = tl.zeros((tiling.ROWS,), tl.float32)
            offset = tl.zeros((tiling.ROWS,), tl.float32)
            for first in range(0, width, tiling.COLUMNS):
                block = block_at(own, first, tiling.COLUMNS)
                found = _read_gradient(total, weight, d_out, moments, block, RMS)
                slope += tl.sum(found.d_unit * found.unit, 1)
                offset += tl.sum(found.d_unit, 1)
            for first in range(0, width, tiling.COLUMNS):
                block = block_at(own, first, tiling.COLUMNS)
                found = _read_gradient(total, weight, d_out, moments, block, RMS)
                gradient = _sum_gradient(found, slope, offset, moments, d_sum_out, block, RMS)
                write(d_sum, block, gradient)
                write(d_x, block, dropped(gradient, dropout, block))
                if partials is not None:
                    sums, inside = partials + own_partials + block.columns, block.columns < width
                    more = tl.sum(found.d_out * found.unit, 0)
                    tl.store(sums, load(sums, inside) + more, inside)
                    more = tl.sum(found.d_out, 0)
                    tl.store(sums + width, load(sums + width, inside) + more, inside)
            tl.debug_barrier()
    if tiling.ONE_BLOCK and partials is not None:
        columns = tl.arange(0, tiling.COLUMNS)
        tl.store(partials + own_partials + columns, tl.sum(d_weight, 0), columns < width)
        tl.store(partials + own_partials + width + columns, tl.sum(d_bias, 0), columns < width)


@planned
def layer_norm_forward(
    plan: Plan, call: LayerNormCall, out: Operand, total: Operand | None, moments: Operand | None
) -> None:
    all_rows, width = out.rows, out.shape[-1]
    tiling = row_tiling(width, _WIDEST_FORWARD)
    plan.launch(
        layer_norm_kernel,
        (tiling.programs(all_rows),),
        warps=tiling.warps,
        x=matrix_view(plan, call.x),
        residual=matrix_view(plan, call.residual),
        weight=matrix_view(plan, call.weight),
        bias=matrix_view(plan, call.bias),
        out=matrix_view(plan, out),
        total=matrix_view(plan, total),
        saved=moments,
        eps=call.eps,
        dropout=dropout_argument(call),
        all_rows=all_rows,
        width=width,
        tiling=tiling,
        RMS=call.rms,
    )


@planned
def layer_norm_backward(
    plan: Plan,
    call: LayerNormBackwardCall,
    d_sum: Operand,
    d_x: Operand | None,
    d_parameters: Operand | None,
) -> None:
    width = d_sum.shape[-1]
    tiling = row_tiling(width, _WIDEST_BACKWARD)
    programs = min(
        tiling.programs(d_sum.rows), plan.chip.multiprocessors * (_RESIDENT_WARPS // tiling.warps)
    )
    partials = None if d_parameters is None else plan.scratch(programs, 2, width)
    if partials is not None and not tiling.ONE_BLOCK.value:
        plan.apply(torch.zero_, partials)
    plan.launch(
        layer_norm_backward_kernel,
        (programs,),
        warps=tiling.warps,
        total=matrix_view(plan, call.sum),
        weight=matrix_view(plan, call.weight),
        d_out=matrix_view(plan, call.d_out),
        d_sum_out=matrix_view(plan, call.d_sum_out),
        d_sum=matrix_view(plan, d_sum),
        d_x=matrix_view(plan, d_x),
        saved=call.moments,
        partials=partials,
        dropout=dropout_argument(call),
        all_rows=d_sum.rows,
        width=width,
        tiling=tiling,
        RMS=call.rms,
    )
    if partials is not None and d_parameters is not None:
        plan.apply(lambda terms, out: torch.sum(terms, 0, out=out), partials, d_parameters)
