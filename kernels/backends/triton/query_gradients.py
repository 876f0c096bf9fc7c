"""The backward kernel that owns a tile of queries. It needs no atomics, and so repeats bitwise."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.attention_setup import Inputs, Lengths, Traits
from fusedformer.kernels.backends.triton.gradients import (
    Gradients,
    load_row_terms,
    logit_gradients,
    probabilities_of,
    spread,
)
from fusedformer.kernels.backends.triton.philox import keep_mask, load_seed
from fusedformer.kernels.backends.triton.scores import (
    add_weighted,
    band_by_query,
    cells_by_query,
    load_factor,
    load_slopes,
    make_logits,
    row_products,
)
from fusedformer.kernels.backends.triton.tensors import scale_block, store_block, zero_block
from fusedformer.kernels.backends.triton.tiles import (
    Sequence,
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


class Queries(NamedTuple):
    """What a program holds throughout."""

    tile: Any
    q: Any
    d_out: Any
    terms: Any
    chunk: Any


@triton.jit
def _accumulate(
    d_q: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    own: Queries,
    inputs: Inputs,
    gradients: Gradients,
    sequence: Sequence,
    traits: Traits,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Adds the share of key tiles [begin, end)."""
    tile = own.tile
    slopes = load_slopes(inputs, sequence, tile.head[:, None], traits)
    seed = load_seed(inputs.dropout)
    for index in range(begin, end):
        first = index * traits.TILE_KEYS
        exists = existing(first + tl.arange(0, traits.TILE_KEYS), sequence.keys, MASKED)
        k_rows = key_rows(inputs.k, inputs, sequence, tile.kv_head, first, exists, traits)
        v_rows = key_rows(inputs.v, inputs, sequence, tile.kv_head, first, exists, traits)
        k, v = load_factor(k_rows, own.chunk, traits.qk), load_factor(v_rows, own.chunk, traits.v)
        products = row_products(own.q, k, traits.qk, traits)
        d_weights = row_products(own.d_out, v, traits.v, traits)
        cells = cells_by_query(tile, first, traits)
        in_band = band_by_query(cells, sequence, traits) if MASKED else None
        logits, derivative = make_logits(products, inputs, sequence, cells, slopes, in_band, traits)
        if inputs.dropout is not None:
            ids = row_ids(sequence, tile.head, tile.query, traits)
            kept = keep_mask(inputs.dropout, seed, ids, first, traits.TILE_KEYS)
            d_weights = tl.where(kept, d_weights * inputs.dropout.gain, 0.0)
        probabilities = probabilities_of(logits, own.terms, inputs, traits)
        d_logits = logit_gradients(probabilities, d_weights, own.terms, inputs, gradients)
        d_q = add_weighted(d_q, d_logits * derivative, k.block, traits)
    return d_q


@triton.jit(do_not_specialize=[*Lengths._fields, "tile_programs"])
def queries_kernel(
    inputs: Inputs,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    pages: tl.tensor,
    tile_programs: tl.tensor,
    gradients: Gradients,
    traits: Traits,
) -> None:
    lengths = Lengths(sequences, queries, keys, left, right, pages)
    problem = tl.program_id(0) // tile_programs
    head = problem % traits.HEADS
    chunk = tl.program_id(1) if traits.v.CHUNKS > 1 else 0
    sequence = sequence_at(problem // traits.HEADS, inputs, lengths, traits)
    first = tile_programs - 1 - tl.program_id(0) % tile_programs
    last = end_of_tiles(first, sequence.queries, traits.TILE_ROWS, inputs.PACKED)
    for index in range(first, last, tile_programs if inputs.PACKED else 1):
        tile = query_tile(head, index, sequence.queries, traits)
        first_id, plane = row_ids(sequence, head, 0, traits), row_count(inputs, lengths, traits)
        terms = load_row_terms(gradients, first_id, tile.query, tile.valid, plane)
        own = Queries(
            tile=tile,
            q=load_factor(tile_rows(inputs.q, sequence, tile), chunk, traits.qk),
            d_out=load_factor(tile_rows(gradients.d_out, sequence, tile), chunk, traits.v),
            terms=spread(terms, 1),
            chunk=chunk,
        )
        d_q = zero_block(traits.TILE_ROWS, traits.qk)
        tiles = key_tiles(sequence, index, traits)
        stop = tiles.begin
        while stop < tiles.end:
            start, middle, stop = next_runs(stop, tiles, inputs, sequence, head, index, True)
            d_q = _accumulate(d_q, start, middle, own, inputs, gradients, sequence, traits, True)
            d_q = _accumulate(d_q, middle, stop, own, inputs, gradients, sequence, traits, False)
        d_q_rows = tile_rows(gradients.d_q, sequence, tile)
        store_block(d_q_rows, chunk, scale_block(d_q, inputs.scale), traits.qk)
