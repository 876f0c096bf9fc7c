"""What the kernels that work row by row share: a program takes a few rows, a block at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import load, store
from fusedformer.kernels.backends.triton.launch import (
    CallField,
    Operand,
    Plan,
    ceil_div,
    constant,
    next_power_of_two,
)
from fusedformer.kernels.backends.triton.philox import GROUP, Dropout, keep_mask, load_seed
from fusedformer.kernels.backends.triton.tensors import View, element_pointers, view_of

# The kernels' arguments that change with the batch and the length.
SIZES = ["heads", "rows", "all_rows", "width"]
# Narrow rows share a program, so that each thread has a few 16-byte loads in flight.
_PROGRAM_ELEMENTS, _WARP_ELEMENTS = 2048, 512


class RowTiling(NamedTuple):
    """Compile-time facts. A row that is not ONE_BLOCK does not fit in registers."""

    ROWS: Any
    COLUMNS: Any
    ONE_BLOCK: Any
    WIDTH_MULTIPLE: Any  # 8 lets the last block load as vectors

    @property
    def warps(self) -> int:
        return min(self.ROWS.value * self.COLUMNS.value // _WARP_ELEMENTS, 16)

    def programs(self, all_rows: int) -> int:
        return ceil_div(all_rows, self.ROWS.value)


def row_tiling(width: int, widest: int) -> RowTiling:
    """`widest` is the most columns that the kernel can hold in registers."""
    columns = max(next_power_of_two(width), GROUP)
    one_block = columns <= widest
    columns = columns if one_block else min(widest, 4096)
    facts = (max(_PROGRAM_ELEMENTS // columns, 1), columns, one_block, 1 if width % 8 else 8)
    return RowTiling(*map(constant, facts))


def sizes_of(x: Operand) -> dict[str, int]:
    """For a tensor of up to four axes."""
    heads, rows, width = (1, 1, *x.shape)[-3:]
    return dict(zip(SIZES, (heads, rows, x.rows, width), strict=True))


def matrix_view(plan: Plan, x: CallField) -> Any:
    """All axes but the last as one. An input whose strides do not allow that is copied."""
    if x is None:
        return None
    axes = [axis for axis in zip(x.shape[:-1], x.strides, strict=False) if axis[0] > 1]
    rows, row_stride = 1, axes[-1][1] if axes else 0
    for size, stride in reversed(axes):
        if stride != rows * row_stride:
            return matrix_view(plan, plan.contiguous_copy(x))
        rows *= size
    shape, strides = (rows, x.shape[-1]), (row_stride, x.strides[-1])
    return view_of(Operand(x.slot, x.dtype, shape, strides, x.misalignment))


class OwnRows(NamedTuple):
    """The rows of one program: their numbers across all axes, and their places on each."""

    ids: Any
    batch: Any
    head: Any
    row: Any
    valid: Any
    width: Any


@triton.jit
def matrix_rows(
    index: tl.tensor, all_rows: tl.tensor, width: tl.tensor, tiling: RowTiling
) -> OwnRows:
    # Dividing in 32 bits is much cheaper, and `all_rows` has 64 only if it needs them.
    ids = tl.cast(index, all_rows.dtype) * tiling.ROWS + tl.arange(0, tiling.ROWS)
    width = width // tiling.WIDTH_MULTIPLE * tiling.WIDTH_MULTIPLE
    return OwnRows(ids.to(tl.int64), 0 * ids, 0 * ids, ids, ids < all_rows, width)


@triton.jit
def tensor_rows(
    heads: tl.tensor, rows: tl.tensor, all_rows: tl.tensor, width: tl.tensor, tiling: RowTiling
) -> OwnRows:
    own = matrix_rows(tl.program_id(0), all_rows, width, tiling)
    matrix = own.row // rows
    return OwnRows(own.ids, matrix // heads, matrix % heads, own.row % rows, own.valid, own.width)


class Block(NamedTuple):
    """Some columns of a program's rows."""

    own: Any
    first: Any
    columns: Any
    inside: Any


@triton.jit
def block_at(own: OwnRows, first: tl.tensor, COLUMNS: tl.constexpr) -> Block:
    first = tl.cast(first, tl.int32)
    columns = first + tl.arange(0, COLUMNS)
    return Block(own, first, columns, own.valid[:, None] & (columns < own.width)[None, :])


@triton.jit
def block_pointers(view: View, block: Block) -> tl.tensor:
    own = block.own
    return element_pointers(
        view, own.batch[:, None], own.head[:, None], own.row[:, None], block.columns[None, :]
    )


@triton.jit
def read(view: View, block: Block) -> tl.tensor:
    """In fp32, with zeros outside the tensor."""
    return load(block_pointers(view, block), block.inside)


@triton.jit
def write(view: View, block: Block, values: tl.tensor) -> None:
    if view is not None:
        store(block_pointers(view, block), values, block.inside)


@triton.jit
def dropped(x: tl.tensor, dropout: Dropout, block: Block) -> tl.tensor:
    if dropout is not None:
        kept = keep_mask(dropout, load_seed(dropout), block.own.ids, block.first, x.shape[1])
        x *= tl.where(kept, dropout.gain, 0.0)
    return x
