"""Attention's forward pass: an online softmax over tiles of keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton import launch as device
from fusedformer.kernels.backends.triton.arithmetic import (
    HIDDEN,
    dot,
    inverse_or_zero,
    narrow,
    shift_for,
)
from fusedformer.kernels.backends.triton.attention_setup import (
    UNSPECIALISED,
    inputs_of,
    layout_of,
    lengths_of,
)
from fusedformer.kernels.backends.triton.launch import ceil_div, launch, power_of_two_above
from fusedformer.kernels.backends.triton.mask_summary import summarise
from fusedformer.kernels.backends.triton.philox import keep_mask
from fusedformer.kernels.backends.triton.scores import (
    exp_units,
    from_units,
    make_logits,
    row_products,
    to_units,
)
from fusedformer.kernels.backends.triton.tensors import (
    Inputs,
    Rows,
    View,
    load_block,
    store_block,
    view_of,
)
from fusedformer.kernels.backends.triton.tiles import (
    Layout,
    Sequence,
    TileRange,
    existing,
    key_rows,
    key_tiles,
    next_runs,
    query_rows,
    row_ids,
    sequence_at,
    tile_rows,
)
from fusedformer.kernels.backends.triton.tuning import Tiling, run_fitting, tiling_for

# With too few programs to fill the chip, keys are split into parts of at least this many tiles.
_TILES_PER_PART = 4
_MOST_PARTS = 64


@triton.jit
def _attend(
    running: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    tile_state: tl.tuple,
    inputs: Inputs,
    sequence: Sequence,
    layout: Layout,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Takes key tiles [begin, end) into the running maximum, sum and weighted values."""
    row_max, total, values = running
    q, q_rows, kv_head, head, query, chunk = tile_state
    for tile in range(begin, end):
        key = tile * layout.TILE_KEYS + tl.arange(0, layout.TILE_KEYS)
        exists = existing(key, sequence.keys, MASKED)
        k_rows = key_rows(inputs.k, sequence, kv_head, key, exists)
        k = load_block(k_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
        logits, _ = make_logits(
            row_products(q, k, q_rows, k_rows, layout.DIM, layout), inputs, sequence,
            head[:, None], query[:, None], q_rows.valid[:, None], key[None, :], layout, MASKED,
        )  # fmt: skip
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        shift = shift_for(new_max)
        weights = exp_units(logits - shift[:, None], inputs)
        factor = exp_units(row_max - shift, inputs)
        row_max, total = new_max, tl.fma(total, factor, tl.sum(weights, 1))
        if inputs.seed is not None:
            ids, first = row_ids(sequence, head, query, layout), tile * layout.TILE_KEYS
            kept = keep_mask(inputs.seed, inputs.drop_threshold, ids, first, layout.TILE_KEYS)
            weights = tl.where(kept, weights, 0.0)
        v_rows = key_rows(inputs.v, sequence, kv_head, key, exists)
        v = load_block(v_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        values = dot(narrow(weights, v.dtype), v, values * factor[:, None], layout.PRECISION)
    return row_max, total, values


@triton.jit
def _merge(
    running: tl.tuple, row_max: tl.tensor, total: tl.tensor, values: tl.tensor, inputs: Inputs
) -> tl.tuple:
    joint = tl.maximum(running[0], row_max)
    old = exp_units(running[0] - shift_for(joint), inputs)
    new = exp_units(row_max - shift_for(joint), inputs)
    return joint, running[1] * old + total * new, running[2] * old[:, None] + values * new[:, None]


@triton.jit
def _partial_rows(partials: tl.tensor, slots: tl.tensor, valid: tl.tensor, layout: Layout) -> Rows:
    """A slot holds a row's weighted values, then its maximum and its sum."""
    return Rows(partials + slots * (layout.VALUE_DIM + 4), valid, 1)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "parts"])
def forward_kernel(
    inputs: Inputs,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    all_rows: tl.tensor,
    states: tl.tensor,
    states_batch: tl.tensor,
    states_head: tl.tensor,
    states_row: tl.tensor,
    tile_programs: tl.tensor,
    out: View,
    stats: tl.tensor,
    partials: tl.tensor,
    parts: tl.tensor,
    layout: Layout,
    HEAD_BLOCKS: tl.constexpr,
    WITH_LSE: tl.constexpr,
    MERGE: tl.constexpr,
) -> None:
    """With `partials`, a first launch fills them part by part and a second, with MERGE, ends."""
    problem = tl.program_id(0) // tile_programs
    head_block, part = problem % HEAD_BLOCKS, tl.program_id(1)
    chunk = tl.program_id(2) if layout.CHUNKS > 1 else 0
    sequence = sequence_at(
        problem // HEAD_BLOCKS, sequences, inputs, queries, keys, left, right, layout
    )
    # The last tiles see the most keys under causality, so they start first.
    tile = tile_programs - 1 - tl.program_id(0) % tile_programs
    while tile * layout.TILE_QUERIES < sequence.queries:
        kv_head, head, query, valid = tile_rows(head_block, tile, sequence.queries, layout)
        ids = row_ids(sequence, head, query, layout)
        running = (
            tl.full((layout.TILE_ROWS,), HIDDEN, tl.float32),
            tl.zeros((layout.TILE_ROWS,), tl.float32),
            tl.zeros((layout.TILE_ROWS, layout.VALUE_BLOCK), tl.float32),
        )
        if MERGE:
            for index in range(parts):
                rows = _partial_rows(partials, ids * parts + index, valid, layout)
                running = _merge(
                    running,
                    tl.load(rows.starts + layout.VALUE_DIM, valid, 0),
                    tl.load(rows.starts + layout.VALUE_DIM + 1, valid, 0),
                    load_block(rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS),
                    inputs,
                )
        else:
            q_rows = query_rows(inputs.q, sequence, head, query, valid)
            q = load_block(q_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
            tiles = key_tiles(sequence, tile, layout)
            if partials is not None:
                share = tl.cdiv(tl.maximum(tiles.end - tiles.begin, 0), parts)
                begin = tiles.begin + part * share
                end = tl.minimum(begin + share, tiles.end)
                tiles = TileRange(begin, tiles.whole_begin, tiles.whole_end, end)
            first_state = (
                sequence.batch * states_batch + head_block * states_head + tile * states_row
            )
            state = (q, q_rows, kv_head, head, query, chunk)
            stop = tiles.begin
            while stop < tiles.end:
                start, middle, stop = next_runs(stop, tiles, inputs, states, first_state, 1)
                running = _attend(running, start, middle, state, inputs, sequence, layout, True)
                running = _attend(running, middle, stop, state, inputs, sequence, layout, False)

        if partials is not None and not MERGE:
            rows = _partial_rows(partials, ids * parts + part, valid, layout)
            store_block(rows, chunk, running[2], layout.VALUE_DIM)
            tl.store(rows.starts + layout.VALUE_DIM, running[0], valid)
            tl.store(rows.starts + layout.VALUE_DIM + 1, running[1], valid)
        else:
            if inputs.sinks is not None:
                sinks = to_units(tl.load(inputs.sinks + head, valid, 0), inputs)
                running = _merge(running, sinks, 1.0, 0.0, inputs)
            shift, inverse_sum = shift_for(running[0]), inverse_or_zero(running[1])
            values = running[2] * (inverse_sum * inputs.keep_gain)[:, None]
            store_block(
                query_rows(out, sequence, head, query, valid), chunk, values, layout.VALUE_DIM
            )
            tl.store(stats + ids, shift, valid)
            tl.store(stats + all_rows + ids, inverse_sum, valid)
            if WITH_LSE:
                lse = from_units(shift, inputs) + tl.log(running[1])
                tl.store(stats + all_rows + all_rows + ids, lse, valid)
        if inputs.query_offsets is None:
            tile = sequence.queries
        else:
            # The longest length is only a hint, so a program goes on to any tiles past it.
            tile += tile_programs


def attention_forward(call: AttentionCall, out: Tensor, stats: Tensor) -> None:
    inputs, lengths = inputs_of(call), lengths_of(call)
    kv_heads = call.k.shape[1]
    group = call.q.shape[1] // kv_heads
    queries = power_of_two_above(call.max_queries)

    def run(tiling: Tiling) -> None:
        # The query heads of one KV head share a tile if there are few queries.
        tile_queries = tiling.rows if group == 1 else min(tiling.rows, queries)
        layout = layout_of(call, tiling, tile_queries)
        head_blocks = kv_heads * ceil_div(group, tiling.rows // tile_queries)
        tile_programs = max(ceil_div(call.max_queries, tile_queries), 1)
        programs = lengths[0] * head_blocks * tile_programs
        wanted = 2 * device.chip_of(out.device).multiprocessors // programs
        parts = max(min(wanted, call.max_keys // (tiling.keys * _TILES_PER_PART), _MOST_PARTS), 1)
        partials = None
        if parts > 1:
            partials = out.new_empty((lengths[-1], parts, out.shape[-1] + 4), dtype=torch.float32)
        arguments = (
            inputs, *lengths, *summarise(call, inputs, layout, head_blocks), tile_programs,
            view_of(out, call.query_offsets is not None), stats, partials, parts, layout,
            head_blocks, call.with_lse,
        )  # fmt: skip
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        chunks = layout.CHUNKS.value
        launch(forward_kernel, (programs, parts, chunks), out, *arguments, False, **options)
        if parts > 1:
            launch(forward_kernel, (programs, 1, chunks), out, *arguments, True, **options)

    run_fitting(run, tiling_for("forward", call, group * queries), "forward", call)
