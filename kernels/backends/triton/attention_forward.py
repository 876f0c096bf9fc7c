"""Attention's forward pass: an online softmax over tiles of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton.arithmetic import (
    NEG_INF,
    exp,
    inverse_or_zero,
    load,
    shift_for,
)
from fusedformer.kernels.backends.triton.attention_setup import (
    Inputs,
    Lengths,
    Traits,
    inputs_of,
    lengths_of,
    tf32_allowed,
    traits_of,
)
from fusedformer.kernels.backends.triton.launch import (
    Operand,
    Plan,
    ceil_div,
    next_power_of_two,
    planned,
)
from fusedformer.kernels.backends.triton.mask_summary import with_summaries
from fusedformer.kernels.backends.triton.philox import keep_mask, load_seed
from fusedformer.kernels.backends.triton.scores import (
    Factor,
    add_weighted,
    band_by_query,
    cells_by_query,
    exponent_unit,
    load_factor,
    load_slopes,
    logit_unit,
    make_logits,
    row_products,
)
from fusedformer.kernels.backends.triton.tensors import (
    Rows,
    View,
    load_block,
    rows_at,
    scale_block,
    store_block,
    view_of,
    zero_block,
)
from fusedformer.kernels.backends.triton.tiles import (
    QueryTile,
    Sequence,
    TileRange,
    end_of_tiles,
    existing,
    key_rows,
    key_tiles,
    next_runs,
    query_tile,
    row_count,
    row_ids,
    sequence_at,
    tile_rows,
)
from fusedformer.kernels.backends.triton.tuning import Tiling, plan_fitting, precision_for

# With too few programs to fill the chip, keys are cut into splits of at least this many tiles.
_TILES_PER_SPLIT = 4
_FEW_SPLITS, _MOST_SPLITS = 8, 64
# A split leaves a row's weighted values, its maximum and its sum, padded to keep rows aligned.
_SPLIT_EXTRA = tl.constexpr(4)


class Softmax(NamedTuple):
    """For each row, over the keys so far: the largest logit, and sums relative to it."""

    row_max: Any
    total: Any
    weighted: Any  # the values


@triton.jit
def _attend(
    softmax: Softmax,
    begin: tl.tensor,
    end: tl.tensor,
    q: Factor,
    tile: QueryTile,
    chunk: tl.tensor,
    inputs: Inputs,
    sequence: Sequence,
    traits: Traits,
    MASKED: tl.constexpr,
) -> Softmax:
    """Takes in key tiles [begin, end)."""
    row_max, total, values = softmax
    unit = exponent_unit(inputs, traits)
    slopes = load_slopes(inputs, sequence, tile.head[:, None], traits)
    seed = load_seed(inputs.dropout)
    for index in range(begin, end):
        first = index * traits.TILE_KEYS
        key = first + tl.arange(0, traits.TILE_KEYS)
        exists = existing(key, sequence.keys, MASKED)
        if MASKED and traits.TWO_SIDED:
            # A cache may have given away the slots that its window has left behind.
            exists &= key >= sequence.lower
        k_rows = key_rows(inputs.k, inputs, sequence, tile.kv_head, first, exists, traits)
        products = row_products(q, load_factor(k_rows, chunk, traits.qk), traits.qk, traits)
        cells = cells_by_query(tile, first, traits)
        in_band = band_by_query(cells, sequence, traits) if MASKED else None
        logits, _ = make_logits(products, inputs, sequence, cells, slopes, in_band, traits)

        new_max = tl.maximum(row_max, tl.max(logits, 1))
        shift = shift_for(new_max)
        weights = tl.exp2((logits - shift[:, None]) * unit)
        rescale = tl.exp2((row_max - shift) * unit)
        row_max, total = new_max, tl.fma(total, rescale, tl.sum(weights, 1))
        if inputs.dropout is not None:
            ids = row_ids(sequence, tile.head, tile.query, traits)
            kept = keep_mask(inputs.dropout, seed, ids, first, traits.TILE_KEYS)
            weights = tl.where(kept, weights, 0.0)
        v_rows = key_rows(inputs.v, inputs, sequence, tile.kv_head, first, exists, traits)
        v = load_block(v_rows, chunk, traits.v)
        values = add_weighted(scale_block(values, rescale[:, None]), weights, v, traits)
    return Softmax(row_max, total, values)


@triton.jit
def _finish(
    softmax: Softmax,
    head: tl.tensor,
    ids: tl.tensor,
    out: Rows,
    chunk: tl.tensor,
    stats: tl.tensor,
    inputs: Inputs,
    lengths: Lengths,
    traits: Traits,
    WITH_LSE: tl.constexpr,
) -> None:
    """Stores the output, and statistics: the shift, and log2 of the largest weight."""
    top, total = softmax.row_max * logit_unit(inputs, traits), softmax.total
    if inputs.sinks is None:
        top_weight = inverse_or_zero(total)
    else:
        sinks = load(inputs.sinks + head, out.valid)
        own_top, top = top, tl.maximum(top, sinks)
        rescale = exp(own_top - shift_for(top))
        total = total * rescale + exp(sinks - shift_for(top))
        top_weight = rescale * inverse_or_zero(total)
    factor = top_weight if inputs.dropout is None else top_weight * inputs.dropout.gain
    store_block(out, chunk, scale_block(softmax.weighted, factor[:, None]), traits.v)
    if stats is not None and chunk == 0:
        plane = row_count(inputs, lengths, traits)
        tl.store(stats + ids, shift_for(softmax.row_max), out.valid)
        tl.store(stats + plane + ids, tl.log2(top_weight), out.valid)
        if WITH_LSE:
            tl.store(stats + 2 * plane + ids, shift_for(top) + tl.log(total), out.valid)


@triton.jit
def _split_rows(partials: tl.tensor, slots: tl.tensor, valid: tl.tensor, traits: Traits) -> Rows:
    return Rows(partials, slots * (traits.v.SIZE + _SPLIT_EXTRA), valid, 1)


@triton.jit(do_not_specialize=[*Lengths._fields, "tile_programs"])
def forward_kernel(
    inputs: Inputs,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    pages: tl.tensor,
    tile_programs: tl.tensor,
    out: View,
    stats: tl.tensor,
    partials: tl.tensor,
    traits: Traits,
    HEAD_BLOCKS: tl.constexpr,
    WITH_LSE: tl.constexpr,
) -> None:
    """With `partials`, a program takes one split of the keys, and `combine_kernel` finishes."""
    lengths = Lengths(sequences, queries, keys, left, right, pages)
    problem = tl.program_id(0) // tile_programs
    head_block, split, splits = problem % HEAD_BLOCKS, tl.program_id(1), tl.num_programs(1)
    chunk = tl.program_id(2) if traits.v.CHUNKS > 1 else 0
    sequence = sequence_at(problem // HEAD_BLOCKS, inputs, lengths, traits)
    # The last tiles see the most keys under causality, so they start first.
    first = tile_programs - 1 - tl.program_id(0) % tile_programs
    last = end_of_tiles(first, sequence.queries, traits.TILE_QUERIES, inputs.PACKED)
    for index in range(first, last, tile_programs if inputs.PACKED else 1):
        tile = query_tile(head_block, index, sequence.queries, traits)
        q = load_factor(tile_rows(inputs.q, sequence, tile), chunk, traits.qk)
        tiles = key_tiles(sequence, index, traits)
        if partials is not None:
            share = tl.cdiv(tl.maximum(tiles.end - tiles.begin, 0), splits)
            begin = tiles.begin + split * share
            end = tl.minimum(begin + share, tiles.end)
            tiles = TileRange(begin, tiles.whole_begin, tiles.whole_end, end)
        softmax = Softmax(
            row_max=tl.full((traits.TILE_ROWS,), NEG_INF, tl.float32),
            total=tl.zeros((traits.TILE_ROWS,), tl.float32),
            weighted=zero_block(traits.TILE_ROWS, traits.v),
        )
        stop = tiles.begin
        while stop < tiles.end:
            start, middle, stop = next_runs(stop, tiles, inputs, sequence, head_block, index, True)
            softmax = _attend(
                softmax, start, middle, q, tile, chunk, inputs, sequence, traits, MASKED=True
            )
            softmax = _attend(
                softmax, middle, stop, q, tile, chunk, inputs, sequence, traits, MASKED=False
            )

        ids = row_ids(sequence, tile.head, tile.query, traits)
        if partials is None:
            rows = tile_rows(out, sequence, tile)
            _finish(softmax, tile.head, ids, rows, chunk, stats, inputs, lengths, traits, WITH_LSE)
        else:
            rows = _split_rows(partials, ids * splits + split, tile.valid, traits)
            store_block(rows, chunk, softmax.weighted, traits.v)
            if chunk == 0:
                tl.store(partials + rows.offsets + traits.v.SIZE, softmax.row_max, tile.valid)
                tl.store(partials + rows.offsets + traits.v.SIZE + 1, softmax.total, tile.valid)


@triton.jit(do_not_specialize=[*Lengths._fields, "splits"])
def combine_kernel(
    inputs: Inputs,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    out: View,
    stats: tl.tensor,
    partials: tl.tensor,
    traits: Traits,
    WITH_LSE: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    """A program reads all the splits of one row at once."""
    lengths = Lengths(sequences, queries, keys, left, right, pages)
    ids, split = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, SPLIT_BLOCK)
    chunk = tl.program_id(1) if traits.v.CHUNKS > 1 else 0
    rows = _split_rows(partials, tl.program_id(0) * splits + split, split < splits, traits)
    maxima = tl.load(partials + rows.offsets + traits.v.SIZE, rows.valid, NEG_INF)
    totals = load(partials + rows.offsets + traits.v.SIZE + 1, rows.valid)
    row_max = tl.max(maxima, 0, keep_dims=True)
    rescale = tl.exp2((maxima - shift_for(row_max)) * exponent_unit(inputs, traits))
    values = scale_block(load_block(rows, chunk, traits.v), rescale[:, None])
    softmax = Softmax(
        row_max=row_max,
        total=tl.sum(totals * rescale, 0, keep_dims=True),
        weighted=[tl.sum(part, 0, keep_dims=True) for part in values],
    )
    batch, head = ids // queries // traits.HEADS, ids // queries % traits.HEADS
    out_rows = rows_at(out, batch, head, ids % queries, ids >= 0)
    _finish(softmax, head, ids, out_rows, chunk, stats, inputs, lengths, traits, WITH_LSE)


@planned
def _plan_forward(
    plan: Plan, call: AttentionCall, out: Operand, stats: Operand | None, tf32: bool
) -> None:
    inputs, lengths = inputs_of(call), lengths_of(call)
    precision = precision_for(plan, call, tf32)
    kv_heads = call.k.shape[1]
    group = call.q.shape[1] // kv_heads
    queries, rows = next_power_of_two(call.max_queries), out.rows

    def with_tiling(tiling: Tiling) -> None:
        # The query heads of one KV head share a tile if there are few queries.
        tile_queries = tiling.rows if group == 1 else min(tiling.rows, queries)
        traits = traits_of(call, precision, tiling, tile_queries)
        head_blocks = kv_heads * ceil_div(group, tiling.rows // tile_queries)
        tile_programs = max(ceil_div(call.max_queries, tile_queries), 1)
        programs, chunks = lengths.sequences * head_blocks * tile_programs, traits.v.CHUNKS.value
        # One large tile keeps a multiprocessor busy. Small ones wait on memory, and it takes two.
        wanted = plan.chip.multiprocessors * (1 if tiling.rows >= 64 else 2)
        splits = min(
            wanted // programs,
            call.max_keys // (tiling.keys * _TILES_PER_SPLIT),
            _MOST_SPLITS,
        )
        # A hint that is too low leaves more rows than the programs suggest.
        splits = max(splits, 1) if rows <= programs * tiling.rows else 1
        partials = None
        if splits > 1:
            partials = plan.scratch(rows, splits, out.shape[-1] + _SPLIT_EXTRA.value)
        shared: dict[str, Any] = lengths._asdict() | {
            "out": view_of(out, call.query_offsets is not None),
            "stats": stats,
            "partials": partials,
            "traits": traits,
            "WITH_LSE": call.with_lse,
        }
        plan.launch(
            forward_kernel,
            (programs, splits, chunks),
            warps=tiling.warps,
            stages=tiling.stages,
            inputs=with_summaries(plan, inputs, lengths, traits, head_blocks),
            tile_programs=tile_programs,
            HEAD_BLOCKS=head_blocks,
            **shared,
        )
        if splits > 1:
            few = splits <= _FEW_SPLITS
            plan.launch(
                combine_kernel,
                (rows, chunks),
                warps=1 if few else 4,
                inputs=inputs,
                splits=splits,
                SPLIT_BLOCK=_FEW_SPLITS if few else _MOST_SPLITS,
                **shared,
            )

    plan_fitting(plan, with_tiling, "forward", call, precision, rows=group * queries)


def attention_forward(call: AttentionCall, out: Tensor, stats: Tensor | None) -> Plan | None:
    plan = _plan_forward(call, out, stats, tf32_allowed(call))
    return None if call.q.dtype.itemsize == 4 else plan  # TF32 may be switched before the next call
