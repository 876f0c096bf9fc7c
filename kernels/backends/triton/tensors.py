"""How tensors reach a kernel, and how it addresses their rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import store
from fusedformer.kernels.backends.triton.launch import CallField, constant


class View(NamedTuple):
    """A pointer and four strides. An axis that is missing or of size 1 has stride 0.

    The first three are in bytes. Triton notes which arguments are multiples of 16, so it then
    learns exactly whether rows can be read 16 bytes at a time.
    """

    data: Any
    batch: Any
    head: Any
    row: Any
    column: Any
    LARGE: Any  # offsets need 64 bits


def view_of(x: CallField, packed: bool = False) -> Any:
    """A packed tensor is (token, head, column)."""
    if x is None:
        return None
    own = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    *outer, column = [0] * (4 - len(own)) + own
    batch, head, row = (stride * x.dtype.itemsize for stride in outer)
    if packed:
        head, row = row, head
    return View(x, batch, head, row, column, constant(x.ptr_range() >= 2**31))


@triton.jit
def _widen(view: View, index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64 if view.LARGE else tl.int32)


@triton.jit
def row_offset(view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """In elements."""
    BYTES: tl.constexpr = (view.data.dtype.element_ty.primitive_bitwidth + 7) // 8
    return (
        _widen(view, batch) * (view.batch // BYTES)
        + _widen(view, head) * (view.head // BYTES)
        + _widen(view, row) * (view.row // BYTES)
    )


@triton.jit
def element_pointers(
    view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    return view.data + (row_offset(view, batch, head, row) + _widen(view, column) * view.column)


class Rows(NamedTuple):
    """Some rows of a view, and which of them exist."""

    data: Any
    offsets: Any
    valid: Any
    step: Any  # between columns


@triton.jit
def rows_at(
    view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor, valid: tl.tensor
) -> Rows:
    return Rows(view.data, row_offset(view, batch, head, row), valid, view.column)


@triton.jit
def pointers(rows: Rows, columns: tl.tensor) -> tl.tensor:
    across = columns.to(rows.offsets.dtype) * rows.step
    return rows.data + (rows.offsets[:, None] + across[None, :])


class Width(NamedTuple):
    """How the columns of a head are held, given that Triton's tensors come in powers of two.

    A *block* is a tuple of one tensor of MAIN columns, or of two: 80 columns are 64 and a TAIL of
    16. A head too wide for one program is cut into CHUNKS blocks.
    """

    SIZE: Any
    MAIN: Any
    TAIL: Any
    CHUNKS: Any


@triton.jit
def _block_columns(chunk: tl.tensor, width: Width) -> tl.tuple:
    main = chunk * width.MAIN + tl.arange(0, width.MAIN)
    if width.TAIL:
        return main, tl.arange(width.MAIN, width.MAIN + width.TAIL)
    else:
        return (main,)


@triton.jit
def _inside(rows: Rows, columns: tl.tensor, width: Width) -> tl.tensor:
    inside = rows.valid[:, None]
    if width.MAIN * width.CHUNKS + width.TAIL != width.SIZE:
        inside = inside & (columns < width.SIZE)[None, :]
    return inside


@triton.jit
def zero_block(ROWS: tl.constexpr, width: Width) -> tl.tuple:
    return [tl.zeros((ROWS, part.shape[0]), tl.float32) for part in _block_columns(0, width)]


@triton.jit
def scale_block(block: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in block]


@triton.jit
def load_block(rows: Rows, chunk: tl.tensor, width: Width) -> tl.tuple:
    """With zeros outside the tensor."""
    return [
        tl.load(pointers(rows, columns), _inside(rows, columns, width), 0)
        for columns in _block_columns(chunk, width)
    ]


@triton.jit
def store_block(
    rows: Rows, chunk: tl.tensor, block: tl.tuple, width: Width, ADD: tl.constexpr = False
) -> None:
    """With ADD, adds atomically."""
    columns = _block_columns(chunk, width)
    for part in tl.static_range(len(block)):
        targets, inside = pointers(rows, columns[part]), _inside(rows, columns[part], width)
        if ADD:
            tl.atomic_add(targets, block[part], inside, sem="relaxed")
        else:
            store(targets, block[part], inside)
