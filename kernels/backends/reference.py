"""The operations in plain PyTorch, under ordinary autograd.

It serves what kernels do not: float64, very wide heads, higher derivatives and torch.func. It holds
the whole matrix of scores.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends.calls import (
    ACTIVATIONS,
    ActivationCall,
    AttentionCall,
    LayerNormCall,
    LinearCall,
    LossCall,
    RotaryCall,
    SoftmaxCall,
)
from fusedformer.kernels.backends.dropout import apply_dropout, dropout_of, number_rows
from fusedformer.kernels.backends.masking import band_mask, distances
from fusedformer.kernels.backends.torch_private import any_autocast


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(like: Tensor) -> AbstractContextManager:
    if any_autocast() and not like.is_meta:
        return torch.autocast(like.device.type, enabled=False)
    return nullcontext()


def _hide(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, -torch.inf)


def _capped(scores: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(scores / softcap) if softcap else scores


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
    call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, row_ids: Tensor, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Takes (..., head, row, column) tensors."""
    group = q.shape[-3] // max(k.shape[-3], 1)
    k, v = k.repeat_interleave(group, dim=-3), v.repeat_interleave(group, dim=-3)
    queries, keys = q.shape[-2], k.shape[-2]
    distance, used = distances(call.align_end, queries, keys, q.device), None
    if call.key_lengths is not None:
        lengths = call.key_lengths.clamp(0, keys)[:, None, None, None]
        used = torch.arange(keys, device=q.device) < lengths
        k, v = k.where(used.mT, 0), v.where(used.mT, 0)
        distance = distance + (keys - lengths) * call.align_end

    scores = _capped(q @ k.mT * call.scale, call.softcap)
    if call.bias is not None:
        scores = scores + call.bias.to(scores.dtype)
    if slopes is not None:
        scores = scores - slopes[..., None, None].to(scores.dtype) * distance.abs()
    for visible in (call.mask, used, (distance >= -call.left) & (distance <= call.right)):
        scores = _hide(scores, visible)
    if call.sinks is not None:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights, lse = _softmax_with_lse(scores)
    return apply_dropout(weights[..., :keys], dropout_of(call), row_ids) @ v, lse


def _packed_lengths(offsets: Tensor, total: int) -> list[int]:
    """Of the tokens before all sequences, of each sequence, and of the tokens after them."""
    edges = F.pad(F.pad(offsets.clamp(0, total).cummax(0).values, (1, 0)), (0, 1), value=total)
    return edges.diff().tolist()


def _attend_packed(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    assert call.query_offsets is not None
    assert call.key_offsets is not None
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    rows = _packed_lengths(call.query_offsets, q.shape[1])
    columns = _packed_lengths(call.key_offsets, k.shape[1])
    # One split, because the backward pass of each slice would fill a tensor of all the tokens.
    # Tokens before and after all sequences attend to no keys.
    keys, values = ([x[:, :0], *x.split(columns, 1)[1:-1], x[:, :0]] for x in (k, v))
    slopes: list[Tensor | None] = [call.alibi_slopes] * len(rows)
    if call.alibi_slopes is not None and call.alibi_slopes.dim() == 2:
        slopes = [None, *call.alibi_slopes, None]
    row_ids = number_rows(q.shape[:2], q.device).split(rows, 1)
    sequences = zip(q.split(rows, 1), keys, values, row_ids, slopes, strict=True)
    results = [_attend(call, *sequence) for sequence in sequences]
    out = torch.cat([out.transpose(0, 1) for out, _ in results])
    return out, torch.cat([lse for _, lse in results], dim=1)


def without_pages(call: AttentionCall) -> AttentionCall:
    """The same call on contiguous copies of each row's pages."""
    if call.block_table is None:
        return call
    pages = call.block_table.clamp(0, len(call.k) - 1)
    k, v = (x[pages].transpose(1, 2).flatten(2, 3) for x in (call.k, call.v))
    return call._replace(k=k, v=v, block_table=None)


def stored_as_asked(out: Tensor, call: AttentionCall) -> Tensor:
    return out.contiguous() if call.contiguous_out else _with_heads_as_in(call.q, out)


def _with_heads_as_in(x: Tensor, out: Tensor) -> Tensor:
    if x.dim() == 4 and x.stride(1) < x.stride(2):
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out.contiguous()


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The output, and the log of the softmax's denominator as the only plane of statistics."""
    call = without_pages(call)
    with without_autocast(call.q):
        q, k, v = widen(call.q), widen(call.k), widen(call.v)
        if call.query_offsets is not None:
            out, lse = _attend_packed(call, q, k, v)
        else:
            row_ids = number_rows(q.shape[:-1], q.device)
            out, lse = _attend(call, q, k, v, row_ids, call.alibi_slopes)
            out = stored_as_asked(out, call)
        return out.to(call.q.dtype), lse[None]


def masked_scores(call: SoftmaxCall) -> Tensor:
    scores = widen(call.x) * call.scale
    if call.mask is not None and call.mask.is_floating_point():
        scores = scores + call.mask.to(scores.dtype)
    else:
        scores = _hide(scores, call.mask)
    if scores.dim() == 1:
        return scores
    band = (call.left, call.right, call.align_end)
    return _hide(scores, band_mask(band, scores.shape[-2], scores.shape[-1], scores.device))


def softmax(call: SoftmaxCall) -> tuple[Tensor]:
    weights = _softmax_with_lse(masked_scores(call))[0]
    return (apply_dropout(weights, dropout_of(call)).to(call.x.dtype),)


def layer_norm(call: LayerNormCall) -> tuple[Tensor, Tensor]:
    """The output, and what was normalised."""
    total = call.x
    if call.residual is not None:
        total = call.residual + apply_dropout(widen(total), dropout_of(call))
        total = total.to(call.residual.dtype)
    centred = widen(total)
    # The second round removes the first mean's rounding error, which matters if the mean is large.
    for _ in range(0 if call.rms else 2):
        centred = centred - centred.mean(-1, keepdim=True)
    out = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + call.eps)
    if call.weight is not None:
        out = out * call.weight
    if call.bias is not None:
        out = out + call.bias
    return out.to(total.dtype), total


def activate(x: Tensor, activation: int) -> Tensor:
    name = ACTIVATIONS[activation]
    if name in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    return x if name is None else x.relu() if name == "relu" else F.silu(x)


def activation(call: ActivationCall) -> Tensor:
    out = activate(widen(call.gate), call.activation)
    return (out if call.up is None else out * call.up).to(call.gate.dtype)


def linear(call: LinearCall) -> Tensor:
    out = call.x @ call.weight.T
    return activate(out if call.bias is None else out + call.bias, call.activation)


def rotary(call: RotaryCall) -> Tensor:
    pairs, sin = call.cos.shape[-1], -call.sin if call.inverse else call.sin
    turned, rest = widen(call.x).split([2 * pairs, call.x.shape[-1] - 2 * pairs], -1)
    axis, shape = (-1, (pairs, 2)) if call.interleaved else (-2, (2, pairs))
    a, b = turned.unflatten(-1, shape).unbind(axis)
    turned = torch.stack((a * call.cos - b * sin, b * call.cos + a * sin), axis).flatten(-2)
    return _with_heads_as_in(call.x, torch.cat((turned, rest), -1).to(call.x.dtype))


def loss(call: LossCall) -> tuple[Tensor]:
    with without_autocast(call.hidden):
        logits = widen(linear(LinearCall(call.hidden, call.weight, call.bias, 0)))
    logits = _capped(logits, call.softcap)
    losses = F.cross_entropy(
        logits,
        call.target,
        ignore_index=call.ignore_index,
        reduction="none",
        label_smoothing=call.smoothing,
    )
    if call.consistency:
        own = logits.log_softmax(-1)
        twin = own.detach().roll(len(own) // 2, 0)
        divergences = (twin.exp() * (twin - own)).sum(-1)
        losses = losses + call.consistency * divergences * (call.target != call.ignore_index)
    return (losses.sum() if call.summed else losses,)
