"""The backward kernel that owns a tile of keys. Its scores are transposed, keys by queries."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import dot, load, narrow
from fusedformer.kernels.backends.triton.attention_setup import UNSPECIALISED
from fusedformer.kernels.backends.triton.gradients import Gradients, finish_delta, load_stats
from fusedformer.kernels.backends.triton.philox import keep_mask
from fusedformer.kernels.backends.triton.scores import (
    exp_units,
    make_logits,
    row_products,
    score_pointers,
)
from fusedformer.kernels.backends.triton.tensors import Inputs, load_block, store_block
from fusedformer.kernels.backends.triton.tiles import (
    Layout,
    Sequence,
    existing,
    key_rows,
    next_runs,
    query_rows,
    query_tiles,
    row_ids,
    sequence_at,
)


@triton.jit
def _add_to_bias(
    d_logits: tl.tensor,
    gradients: Gradients,
    sequence: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
) -> None:
    query, key = query[None, :], key[:, None]
    if gradients.BIAS_OVER_QUERIES:
        d_logits, query = tl.sum(d_logits, 1, keep_dims=True), tl.zeros((1, 1), tl.int32)
    if gradients.BIAS_OVER_KEYS:
        d_logits, key = tl.sum(d_logits, 0, keep_dims=True), tl.zeros((1, 1), tl.int32)
    targets = score_pointers(gradients.d_bias, sequence.batch, head, query, key)
    inside = (query < sequence.queries) & (key < sequence.keys)
    if gradients.BIAS_SHARED:
        tl.atomic_add(targets, d_logits, inside, sem="relaxed")
    else:
        tl.store(targets, d_logits, inside)
    if gradients.BIAS_ORDERED:
        tl.debug_barrier()


@triton.jit
def _accumulate(
    sums: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    tile_state: tl.tuple,
    inputs: Inputs,
    gradients: Gradients,
    sequence: Sequence,
    layout: Layout,
    MASKED: tl.constexpr,
    ALONE: tl.constexpr,
) -> tl.tuple:
    """Adds the share of query tiles [begin, end) to the keys' and the values' gradients."""
    d_k, d_v = sums
    k, k_rows, v, v_rows, first_key, chunk, all_rows = tile_state
    key = first_key + tl.arange(0, layout.TILE_KEYS)
    for tile in range(begin, end):
        query = tile * layout.TILE_ROWS + tl.arange(0, layout.TILE_ROWS)
        valid, ids = (
            existing(query, sequence.queries, MASKED),
            row_ids(sequence, head, query, layout),
        )
        q_rows = query_rows(inputs.q, sequence, head, query, valid)
        d_out_rows = query_rows(gradients.d_out, sequence, head, query, valid)
        q = load_block(q_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
        d_out = load_block(d_out_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        shift, inverse_sum = load_stats(gradients, ids, valid, all_rows)
        logits, slopes = make_logits(
            row_products(k, q, k_rows, q_rows, layout.DIM, layout), inputs, sequence,
            head, query[None, :], valid[None, :], key[:, None], layout, MASKED,
        )  # fmt: skip
        probabilities = exp_units(logits - shift[None, :], inputs) * inverse_sum[None, :]
        weights = probabilities
        d_weights = row_products(v, d_out, v_rows, d_out_rows, layout.VALUE_DIM, layout)
        if inputs.seed is not None:
            kept = keep_mask(inputs.seed, inputs.drop_threshold, ids, first_key, layout.TILE_KEYS)
            weights = tl.where(tl.trans(kept), weights, 0.0)
            d_weights = tl.where(tl.trans(kept), d_weights * inputs.keep_gain, 0.0)

        # Alone, this tile has all the keys, unless a packed sequence is longer than its hint.
        if ALONE:
            delta = tl.sum(probabilities * d_weights, 0)
            if inputs.query_offsets is not None:  # noqa: SIM102 (resolved at compile time)
                if sequence.keys > layout.TILE_KEYS:
                    out_rows = query_rows(gradients.out, sequence, head, query, valid)
                    out = load_block(out_rows, 0, layout.VALUE_DIM, layout.VALUE_BLOCK, 1)
                    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
            delta = finish_delta(delta, gradients, ids, valid)
        else:
            delta = load(gradients.delta + ids, valid)
        d_logits = probabilities * (d_weights - delta[None, :])
        if gradients.d_bias is not None:  # noqa: SIM102 (resolved at compile time)
            if chunk == 0:
                _add_to_bias(d_logits, gradients, sequence, head, query, key)
        d_scores = narrow(d_logits * slopes, q.dtype)
        d_v = dot(narrow(weights, q.dtype), d_out, d_v, layout.PRECISION)
        d_k = dot(d_scores, q, d_k, layout.PRECISION)
        if ALONE:
            d_q_rows = query_rows(gradients.d_q, sequence, head, query, valid)
            d_q = dot(tl.trans(d_scores), k, None, layout.PRECISION) * inputs.scale
            if inputs.query_offsets is not None:  # noqa: SIM102 (resolved at compile time)
                if first_key > 0:
                    tl.debug_barrier()
                    d_q += load_block(d_q_rows, 0, layout.DIM, layout.DIM_BLOCK, 1).to(tl.float32)
            store_block(d_q_rows, 0, d_q, layout.DIM)
    return d_k, d_v


@triton.jit(do_not_specialize=[*UNSPECIALISED, "first_problem", "problem_step"])
def keys_kernel(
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
    first_problem: tl.tensor,
    problem_step: tl.tensor,
    gradients: Gradients,
    layout: Layout,
    ALONE: tl.constexpr,
) -> None:
    """ALONE, it also writes delta and the queries' gradient, and so visits every query."""
    KV_HEADS: tl.constexpr = layout.HEADS // layout.GROUP
    problem = first_problem + tl.program_id(0) // tile_programs * problem_step
    kv_head = problem % KV_HEADS
    chunk = tl.program_id(1) if layout.CHUNKS > 1 else 0
    sequence = sequence_at(
        problem // KV_HEADS, sequences, inputs, queries, keys, left, right, layout
    )
    tile = tl.program_id(0) % tile_programs
    while tile * layout.TILE_KEYS < tl.maximum(sequence.keys, 1 if ALONE else 0):
        first_key = tile * layout.TILE_KEYS
        key = first_key + tl.arange(0, layout.TILE_KEYS)
        valid = key < sequence.keys
        k_rows = key_rows(inputs.k, sequence, kv_head, key, valid)
        v_rows = key_rows(inputs.v, sequence, kv_head, key, valid)
        k = load_block(k_rows, chunk, layout.DIM, layout.DIM_BLOCK, layout.CHUNKS)
        v = load_block(v_rows, chunk, layout.VALUE_DIM, layout.VALUE_BLOCK, layout.CHUNKS)
        state = (k, k_rows, v, v_rows, first_key, chunk, all_rows)
        sums = (tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32))
        tiles = query_tiles(sequence, tile, layout)
        for member in range(layout.GROUP):
            head = kv_head * layout.GROUP + member
            if ALONE:
                sums = _accumulate(
                    sums, 0, tl.cdiv(sequence.queries, layout.TILE_ROWS), head, state, inputs,
                    gradients, sequence, layout, True, True,
                )  # fmt: skip
            else:
                first_state = sequence.batch * states_batch + head * states_head + tile
                stop = tiles.begin
                while stop < tiles.end:
                    start, middle, stop = next_runs(
                        stop, tiles, inputs, states, first_state, states_row
                    )
                    sums = _accumulate(
                        sums, start, middle, head, state, inputs, gradients, sequence, layout,
                        True, False,
                    )  # fmt: skip
                    sums = _accumulate(
                        sums, middle, stop, head, state, inputs, gradients, sequence, layout,
                        False, False,
                    )  # fmt: skip
        d_k_rows = key_rows(gradients.d_k, sequence, kv_head, key, valid)
        d_v_rows = key_rows(gradients.d_v, sequence, kv_head, key, valid)
        store_block(d_k_rows, chunk, sums[0] * inputs.scale, layout.DIM)
        store_block(d_v_rows, chunk, sums[1] * inputs.keep_gain, layout.VALUE_DIM)
        tile += tile_programs
