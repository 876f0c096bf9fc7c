"""A pass over the mask, and one over the bias, sort the tiles into empty, partial and whole.

A summary broadcasts along the same axes as its tensor, so it costs no more than reading that.
"""

import math

import torch
import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import NEG_INF
from fusedformer.kernels.backends.triton.attention_setup import Inputs, Lengths, Traits
from fusedformer.kernels.backends.triton.launch import Plan, ceil_div
from fusedformer.kernels.backends.triton.tensors import View, element_pointers, view_of
from fusedformer.kernels.backends.triton.tiles import EMPTY, PARTIAL, WHOLE, query_tile


@triton.jit
def _state_of(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, inside, 0)
    if values.dtype.is_floating():
        visible, plain = values.to(tl.float32) != NEG_INF, values.to(tl.float32) == 0
    else:
        visible, plain = values, values
    any_visible = tl.max((visible & inside).to(tl.int32)) != 0
    all_plain = tl.min((plain | ~inside).to(tl.int32)) != 0
    return tl.where(any_visible, tl.where(all_plain, WHOLE, PARTIAL), EMPTY)


@triton.jit(do_not_specialize=["queries", "keys", "head_blocks", "query_tiles", "key_tiles"])
def summary_kernel(
    source: View,
    summary: View,
    queries: tl.tensor,
    keys: tl.tensor,
    head_blocks: tl.tensor,
    query_tiles: tl.tensor,
    key_tiles: tl.tensor,
    traits: Traits,
) -> None:
    keys = keys // traits.KEY_MULTIPLE * traits.KEY_MULTIPLE
    column, row = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles
    row, matrix = row % query_tiles, row // query_tiles
    batch, head_block = matrix // head_blocks, matrix % head_blocks
    tile = query_tile(head_block, row, queries, traits)
    key = (column * traits.TILE_KEYS + tl.arange(0, traits.TILE_KEYS))[None, :]
    # A learned bias is settled by its first row.
    first_row = element_pointers(source, batch, tl.min(tile.head), row * traits.TILE_QUERIES, key)
    state = _state_of(first_row, key < keys)
    if state != PARTIAL:
        cells = element_pointers(source, batch, tile.head[:, None], tile.query[:, None], key)
        state = _state_of(cells, tile.valid[:, None] & (key < keys))
    tl.store(element_pointers(summary, batch, head_block, row, column), state.to(tl.int8))


def with_summaries(
    plan: Plan, inputs: Inputs, lengths: Lengths, traits: Traits, head_blocks: int
) -> Inputs:
    """Adds the tiles' states, by batch, head block, query tile and key tile."""
    query_tiles = ceil_div(lengths.queries, traits.TILE_QUERIES.value)
    key_tiles = ceil_div(lengths.keys, traits.TILE_KEYS.value)
    if query_tiles * key_tiles == 1:
        return inputs

    def summarise(source: View | None) -> View | None:
        if source is None:
            return None
        shape = (
            lengths.sequences if source.batch else 1,
            head_blocks if source.head else 1,
            query_tiles if source.row else 1,
            key_tiles if source.column else 1,
        )
        # Rows of a multiple of 16 give every length the same compiled kernels.
        states = plan.scratch(*shape[:3], ceil_div(shape[3], 16) * 16, dtype=torch.int8)
        summary = view_of(states)._replace(column=min(source.column, 1))
        plan.launch(
            summary_kernel,
            (math.prod(shape),),
            source=source,
            summary=summary,
            queries=lengths.queries,
            keys=lengths.keys,
            head_blocks=shape[1],
            query_tiles=shape[2],
            key_tiles=shape[3],
            traits=traits.only("GROUP", "TILE_ROWS", "TILE_QUERIES", "TILE_KEYS", "KEY_MULTIPLE"),
        )
        return summary

    return inputs._replace(mask_summary=summarise(inputs.mask), bias_summary=summarise(inputs.bias))
