"""Where a sequence lies, and which tiles of its scores to visit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.attention_setup import Inputs, Lengths, Traits
from fusedformer.kernels.backends.triton.tensors import Rows, View, element_pointers, rows_at

# What a tile needs: nothing, masking, or plain arithmetic.
EMPTY, PARTIAL, WHOLE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Sequence(NamedTuple):
    """A key is visible when lower <= key - query <= upper."""

    number: Any  # in the caller's batch
    batch: Any  # the same, but 0 if packed
    first_query: Any
    first_key: Any
    queries: Any
    keys: Any
    capacity: Any  # the keys, and a cache's unused slots after them
    diagonal: Any  # key - query, where they are at the same position
    lower: Any
    upper: Any
    lengths: Any


class TileRange(NamedTuple):
    """The band touches tiles [begin, end), and covers [whole_begin, whole_end)."""

    begin: Any
    whole_begin: Any
    whole_end: Any
    end: Any


class QueryTile(NamedTuple):
    """The head and query of each row of a tile, and whether it exists."""

    head: Any
    query: Any
    valid: Any
    kv_head: Any


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Offsets, lengths and page numbers live on the GPU, where nothing has checked them."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _packed_span(
    offsets: tl.tensor, index: tl.tensor, count: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """The first token and the length. The outer indices are the tokens outside all sequences."""
    begin = _clamp(tl.load(offsets + index - 1, index > 0, 0), 0, total)
    end = _clamp(tl.load(offsets + index, index < count - 1, total), begin, total)
    return begin, end - begin


@triton.jit
def sequence_at(index: tl.tensor, inputs: Inputs, lengths: Lengths, traits: Traits) -> Sequence:
    batch, first_query, first_key, queries = index, 0, 0, lengths.queries
    keys = lengths.keys // traits.KEY_MULTIPLE * traits.KEY_MULTIPLE
    if inputs.PACKED:
        batch = 0
        first_query, queries = _packed_span(inputs.query_offsets, index, lengths.sequences, queries)
        first_key, keys = _packed_span(inputs.key_offsets, index, lengths.sequences, keys)
    capacity = keys
    if inputs.key_lengths is not None:
        keys = _clamp(tl.load(inputs.key_lengths + batch), 0, capacity)
    diagonal = keys - queries if traits.ALIGN_END else 0
    lower = tl.maximum(diagonal - lengths.left, -queries)
    upper = tl.minimum(diagonal + lengths.right, keys)
    if inputs.PACKED:
        outside = (index == 0) | (index == lengths.sequences - 1)
        upper, index = tl.where(outside, -queries, upper), tl.where(outside, 0, index - 1)
    return Sequence(
        number=index,
        batch=batch,
        first_query=first_query,
        first_key=first_key,
        queries=queries,
        keys=keys,
        capacity=capacity,
        diagonal=diagonal,
        lower=lower,
        upper=upper,
        lengths=lengths,
    )


@triton.jit
def end_of_tiles(
    first: tl.tensor, length: tl.tensor, TILE: tl.constexpr, SEVERAL: tl.constexpr
) -> tl.tensor:
    """Ends a loop over a program's own tiles, which the compiler removes unless there are SEVERAL.

    The longest packed length is only a hint, so there a program goes on to any tiles past it.
    """
    return tl.cdiv(length, TILE) if SEVERAL else first + 1


@triton.jit
def query_tile(
    head_block: tl.tensor, tile: tl.tensor, queries: tl.tensor, traits: Traits
) -> QueryTile:
    TILE_HEADS: tl.constexpr = traits.TILE_ROWS // traits.TILE_QUERIES
    BLOCKS: tl.constexpr = (traits.GROUP + TILE_HEADS - 1) // TILE_HEADS
    kv_head, row = head_block // BLOCKS, tl.arange(0, traits.TILE_ROWS)
    if TILE_HEADS == 1:
        head, query = head_block + 0 * row, row + tile * traits.TILE_ROWS
        valid = query < queries
    else:
        member = head_block % BLOCKS * TILE_HEADS + row // traits.TILE_QUERIES
        head = kv_head * traits.GROUP + member
        query = row % traits.TILE_QUERIES + tile * traits.TILE_QUERIES
        valid = (query < queries) & (member < traits.GROUP)
    return QueryTile(head, query, valid, kv_head)


@triton.jit
def tile_rows(view: View, sequence: Sequence, tile: QueryTile) -> Rows:
    return rows_at(view, sequence.batch, tile.head, tile.query + sequence.first_query, tile.valid)


@triton.jit
def consecutive_rows(
    view: View, batch: tl.tensor, head: tl.tensor, first: tl.tensor, valid: tl.tensor
) -> Rows:
    return rows_at(view, batch, head, tl.arange(0, valid.shape[0]) + first, valid)


@triton.jit
def key_rows(
    view: View,
    inputs: Inputs,
    sequence: Sequence,
    kv_head: tl.tensor,
    first: tl.tensor,
    valid: tl.tensor,
    traits: Traits,
) -> Rows:
    """A tile of keys or values, through the block table if there is one."""
    if inputs.block_table is None:
        return consecutive_rows(view, sequence.batch, kv_head, sequence.first_key + first, valid)
    else:
        key = first + tl.arange(0, traits.TILE_KEYS)
        blocks = sequence.capacity // traits.PAGE_SIZE
        table = inputs.block_table + tl.cast(sequence.batch, tl.int64) * blocks
        page = tl.load(table + key // traits.PAGE_SIZE, valid, 0)
        page = _clamp(page, 0, sequence.lengths.pages - 1)
        return rows_at(view, page, kv_head, key % traits.PAGE_SIZE, valid)


@triton.jit
def existing(index: tl.tensor, length: tl.tensor, CHECK: tl.constexpr) -> tl.tensor:
    """Inside a whole tile everything exists, and loads then need no predicate."""
    if CHECK:
        return index < length
    else:
        return tl.full(index.shape, True, tl.int1)


@triton.jit
def row_ids(sequence: Sequence, head: tl.tensor, query: tl.tensor, traits: Traits) -> tl.tensor:
    """Indexes the row statistics, and names the rows to dropout."""
    matrix = tl.cast(sequence.batch, tl.int64) * traits.HEADS + head
    return matrix * sequence.lengths.queries + sequence.first_query + query


@triton.jit
def row_count(inputs: Inputs, lengths: Lengths, traits: Traits) -> tl.tensor:
    """The size of one plane of the row statistics."""
    rows = tl.cast(lengths.queries, tl.int64) * traits.HEADS
    return rows if inputs.PACKED else rows * lengths.sequences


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
    end = tl.where((low < high) & (first <= last), tl.cdiv(high, TILE), 0)
    whole_begin = tl.cdiv(tl.maximum(last + lower, 0), TILE)
    whole_end = tl.maximum(tl.minimum(first + upper + 1, length), 0) // TILE
    return TileRange(low // TILE, whole_begin, whole_end, end)


@triton.jit
def key_tiles(sequence: Sequence, tile: tl.tensor, traits: Traits) -> TileRange:
    first = tile * traits.TILE_QUERIES
    last = tl.minimum(first + traits.TILE_QUERIES, sequence.queries) - 1
    return _tile_range(first, last, sequence.lower, sequence.upper, sequence.keys, traits.TILE_KEYS)


@triton.jit
def query_tiles(sequence: Sequence, tile: tl.tensor, traits: Traits) -> TileRange:
    first = tile * traits.TILE_KEYS
    last = tl.minimum(first + traits.TILE_KEYS, sequence.keys) - 1
    found = _tile_range(
        first, last, -sequence.upper, -sequence.lower, sequence.queries, traits.TILE_QUERIES
    )
    ragged = first + traits.TILE_KEYS > sequence.keys
    return TileRange(
        found.begin, found.whole_begin, tl.where(ragged, 0, found.whole_end), found.end
    )


@triton.jit
def _states(
    summary: View,
    sequence: Sequence,
    head_block: tl.tensor,
    query_tile: tl.tensor,
    key_tile: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    pointers = element_pointers(summary, sequence.batch, head_block, query_tile, key_tile)
    return tl.load(pointers, valid, EMPTY).to(tl.int32)


@triton.jit
def next_runs(
    tile: tl.tensor,
    tiles: TileRange,
    inputs: Inputs,
    sequence: Sequence,
    head_block: tl.tensor,
    own_tile: tl.tensor,
    OVER_KEYS: tl.constexpr,
) -> tl.tuple:
    """The next partial tiles [start, middle), and the whole tiles [middle, stop) after them.

    A run is a loop without branches, which Triton can pipeline.
    """
    if inputs.mask is None and inputs.bias is None:
        ahead = tl.maximum(tile, tiles.whole_begin)
        stop = tl.minimum(tiles.whole_end, tiles.end)
        start, middle = tile, tl.where(ahead < stop, ahead, tiles.end)
        stop = tl.maximum(stop, middle)
    elif inputs.mask_summary is None and inputs.bias_summary is None:
        start, middle, stop = tile, tiles.end, tiles.end
    else:
        index, limit = tile + tl.arange(0, 32), tl.minimum(tile + 32, tiles.end)
        row, column = (own_tile, index) if OVER_KEYS else (index, own_tile)
        covered = (index >= tiles.whole_begin) & (index < tiles.whole_end)
        state, valid = tl.where(covered, WHOLE, PARTIAL), index < limit
        if inputs.mask is not None:
            found = _states(inputs.mask_summary, sequence, head_block, row, column, valid)
            state = tl.minimum(state, found)
        if inputs.bias is not None:
            found = _states(inputs.bias_summary, sequence, head_block, row, column, valid)
            state = tl.minimum(state, found)
        start = tl.min(tl.where(state != EMPTY, index, limit))
        middle = tl.min(tl.where((index >= start) & (state != PARTIAL), index, limit))
        stop = tl.min(tl.where((index >= middle) & (state != WHOLE), index, limit))
    return start, middle, stop
