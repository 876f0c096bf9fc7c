"""The operations in plain PyTorch, under ordinary autograd.

This is the definition that the kernels are tested against. It also serves what they do not:
float64, very wide heads, higher derivatives and torch.func. It holds the whole matrix of scores.
"""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall, LayerNormCall, SoftmaxCall
from fusedformer.kernels.backends.dropout import apply_dropout, number_rows
from fusedformer.kernels.backends.masking import band_mask


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(like: Tensor) -> AbstractContextManager:
    if torch._C._is_any_autocast_enabled() and not like.is_meta:
        return torch.autocast(like.device.type, enabled=False)
    return nullcontext()


def _hide(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, -torch.inf)


def _softmax_with_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A row with nothing visible gets zero weights, and derivatives that are zero, not NaN."""
    if scores.shape[-1] == 0:
        return scores, scores.sum(-1) - torch.inf
    row_max = scores.detach().amax(-1, keepdim=True)
    empty = row_max == -torch.inf
    weights = torch.exp(scores - row_max.masked_fill(empty, 0))
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    return weights / total, (row_max + total.log()).squeeze(-1)


def _attend(
    call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, row_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes (..., head, row, column) tensors."""
    group = q.shape[-3] // max(k.shape[-3], 1)
    k, v = k.repeat_interleave(group, dim=-3), v.repeat_interleave(group, dim=-3)
    queries, keys = q.shape[-2], k.shape[-2]

    scores = q @ k.mT * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.bias is not None:
        scores = scores + call.bias.to(scores.dtype)
    scores = _hide(scores, call.mask)
    scores = _hide(
        scores, band_mask((call.left, call.right, call.align_end), queries, keys, q.device)
    )
    if call.sinks is not None:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights, lse = _softmax_with_lse(scores)
    return apply_dropout(weights[..., :keys], call[-3:], row_ids) @ v, lse


def _packed_spans(offsets: Tensor, total: int) -> list[tuple[int, int]]:
    return list(pairwise(offsets.clamp(0, total).cummax(0).values.tolist()))


def _attend_packed(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    assert call.query_offsets is not None
    assert call.key_offsets is not None
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    rows = _packed_spans(call.query_offsets, q.shape[1])
    columns = _packed_spans(call.key_offsets, k.shape[1])
    # Tokens before and after all sequences attend to no keys.
    rows = [(0, rows[0][0]), *rows, (rows[-1][1], q.shape[1])] if rows else [(0, q.shape[1])]
    columns = [(0, 0), *columns, (0, 0)][: len(rows)]
    row_ids = number_rows(q.shape[:2], q.device)
    results = [
        _attend(call, q[:, a:b], k[:, c:d], v[:, c:d], row_ids[:, a:b])
        for (a, b), (c, d) in zip(rows, columns, strict=True)
    ]
    out = torch.cat([out.transpose(0, 1) for out, _ in results])
    return out, torch.cat([lse for _, lse in results], dim=1)


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Returns the output and the log of the softmax's denominator."""
    with without_autocast(call.q):
        q, k, v = widen(call.q), widen(call.k), widen(call.v)
        if call.query_offsets is not None:
            out, lse = _attend_packed(call, q, k, v)
        else:
            out, lse = _attend(call, q, k, v, number_rows(q.shape[:-1], q.device))
            if q.stride(1) < q.stride(2):
                out = out.transpose(1, 2).contiguous().transpose(1, 2)
        return out.to(call.q.dtype), lse


def softmax(call: SoftmaxCall) -> Tensor:
    scores = widen(call.x) * call.scale
    if call.mask is not None and call.mask.is_floating_point():
        scores = scores + call.mask.to(scores.dtype)
    else:
        scores = _hide(scores, call.mask)
    if scores.dim() > 1:
        band = (call.left, call.right, call.align_end)
        scores = _hide(scores, band_mask(band, scores.shape[-2], scores.shape[-1], scores.device))
    return apply_dropout(_softmax_with_lse(scores)[0], call[-3:]).to(call.x.dtype)


def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred = widen(x)
    # The second round removes the first mean's rounding error, which matters if the mean is large.
    for _ in range(2):
        centred = centred - centred.mean(-1, keepdim=True)
    out = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    return out.to(x.dtype)


def layer_norm(call: LayerNormCall) -> tuple[Tensor, Tensor]:
    """Returns the output and what was normalised."""
    total = call.x
    if call.residual is not None:
        total = (call.residual + apply_dropout(widen(total), call[-3:])).to(call.residual.dtype)
    return normalise(total, call.weight, call.bias, call.eps), total


def cross_entropies(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    ignore_index: int,
    consistency: float,
) -> Tensor:
    """One loss per row. With `consistency`, the two halves of the rows are twins."""
    logits = widen(hidden @ weight.T)
    losses = F.cross_entropy(
        logits, target, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
    )
    if not consistency:
        return losses
    own = logits.log_softmax(-1)
    twin = own.detach().roll(len(own) // 2, 0)
    return losses + consistency * (twin.exp() * (twin - own)).sum(-1) * (target != ignore_index)
