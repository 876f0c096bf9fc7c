"""The backward kernel that owns a tile of keys. Its scores are transposed, keys by queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import dot, round_to
from fusedformer.kernels.backends.triton.attention_setup import Inputs, Lengths, Traits
from fusedformer.kernels.backends.triton.gradients import (
    Gradients,
    RowTerms,
    load_row_terms,
    logit_gradients,
    output_products,
    probabilities_of,
    spread,
)
from fusedformer.kernels.backends.triton.philox import keep_mask, load_seed
from fusedformer.kernels.backends.triton.scores import (
    Cells,
    add_weighted,
    band_by_key,
    load_factor,
    load_slopes,
    make_logits,
    row_products,
)
from fusedformer.kernels.backends.triton.tensors import (
    Rows,
    element_pointers,
    load_block,
    scale_block,
    store_block,
    zero_block,
)
from fusedformer.kernels.backends.triton.tiles import (
    Sequence,
    consecutive_rows,
    end_of_tiles,
    existing,
    key_rows,
    next_runs,
    query_tiles,
    row_count,
    row_ids,
    sequence_at,
)


class KeyTile(NamedTuple):
    k: Any
    v: Any
    first: Any
    chunk: Any


class KeyGradients(NamedTuple):
    d_k: Any
    d_v: Any


@triton.jit
def _add_to_bias(
    d_logits: tl.tensor, cells: Cells, gradients: Gradients, sequence: Sequence
) -> None:
    query, key = cells.query, cells.first_key + cells.key
    if gradients.BIAS_OVER_QUERIES:
        d_logits, query = tl.sum(d_logits, 1, keep_dims=True), tl.zeros((1, 1), tl.int32)
    if gradients.BIAS_OVER_KEYS:
        d_logits, key = tl.sum(d_logits, 0, keep_dims=True), tl.zeros((1, 1), tl.int32)
    targets = element_pointers(gradients.d_bias, sequence.batch, cells.head, query, key)
    inside = (query < sequence.queries) & (key < sequence.capacity)
    if gradients.BIAS_SHARED:
        tl.atomic_add(targets, d_logits, inside, sem="relaxed")
    else:
        tl.store(targets, d_logits, inside)
    if gradients.BIAS_ORDERED:
        tl.debug_barrier()


@triton.jit
def _query_share(
    d_scores: tl.tensor, k: tl.tensor, traits: Traits, WARPS_BY_ROW: tl.constexpr
) -> tl.tensor:
    """d_scores.T @ k, with its longer side first if the warps are stacked along rows."""
    d_scores = round_to(d_scores, k.dtype)
    if WARPS_BY_ROW and k.shape[1] > traits.TILE_ROWS:
        return tl.trans(dot(tl.trans(k), d_scores, None, traits.PRECISION))
    else:
        return dot(tl.trans(d_scores), k, None, traits.PRECISION)


@triton.jit
def _with_earlier_tiles(d_q: tl.tuple, sums: Rows, keys: KeyTile, traits: Traits) -> tl.tuple:
    """For a packed sequence that is longer than its hint, whose tiles one program takes in turn."""
    if keys.first > 0:
        earlier = load_block(sums, 0, traits.qk)
        if traits.qk.TAIL:
            d_q = d_q[0] + earlier[0], d_q[1] + earlier[1]
        else:
            d_q = (d_q[0] + earlier[0],)
    tl.debug_barrier()
    store_block(sums, 0, d_q, traits.qk)
    tl.debug_barrier()
    return d_q


@triton.jit
def _accumulate(
    sums: KeyGradients,
    begin: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    keys: KeyTile,
    inputs: Inputs,
    gradients: Gradients,
    sequence: Sequence,
    traits: Traits,
    MASKED: tl.constexpr,
) -> KeyGradients:
    """Adds the share of one head's query tiles [begin, end)."""
    d_k, d_v = sums
    batch, key = sequence.batch, tl.arange(0, traits.TILE_KEYS)[:, None]
    slopes = load_slopes(inputs, sequence, head, traits)
    seed, plane = load_seed(inputs.dropout), row_count(inputs, sequence.lengths, traits)
    first_id = row_ids(sequence, head, 0, traits)
    for index in range(begin, end):
        first = index * traits.TILE_ROWS
        query, row = first + tl.arange(0, traits.TILE_ROWS), sequence.first_query + first
        valid = existing(query, sequence.queries, MASKED)
        ids = first_id + query
        q = load_factor(consecutive_rows(inputs.q, batch, head, row, valid), keys.chunk, traits.qk)
        d_out_rows = consecutive_rows(gradients.d_out, batch, head, row, valid)
        d_out = load_factor(d_out_rows, keys.chunk, traits.v)
        products = row_products(keys.k, q, traits.qk, traits, SWAPPED=True)
        terms = load_row_terms(gradients, first_id, query, valid, plane)
        cells = Cells(head, query[None, :], valid[None, :], keys.first, key)
        in_band = band_by_key(cells, first, sequence, traits) if MASKED else None
        logits, derivative = make_logits(products, inputs, sequence, cells, slopes, in_band, traits)
        probabilities = probabilities_of(logits, spread(terms, 0), inputs, traits)
        d_weights = row_products(keys.v, d_out, traits.v, traits, SWAPPED=True)
        weights = probabilities
        if inputs.dropout is not None:
            kept = tl.trans(keep_mask(inputs.dropout, seed, ids, keys.first, traits.TILE_KEYS))
            weights = tl.where(kept, weights, 0.0)
            d_weights = tl.where(kept, d_weights * inputs.dropout.gain, 0.0)
        d_v = add_weighted(d_v, weights, d_out.block, traits)

        if gradients.ONE_TILE:
            delta = tl.sum(probabilities * d_weights, 0)
            if inputs.PACKED and sequence.keys > traits.TILE_KEYS:
                out_rows = consecutive_rows(gradients.out, batch, head, row, valid)
                delta = output_products(load_factor(out_rows, 0, traits.v), d_out, traits)
            terms = RowTerms(terms.shift, terms.log_top_weight, delta - terms.d_lse, terms.d_lse)
            tl.store(gradients.delta + ids, terms.delta, valid)
        d_logits = logit_gradients(probabilities, d_weights, spread(terms, 0), inputs, gradients)
        if gradients.d_bias is not None and keys.chunk == 0:
            _add_to_bias(d_logits, cells, gradients, sequence)
        d_scores = d_logits * derivative
        d_k = add_weighted(d_k, d_scores, q.block, traits)

        if gradients.ONE_TILE or gradients.d_q_sum is not None:
            d_q = [
                _query_share(d_scores, part, traits, gradients.WARPS_BY_ROW)
                for part in keys.k.block
            ]
            if gradients.ONE_TILE:
                if inputs.PACKED and sequence.keys > traits.TILE_KEYS:
                    sum_rows = consecutive_rows(gradients.d_q_sum, batch, head, row, valid)
                    d_q = _with_earlier_tiles(d_q, sum_rows, keys, traits)
                d_q_rows = consecutive_rows(gradients.d_q, batch, head, row, valid)
                store_block(d_q_rows, 0, scale_block(d_q, inputs.scale), traits.qk)
            else:
                d_q_rows = consecutive_rows(gradients.d_q_sum, batch, head, row, valid)
                store_block(d_q_rows, keys.chunk, d_q, traits.qk, ADD=True)
    return KeyGradients(d_k, d_v)


@triton.jit(do_not_specialize=[*Lengths._fields, "tile_programs", "first_problem", "problem_step"])
def keys_kernel(
    inputs: Inputs,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    pages: tl.tensor,
    tile_programs: tl.tensor,
    first_problem: tl.tensor,
    problem_step: tl.tensor,
    gradients: Gradients,
    traits: Traits,
) -> None:
    """With ONE_TILE it also writes delta and the queries' gradient, and so visits every query."""
    KV_HEADS: tl.constexpr = traits.HEADS // traits.GROUP
    lengths = Lengths(sequences, queries, keys, left, right, pages)
    problem = first_problem + tl.program_id(0) // tile_programs * problem_step
    kv_head = problem % KV_HEADS
    chunk = tl.program_id(1) if traits.v.CHUNKS > 1 else 0
    sequence = sequence_at(problem // KV_HEADS, inputs, lengths, traits)
    SEVERAL: tl.constexpr = inputs.PACKED or (gradients.BIAS_ORDERED and gradients.BIAS_OVER_KEYS)
    own, length = tl.program_id(0) % tile_programs, tl.maximum(sequence.capacity, 1)
    last = end_of_tiles(own, length, traits.TILE_KEYS, SEVERAL)
    for index in range(own, last, tile_programs if SEVERAL else 1):
        first = index * traits.TILE_KEYS
        key = first + tl.arange(0, traits.TILE_KEYS)
        k_rows = key_rows(inputs.k, inputs, sequence, kv_head, first, key < sequence.keys, traits)
        v_rows = key_rows(inputs.v, inputs, sequence, kv_head, first, key < sequence.keys, traits)
        k, v = load_factor(k_rows, chunk, traits.qk), load_factor(v_rows, chunk, traits.v)
        tile = KeyTile(k, v, first, chunk)
        sums = KeyGradients(
            zero_block(traits.TILE_KEYS, traits.qk), zero_block(traits.TILE_KEYS, traits.v)
        )
        tiles = query_tiles(sequence, index, traits)
        for member in range(traits.GROUP):
            head = kv_head * traits.GROUP + member
            if gradients.ONE_TILE:
                end = tl.cdiv(sequence.queries, traits.TILE_ROWS)
                sums = _accumulate(
                    sums, 0, end, head, tile, inputs, gradients, sequence, traits, True
                )
            else:
                stop = tiles.begin
                while stop < tiles.end:
                    start, middle, stop = next_runs(
                        stop, tiles, inputs, sequence, head, index, OVER_KEYS=False
                    )
                    sums = _accumulate(
                        sums, start, middle, head, tile, inputs, gradients, sequence, traits, True
                    )
                    sums = _accumulate(
                        sums, middle, stop, head, tile, inputs, gradients, sequence, traits, False
                    )
        stored = key < sequence.capacity
        d_k_rows = key_rows(gradients.d_k, inputs, sequence, kv_head, first, stored, traits)
        d_v_rows = key_rows(gradients.d_v, inputs, sequence, kv_head, first, stored, traits)
        gain = 1.0 if inputs.dropout is None else inputs.dropout.gain
        store_block(d_k_rows, chunk, scale_block(sums.d_k, inputs.scale), traits.qk)
        store_block(d_v_rows, chunk, scale_block(sums.d_v, gain), traits.v)
