"""Turns an attention call and a tiling into the arguments that its kernels share."""

from functools import cache

import torch
import triton.language as tl

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.dropout import dropout_of
from fusedformer.kernels.backends.triton.launch import ceil_div, power_of_two_above
from fusedformer.kernels.backends.triton.tensors import Inputs, view_of
from fusedformer.kernels.backends.triton.tiles import Layout
from fusedformer.kernels.backends.triton.tuning import Tiling

# Triton compiles anew when an integer becomes 1 or a multiple of 16, except for these.
UNSPECIALISED = [
    *("sequences", "queries", "keys", "left", "right", "all_rows", "tile_programs"),
    *("states_batch", "states_head", "states_row"),
]


def inputs_of(call: AttentionCall) -> Inputs:
    packed = call.query_offsets is not None
    mask = None if call.mask is None else call.mask.view(torch.uint8)
    return Inputs(
        view_of(call.q, packed), view_of(call.k, packed), view_of(call.v, packed),
        view_of(mask), view_of(call.bias), call.sinks, call.query_offsets, call.key_offsets,
        *dropout_of(call), call.scale, call.softcap,
    )  # fmt: skip


def lengths_of(call: AttentionCall) -> tuple[int, ...]:
    """The kernels' arguments from `sequences` to `all_rows`."""
    if call.query_offsets is None:
        sequences, queries, keys = call.q.shape[0], call.q.shape[2], call.k.shape[2]
    else:
        # Two more sequences stand for the tokens before and after all others.
        sequences, queries, keys = call.query_offsets.shape[0] + 1, call.q.shape[0], call.k.shape[0]
    return sequences, queries, keys, call.left, call.right, call.q.numel() // call.q.shape[-1]


@cache
def _constant_layout(*facts: object) -> Layout:
    return Layout(*map(tl.constexpr, facts))


def layout_of(call: AttentionCall, tiling: Tiling, tile_queries: int) -> Layout:
    heads, dim, value_dim = call.q.shape[1], call.q.shape[-1], call.v.shape[-1]
    blocks = [min(max(power_of_two_above(size), 16), tiling.columns) for size in (dim, value_dim)]
    reads_scores = call.mask is not None or call.bias is not None
    tf32 = (
        call.q.dtype == torch.float32
        and call.q.is_cuda
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
        and not torch.version.hip
    )
    return _constant_layout(
        heads, heads // call.k.shape[1], dim, value_dim, *blocks,
        ceil_div(max(dim, value_dim), tiling.columns), tiling.rows, tile_queries, tiling.keys,
        16 if reads_scores and call.max_keys % 16 == 0 else 1,
        call.align_end, call.softcap != 0, "tf32" if tf32 else "ieee",
    )  # fmt: skip
