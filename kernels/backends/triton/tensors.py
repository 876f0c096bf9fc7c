"""How tensors reach a kernel, and how it addresses their rows."""

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.triton.arithmetic import store


class View(NamedTuple):
    """A pointer and four strides. An axis that is missing or of size 1 has stride 0."""

    data: Any
    batch: Any
    head: Any
    row: Any
    column: Any


class Rows(NamedTuple):
    """Pointers to the starts of some rows, which of them exist, and their column stride."""

    starts: Any
    valid: Any
    step: Any


class Inputs(NamedTuple):
    """The arguments of an attention call that do not change with its lengths."""

    q: Any
    k: Any
    v: Any
    mask: Any
    bias: Any
    sinks: Any
    query_offsets: Any
    key_offsets: Any
    seed: Any
    drop_threshold: Any
    keep_gain: Any
    scale: Any
    softcap: Any


@lru_cache(1024)
def _broadcast_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    own = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (4 - len(shape)) + tuple(own)


def view_of(x: Tensor | None, packed: bool = False) -> Any:
    """A packed tensor is (token, head, column)."""
    if x is None:
        return None
    batch, head, row, column = _broadcast_strides(x.shape, x.stride())
    return View(x, batch, row, head, column) if packed else View(x, batch, head, row, column)


@triton.jit
def row_starts(view: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    matrix = view.data + tl.cast(batch, tl.int64) * view.batch
    return matrix + tl.cast(head, tl.int64) * view.head + tl.cast(row, tl.int64) * view.row


@triton.jit
def pointers(rows: Rows, columns: tl.tensor) -> tl.tensor:
    return rows.starts[:, None] + columns.to(tl.int64)[None, :] * rows.step


@triton.jit
def load_block(
    rows: Rows, chunk: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """One of CHUNKS blocks of columns, with zeros outside the tensor."""
    columns = chunk * BLOCK + tl.arange(0, BLOCK)
    inside = rows.valid[:, None]
    if BLOCK * CHUNKS != WIDTH:
        inside = inside & (columns < WIDTH)[None, :]
    return tl.load(pointers(rows, columns), inside, 0)


@triton.jit
def store_block(rows: Rows, chunk: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = chunk * block.shape[1] + tl.arange(0, block.shape[1])
    store(pointers(rows, columns), block, rows.valid[:, None] & (columns < WIDTH)[None, :])
