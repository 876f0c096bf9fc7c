"""What an attention kernel may assume of its call."""

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks


def key_capacity(k: Tensor, block_table: Tensor | None) -> int:
    """How many keys each row of a dense or paged call has room for."""
    return k.shape[2] if block_table is None else block_table.shape[1] * k.shape[2]


def check_call(call: AttentionCall) -> None:
    q, k, v = call.q, call.k, call.v
    checks.check_float("q", q)
    checks.check_alike("k", k, "q", q)
    checks.check_alike("v", v, "q", q)
    packed = call.query_offsets is not None or call.key_offsets is not None
    if problem := _shape_problem(q.shape, k.shape, v.shape, packed, call.block_table is not None):
        raise ArgumentError(
            f"{problem}; the shapes are q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
        )
    sequences = _check_packed(call) if packed else _check_dense(call)
    wide = torch.promote_types(q.dtype, torch.float32)
    checks.check_exactly("sinks", call.sinks, (q.shape[1],), wide, "q", q)
    if (slopes := call.alibi_slopes) is not None:
        checks.check_tensor("alibi_slopes", slopes)
        shape = (sequences, q.shape[1]) if slopes.dim() == 2 else (q.shape[1],)
        checks.check_exactly("alibi_slopes", slopes, shape, wide, "q", q)
        if slopes.requires_grad and torch.is_grad_enabled():
            raise ArgumentError("alibi_slopes gets no gradient; detach it, or learn a full table")
    checks.check_band(call)
    checks.check_scale(call.scale)
    checks.check_softcap(call.softcap)
    checks.check_dropout(call, "q", q)
    if call.sinks is not None and not call.with_lse:
        raise ArgumentError("sinks need with_lse")


def _shape_problem(
    q: torch.Size, k: torch.Size, v: torch.Size, packed: bool, paged: bool
) -> str | None:
    if not len(q) == len(k) == len(v) == (3 if packed else 4):
        layout = "(tokens, heads, size)" if packed else "(batch, heads, length, size)"
        return f"q, k and v must be {layout}"
    length_axis = 0 if packed else 2
    if k[length_axis] != v[length_axis]:
        return "k and v must have the same length"
    if paged and k[0] != v[0]:
        return "k and v must have the same number of pages"
    if not (packed or paged or q[0] == k[0] == v[0]):
        return "q, k and v must have the same batch size"
    if k[1] != v[1]:
        return "k and v must have the same number of heads"
    if q[1] != k[1] and (k[1] == 0 or q[1] % k[1] != 0):
        return "the heads of k must divide those of q"
    if q[-1] != k[-1]:
        return "q and k must have the same head size"
    return None


def _check_packed(call: AttentionCall) -> int:
    q, counts = call.q, []
    for name, offsets in (("cu_seqlens_q", call.query_offsets), ("cu_seqlens_k", call.key_offsets)):
        if offsets is None:
            raise ArgumentError(f"{name} is missing")
        checks.check_beside(name, offsets, "q", q)
        if offsets.dtype != torch.int32 or offsets.dim() != 1 or offsets.shape[0] == 0:
            raise ArgumentError(
                f"{name} must hold batch + 1 int32 offsets, "
                f"not {offsets.dtype} of shape {tuple(offsets.shape)}"
            )
        counts.append(offsets.shape[0])
    if counts[0] != counts[1]:
        raise ArgumentError(
            f"cu_seqlens_q has {counts[0]} offsets, but cu_seqlens_k has {counts[1]}"
        )
    for name, hint in (("max_seqlen_q", call.max_queries), ("max_seqlen_k", call.max_keys)):
        if hint < 0:
            raise ArgumentError(f"{name} must not be negative, but is {hint}")
        checks.check_length(name, hint)
    checks.check_length("q", q.shape[0])
    checks.check_length("k", call.k.shape[0])
    if any(x is not None for x in (call.mask, call.bias, call.key_lengths, call.block_table)):
        raise ArgumentError("packed sequences take no mask, bias, key_lengths or block_table")
    return counts[0] - 1


def _check_dense(call: AttentionCall) -> int:
    q, table = call.q, call.block_table
    batch, heads, queries, _ = q.shape
    checks.check_exactly("key_lengths", call.key_lengths, (batch,), torch.int32, "q", q)
    if table is not None:
        checks.check_tensor("block_table", table)
        if table.dim() != 2 or (table.numel() and not call.k.shape[0]):
            raise ArgumentError("block_table must be (batch, blocks), and k must have some pages")
        checks.check_exactly("block_table", table, (batch, table.shape[1]), torch.int32, "q", q)
    scores = (batch, heads, queries, key_capacity(call.k, table))
    checks.check_length("q", queries)
    checks.check_length("k", scores[3])
    if call.mask is not None:
        checks.check_beside("mask", call.mask, "q", q)
        if call.mask.dtype != torch.bool:
            raise ArgumentError(f"mask must be bool, not {call.mask.dtype}; pass floats as bias")
        checks.check_broadcasts("mask", call.mask, scores)
    if call.bias is not None:
        checks.check_operand("bias", call.bias, scores, "q", q)
    return batch


def check_indices(call: AttentionCall) -> None:
    """Reads offsets, lengths and pages where that is free. On a GPU, the kernels clamp them."""
    if not call.q.is_cpu:
        return
    for name, offsets, tokens in (
        ("cu_seqlens_q", call.query_offsets, call.q),
        ("cu_seqlens_k", call.key_offsets, call.k),
    ):
        if offsets is not None and (values := [0, *offsets.tolist(), len(tokens)]) != sorted(
            values
        ):
            raise ArgumentError(
                f"{name} must never decrease, and must lie between 0 and the {len(tokens)} tokens"
            )
    lengths = [] if call.key_lengths is None else call.key_lengths.tolist()
    if lengths and not 0 <= min(lengths) <= max(lengths) <= call.max_keys:
        raise ArgumentError(
            f"key_lengths must lie between 0 and the {call.max_keys} slots of a row"
        )
    if call.block_table is not None and call.block_table.numel():
        table, (pages, _, page_size, _) = call.block_table.numpy(), call.k.shape
        rows, blocks = ((table < 0) | (table >= pages)).nonzero()
        if lengths:
            blocks = blocks[blocks * page_size < call.key_lengths.numpy()[rows]]  # type: ignore[union-attr]
        if len(blocks):
            raise ArgumentError(f"block_table names a page outside the {pages} of k")
