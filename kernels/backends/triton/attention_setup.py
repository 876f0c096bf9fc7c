"""The arguments that attention's kernels share, made from a call and a tiling."""

from typing import Any, NamedTuple

import torch

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.masking import UNBOUNDED
from fusedformer.kernels.backends.triton.launch import ceil_div, constant, next_power_of_two
from fusedformer.kernels.backends.triton.philox import dropout_argument
from fusedformer.kernels.backends.triton.tensors import View, Width, view_of
from fusedformer.kernels.backends.triton.tuning import Tiling


class Inputs(NamedTuple):
    """The tensors and numbers of a call, but for its lengths. What is absent is None."""

    q: Any
    k: Any
    v: Any
    mask: Any
    bias: Any
    mask_summary: Any
    bias_summary: Any
    alibi_slopes: Any
    sinks: Any
    query_offsets: Any
    key_offsets: Any
    key_lengths: Any
    block_table: Any
    dropout: Any
    scale: Any
    softcap: Any
    # Triton 3.6 loses constants nested in a tuple unless a constant of the tuple's own follows.
    PACKED: Any


class Lengths(NamedTuple):
    """Kernels take these one by one, and name them in `do_not_specialize`.

    Triton compiles anew when any other integer, even in a tuple, becomes 1 or a multiple of 16.
    """

    sequences: Any
    queries: Any  # of all sequences together, if they are packed
    keys: Any  # likewise; for a cache, its capacity
    left: Any
    right: Any
    pages: Any


class Traits(NamedTuple):
    """Compile-time facts about one launch."""

    qk: Any  # the `Width` of queries and keys
    v: Any
    HEADS: Any
    GROUP: Any  # query heads per KV head
    TILE_ROWS: Any
    TILE_QUERIES: Any  # fewer than TILE_ROWS where a tile holds several heads
    TILE_KEYS: Any
    KEY_MULTIPLE: Any  # divides the number of keys; 16 lets masks load as vectors
    PAGE_SIZE: Any
    ALIGN_END: Any
    TWO_SIDED: Any  # a row of a tile is cut at both ends, not only at the one that causality cuts
    MASK_PER_KEY: Any  # the mask is the same for all heads and queries
    BIAS_PER_KEY: Any
    UNSCALED: Any  # logits are the bare products, and the scale goes into the exponent
    PRECISION: Any

    def only(self, *names: str) -> "Traits":
        """For a kernel that reads just these, and need not be compiled anew for the others."""
        return self._replace(**{x: constant(0) for x in self._fields if x not in names})


def inputs_of(call: AttentionCall) -> Inputs:
    packed = call.query_offsets is not None
    return Inputs(
        q=view_of(call.q, packed),
        k=view_of(call.k, packed),
        v=view_of(call.v, packed),
        mask=view_of(call.mask),
        bias=view_of(call.bias),
        mask_summary=None,
        bias_summary=None,
        alibi_slopes=view_of(call.alibi_slopes),
        sinks=call.sinks,
        query_offsets=call.query_offsets,
        key_offsets=call.key_offsets,
        key_lengths=call.key_lengths,
        block_table=call.block_table,
        dropout=dropout_argument(call),
        scale=call.scale,
        softcap=call.softcap or None,
        PACKED=constant(packed),
    )


def lengths_of(call: AttentionCall) -> Lengths:
    pages = 0
    if call.query_offsets is not None:
        # Two more sequences stand for the tokens before and after all others.
        sequences, queries, keys = call.query_offsets.shape[0] + 1, call.q.shape[0], call.k.shape[0]
    else:
        sequences, queries, keys = call.q.shape[0], call.q.shape[2], call.k.shape[2]
        if call.block_table is not None:
            pages, keys = call.k.shape[0], keys * call.block_table.shape[1]
    return Lengths(sequences, queries, keys, call.left, call.right, pages)


def _width_of(size: int, widest: int, chunks: int) -> Width:
    main, tail = min(max(next_power_of_two(size), 16), widest), 0
    if chunks == 1 and main > 64 and size <= main * 3 // 4:
        main //= 2
        tail = max(next_power_of_two(size - main), 16)
    return Width(*map(constant, (size, main, tail, chunks)))


def _per_key(view: View | None) -> bool:
    return view is not None and not view.head and not view.row


def traits_of(call: AttentionCall, precision: str, tiling: Tiling, tile_queries: int) -> Traits:
    heads, sizes = call.q.shape[1], (call.q.shape[-1], call.v.shape[-1])
    chunks = ceil_div(max(sizes), tiling.columns)
    reads_scores = call.mask is not None or call.bias is not None
    alibi = call.alibi_slopes is not None
    facts = {
        "HEADS": heads,
        "GROUP": heads // call.k.shape[1],
        "TILE_ROWS": tiling.rows,
        "TILE_QUERIES": tile_queries,
        "TILE_KEYS": tiling.keys,
        "KEY_MULTIPLE": 16 if reads_scores and lengths_of(call).keys % 16 == 0 else 1,
        "PAGE_SIZE": 0 if call.block_table is None else call.k.shape[2],
        "ALIGN_END": call.align_end,
        # Past the last query, a negative slope could give an infinite weight.
        "TWO_SIDED": call.left < UNBOUNDED or alibi,
        "MASK_PER_KEY": _per_key(view_of(call.mask)),
        "BIAS_PER_KEY": _per_key(view_of(call.bias)),
        "UNSCALED": call.bias is None and not (alibi or call.softcap) and 1e-9 < call.scale < 1e9,
        "PRECISION": precision,
    }
    return Traits(
        *(_width_of(size, tiling.columns, chunks) for size in sizes),
        **{name: constant(fact) for name, fact in facts.items()},
    )


def tf32_allowed(call: AttentionCall) -> bool:
    return call.q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
