"""One pass over the mask and the bias sorts the tiles into empty, partial and whole."""

import torch
import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton.arithmetic import HIDDEN, load
from fusedformer.kernels.backends.triton.launch import ceil_div, launch
from fusedformer.kernels.backends.triton.scores import score_pointers
from fusedformer.kernels.backends.triton.tensors import Inputs, View, view_of
from fusedformer.kernels.backends.triton.tiles import EMPTY, PARTIAL, WHOLE, Layout, tile_rows

NO_SUMMARY = (None, 0, 0, 0)


@triton.jit
def _tile_state(
    mask: View,
    bias: View,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    visible, plain = inside, inside
    if mask is not None:
        visible = tl.load(score_pointers(mask, batch, head, query, key), inside, 0) != 0
        plain = visible
    if bias is not None:
        values = load(score_pointers(bias, batch, head, query, key), inside)
        visible, plain = visible & (values != HIDDEN), plain & (values == 0)
    any_visible = tl.max(visible.to(tl.int32)) != 0
    all_plain = tl.min((plain | ~inside).to(tl.int32)) != 0
    return tl.where(any_visible, tl.where(all_plain, WHOLE, PARTIAL), EMPTY)


@triton.jit(do_not_specialize=["queries", "keys", "head_blocks", "query_tiles"])
def summary_kernel(
    mask: View,
    bias: View,
    states: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    head_blocks: tl.tensor,
    query_tiles: tl.tensor,
    layout: Layout,
) -> None:
    keys = keys // layout.KEY_MULTIPLE * layout.KEY_MULTIPLE
    cell, key_tiles = tl.program_id(0), tl.cdiv(keys, layout.TILE_KEYS)
    tile, matrix = cell // key_tiles % query_tiles, cell // key_tiles // query_tiles
    batch = matrix // head_blocks
    _, head, query, valid = tile_rows(matrix % head_blocks, tile, queries, layout)
    key = (cell % key_tiles * layout.TILE_KEYS + tl.arange(0, layout.TILE_KEYS))[None, :]
    # A learned bias is settled by its first row.
    state = _tile_state(
        mask, bias, batch, tl.min(head), tile * layout.TILE_QUERIES, key, key < keys
    )
    if state != PARTIAL:
        inside = valid[:, None] & (key < keys)
        state = _tile_state(mask, bias, batch, head[:, None], query[:, None], key, inside)
    tl.store(states + cell, state.to(tl.int8))


def summarise(call: AttentionCall, inputs: Inputs, layout: Layout, head_blocks: int) -> tuple:
    """The states, or None if they would not pay, and their strides.

    The axes are batch, head block, query tile and key tile.
    """
    views = [view for view in (inputs.mask, inputs.bias) if view is not None]
    if not views:
        return NO_SUMMARY
    shape = (
        call.q.shape[0] if any(view.batch for view in views) else 1,
        head_blocks if any(view.head for view in views) else 1,
        ceil_div(call.max_queries, layout.TILE_QUERIES.value) if any(v.row for v in views) else 1,
        ceil_div(call.max_keys, layout.TILE_KEYS.value),
    )
    if shape[2] * shape[3] == 1:
        return NO_SUMMARY
    states = call.q.new_empty(shape, dtype=torch.int8)
    launch(
        summary_kernel, (states.numel(),), call.q,
        inputs.mask, inputs.bias, states, call.max_queries, call.max_keys, *shape[1:3], layout,
    )  # fmt: skip
    return view_of(states)[:4]
