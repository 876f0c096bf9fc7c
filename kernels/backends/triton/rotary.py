"""Rotary embedding. Its backward pass is the same kernel, turning the other way."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import RotaryCall
from fusedformer.kernels.backends.triton.launch import Operand, Plan, planned
from fusedformer.kernels.backends.triton.rows import (
    SIZES,
    Block,
    OwnRows,
    RowTiling,
    block_at,
    read,
    row_tiling,
    sizes_of,
    tensor_rows,
    write,
)
from fusedformer.kernels.backends.triton.tensors import View, view_of

_WIDEST = 1024


@triton.jit
def _block_before(own: OwnRows, first: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> Block:
    block = block_at(own, first, COLUMNS)
    return Block(own, block.first, block.columns, block.inside & (block.columns < end)[None, :])


@triton.jit(do_not_specialize=SIZES)
def rotary_kernel(
    x: View,
    cos: View,
    sin: View,
    out: View,
    sign: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    HALF: tl.constexpr = tiling.COLUMNS // 2
    own = tensor_rows(heads, rows, all_rows, width, tiling)
    for first in range(0, PAIRS, HALF):
        pairs = _block_before(own, first, PAIRS, HALF)
        cosine, sine = read(cos, pairs), read(sin, pairs) * sign
        if INTERLEAVED:
            both = _block_before(own, 2 * first, 2 * PAIRS, tiling.COLUMNS)
            a, b = tl.split(tl.reshape(read(x, both), (tiling.ROWS, HALF, 2)))
        else:
            partners = _block_before(own, PAIRS + first, 2 * PAIRS, HALF)
            a, b = read(x, pairs), read(x, partners)
        a, b = a * cosine - b * sine, b * cosine + a * sine
        if INTERLEAVED:
            write(out, both, tl.interleave(a, b))
        else:
            write(out, pairs, a)
            write(out, partners, b)
    for first in range(2 * PAIRS, width, tiling.COLUMNS):
        rest = block_at(own, first, tiling.COLUMNS)
        write(out, rest, read(x, rest))


@planned
def rotary(plan: Plan, call: RotaryCall, out: Operand) -> None:
    pairs, sizes = call.cos.shape[-1], sizes_of(out)
    tiling = row_tiling(2 * pairs, _WIDEST)._replace(
        WIDTH_MULTIPLE=row_tiling(sizes["width"], _WIDEST).WIDTH_MULTIPLE
    )
    # Rows are taken in the order in which they are stored. Heads side by side then share angles.
    x = view_of(call.x)
    swapped = x.head < x.row
    if swapped:
        sizes |= {"heads": sizes["rows"], "rows": sizes["heads"]}
    plan.launch(
        rotary_kernel,
        (tiling.programs(out.rows),),
        warps=tiling.warps,
        x=view_of(call.x, swapped),
        cos=view_of(call.cos, swapped),
        sin=view_of(call.sin, swapped),
        out=view_of(out, swapped),
        sign=-1.0 if call.inverse else 1.0,
        **sizes,
        tiling=tiling,
        PAIRS=pairs,
        INTERLEAVED=call.interleaved,
    )
