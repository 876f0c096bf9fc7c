"""The backward kernel that owns a tile of queries. It also leaves each row's delta."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import dot, narrow
from fusedformer.kernels.backends.triton.attention_setup import UNSPECIALISED
from fusedformer.kernels.backends.triton.gradients import Gradients, finish_delta, load_stats
from fusedformer.kernels.backends.triton.philox import keep_mask
from fusedformer.kernels.backends.triton.scores import exp_units, make_logits, row_products
from fusedformer.kernels.backends.triton.tensors import Inputs, load_block, store_block
from fusedformer.kernels.backends.triton.tiles import (
    Layout,
    Sequence,
    existing,
    key_rows,
    key_tiles,
    next_runs,
    query_rows,
    row_ids,
    sequence_at,
)


@triton.jit
def _accumulate(
    d_q: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    tile_state: tl.tuple,
    inputs: Inputs,
    sequence: Sequence,
    layout: Layout,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Adds the share of key tiles [begin, end), short of each row's factor."""
    q, q_rows, d_out, d_out_rows, shift, delta, head, query, chunk = tile_state
    for tile in range(begin, end):
        key = tile * layout.TILE_KEYS + tl.arange(0, layout.TILE_KEYS)
        exists = existing(key, sequence.keys, MASKED)
        k_rows = key_rows(inputs.k, sequence, head // layout.GROUP, key, exists)
        v_rows = key_rows(inputs.v, sequence, head // layout.GROUP, key, exists)
        k = load_block(k_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
        v = load_block(v_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        logits, slopes = make_logits(
            row_products(q, k, q_rows, k_rows, layout.DIM, layout), inputs, sequence,
            head, query[:, None], q_rows.valid[:, None], key[None, :], layout, MASKED,
        )  # fmt: skip
        d_weights = row_products(d_out, v, d_out_rows, v_rows, layout.VALUE_DIM, layout)
        if inputs.seed is not None:
            ids, first = row_ids(sequence, head, query, layout), tile * layout.TILE_KEYS
            kept = keep_mask(inputs.seed, inputs.drop_threshold, ids, first, layout.TILE_KEYS)
            d_weights = tl.where(kept, d_weights * inputs.keep_gain, 0.0)
        d_scores = (
            exp_units(logits - shift[:, None], inputs) * (d_weights - delta[:, None]) * slopes
        )
        d_q = dot(narrow(d_scores, k.dtype), k, d_q, layout.PRECISION)
    return d_q


@triton.jit(do_not_specialize=UNSPECIALISED)
def queries_kernel(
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
    gradients: Gradients,
    layout: Layout,
) -> None:
    problem = tl.program_id(0) // tile_programs
    head = problem % layout.HEADS
    chunk = tl.program_id(1) if layout.CHUNKS > 1 else 0
    sequence = sequence_at(
        problem // layout.HEADS, sequences, inputs, queries, keys, left, right, layout
    )
    tile = tile_programs - 1 - tl.program_id(0) % tile_programs
    while tile * layout.TILE_ROWS < sequence.queries:
        query = tile * layout.TILE_ROWS + tl.arange(0, layout.TILE_ROWS)
        valid, ids = query < sequence.queries, row_ids(sequence, head, query, layout)
        q_rows = query_rows(inputs.q, sequence, head, query, valid)
        out_rows = query_rows(gradients.out, sequence, head, query, valid)
        d_out_rows = query_rows(gradients.d_out, sequence, head, query, valid)
        q = load_block(q_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
        out = load_block(out_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        d_out = load_block(d_out_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        # d_out . out is computed as d_out . v will be. Where one key has all the weight the two
        # then cancel exactly, instead of leaving a rounding error for huge keys to scale.
        products = row_products(d_out, out, d_out_rows, out_rows, layout.VALUE_DIM, layout)
        diagonal = tl.sum(tl.where(query[:, None] == query[None, :], products, 0.0), 1)
        delta = finish_delta(diagonal, gradients, ids, valid)
        shift, inverse_sum = load_stats(gradients, ids, valid, all_rows)

        d_q = tl.zeros((layout.TILE_ROWS, layout.DIM_BLOCK), tl.float32)
        state = (q, q_rows, d_out, d_out_rows, shift, delta, head, query, chunk)
        first_state = sequence.batch * states_batch + head * states_head + tile * states_row
        tiles = key_tiles(sequence, tile, layout)
        stop = tiles.begin
        while stop < tiles.end:
            start, middle, stop = next_runs(stop, tiles, inputs, states, first_state, 1)
            d_q = _accumulate(d_q, start, middle, state, inputs, sequence, layout, True)
            d_q = _accumulate(d_q, middle, stop, state, inputs, sequence, layout, False)
        d_q *= (inverse_sum * inputs.scale)[:, None]
        store_block(query_rows(gradients.d_q, sequence, head, query, valid), chunk, d_q, layout.DIM)
        if inputs.query_offsets is None:
            tile = sequence.queries
        else:
            tile += tile_programs
