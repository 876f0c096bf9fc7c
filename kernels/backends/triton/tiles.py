"""Where a sequence lies, and which tiles of its scores to visit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.tensors import Inputs, Rows, View, row_starts

# What a tile needs: nothing, masking, or plain arithmetic.
EMPTY, PARTIAL, WHOLE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Layout(NamedTuple):
    """Compile-time facts about one attention launch."""

    HEADS: Any
    GROUP: Any  # query heads per KV head
    DIM: Any
    VALUE_DIM: Any
    DIM_BLOCK: Any
    VALUE_BLOCK: Any
    CHUNKS: Any  # blocks of columns that a wide head is cut into, one per program
    TILE_ROWS: Any
    TILE_QUERIES: Any  # fewer than TILE_ROWS where a tile holds several heads
    TILE_KEYS: Any
    KEY_MULTIPLE: Any  # divides the number of keys; 16 lets masks load as vectors
    ALIGN_END: Any
    SOFTCAP: Any
    PRECISION: Any


class Sequence(NamedTuple):
    """A key is visible when lower <= key - query <= upper."""

    batch: Any
    first_query: Any
    first_key: Any
    queries: Any
    keys: Any
    lower: Any
    upper: Any
    all_queries: Any


class TileRange(NamedTuple):
    """The band touches tiles [begin, end), and covers [whole_begin, whole_end)."""

    begin: Any
    whole_begin: Any
    whole_end: Any
    end: Any


@triton.jit
def _packed_span(
    offsets: tl.tensor, index: tl.tensor, count: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """Offsets are unchecked, so clamped. The outer indices are the tokens outside all sequences."""
    begin = tl.minimum(tl.maximum(tl.load(offsets + index - 1, index > 0, 0), 0), total)
    end = tl.minimum(tl.maximum(tl.load(offsets + index, index < count - 1, total), begin), total)
    return begin, end - begin


@triton.jit
def sequence_at(
    index: tl.tensor,
    count: tl.tensor,
    inputs: Inputs,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    layout: Layout,
) -> Sequence:
    all_queries, batch, first_query, first_key = queries, index, 0, 0
    if inputs.query_offsets is not None:
        batch = 0
        first_query, queries = _packed_span(inputs.query_offsets, index, count, queries)
        first_key, keys = _packed_span(inputs.key_offsets, index, count, keys)
    keys = keys // layout.KEY_MULTIPLE * layout.KEY_MULTIPLE
    shift = keys - queries if layout.ALIGN_END else 0
    lower, upper = tl.maximum(shift - left, -queries), tl.minimum(shift + right, keys)
    if inputs.query_offsets is not None:
        upper = tl.where((index == 0) | (index == count - 1), -queries, upper)
    return Sequence(batch, first_query, first_key, queries, keys, lower, upper, all_queries)


@triton.jit
def query_rows(
    view: View, sequence: Sequence, head: tl.tensor, query: tl.tensor, valid: tl.tensor
) -> Rows:
    return Rows(
        row_starts(view, sequence.batch, head, sequence.first_query + query), valid, view.column
    )


@triton.jit
def key_rows(
    view: View, sequence: Sequence, kv_head: tl.tensor, key: tl.tensor, valid: tl.tensor
) -> Rows:
    return Rows(
        row_starts(view, sequence.batch, kv_head, sequence.first_key + key), valid, view.column
    )


@triton.jit
def existing(index: tl.tensor, length: tl.tensor, CHECK: tl.constexpr) -> tl.tensor:
    """Inside a whole tile everything exists, and loads then need no predicate."""
    if CHECK:
        return index < length
    else:
        return tl.full(index.shape, True, tl.int1)


@triton.jit
def row_ids(sequence: Sequence, head: tl.tensor, query: tl.tensor, layout: Layout) -> tl.tensor:
    """Indexes the row statistics, and names the rows to dropout."""
    matrix = tl.cast(sequence.batch, tl.int64) * layout.HEADS + head
    return matrix * sequence.all_queries + sequence.first_query + query


@triton.jit
def tile_rows(
    head_block: tl.tensor, tile: tl.tensor, queries: tl.tensor, layout: Layout
) -> tl.tuple:
    """The KV head of a query tile, and the head, query and existence of each of its rows."""
    TILE_HEADS: tl.constexpr = layout.TILE_ROWS // layout.TILE_QUERIES
    BLOCKS: tl.constexpr = (layout.GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head, row = head_block // BLOCKS, tl.arange(0, layout.TILE_ROWS)
    if TILE_HEADS == 1:
        head, query = head_block + 0 * row, tile * layout.TILE_ROWS + row
        valid = query < queries
    else:
        member = head_block % BLOCKS * TILE_HEADS + row // layout.TILE_QUERIES
        head = kv_head * layout.GROUP + member
        query = tile * layout.TILE_QUERIES + row % layout.TILE_QUERIES
        valid = (query < queries) & (member < layout.GROUP)
    return kv_head, head, query, valid


@triton.jit
def _tile_range(
    first: tl.tensor,
    last: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> TileRange:
    low = tl.maximum(first + lower, 0)
    high = tl.minimum(last + upper + 1, length)
    end = tl.where(low < high, tl.cdiv(high, TILE), 0)
    whole_begin = tl.cdiv(tl.maximum(last + lower, 0), TILE)
    whole_end = tl.maximum(tl.minimum(first + upper + 1, length), 0) // TILE
    return TileRange(low // TILE, whole_begin, whole_end, end)


@triton.jit
def key_tiles(sequence: Sequence, tile: tl.tensor, layout: Layout) -> TileRange:
    first = tile * layout.TILE_QUERIES
    last = tl.minimum(first + layout.TILE_QUERIES, sequence.queries) - 1
    return _tile_range(first, last, sequence.lower, sequence.upper, sequence.keys, layout.TILE_KEYS)


@triton.jit
def query_tiles(sequence: Sequence, tile: tl.tensor, layout: Layout) -> TileRange:
    first = tile * layout.TILE_KEYS
    last = tl.minimum(first + layout.TILE_KEYS, sequence.keys) - 1
    found = _tile_range(
        first, last, -sequence.upper, -sequence.lower, sequence.queries, layout.TILE_QUERIES
    )
    ragged = first + layout.TILE_KEYS > sequence.keys
    return TileRange(
        found.begin, found.whole_begin, tl.where(ragged, 0, found.whole_end), found.end
    )


@triton.jit
def next_runs(
    tile: tl.tensor,
    tiles: TileRange,
    inputs: Inputs,
    states: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
) -> tl.tuple:
    """The next partial tiles [start, middle), and the whole tiles [middle, stop) after them.

    A run is a loop without branches, which Triton can pipeline. The mask's summary has tile t
    at states[first + t * step].
    """
    if states is None and (inputs.mask is not None or inputs.bias is not None):
        start, middle, stop = tile, tiles.end, tiles.end
    elif states is None:
        ahead = tl.maximum(tile, tiles.whole_begin)
        stop = tl.minimum(tiles.whole_end, tiles.end)
        start, middle = tile, tl.where(ahead < stop, ahead, tiles.end)
        stop = tl.maximum(stop, middle)
    else:
        index = tile + tl.arange(0, 32)
        limit = tl.minimum(tile + 32, tiles.end)
        state = tl.load(states + first + index.to(tl.int64) * step, index < limit, EMPTY).to(
            tl.int32
        )
        covered = (index >= tiles.whole_begin) & (index < tiles.whole_end)
        state = tl.where(covered, state, tl.minimum(state, PARTIAL))
        start = tl.min(tl.where(state != EMPTY, index, limit))
        middle = tl.min(tl.where((index >= start) & (state != PARTIAL), index, limit))
        stop = tl.min(tl.where((index >= middle) & (state != WHOLE), index, limit))
    return start, middle, stop
