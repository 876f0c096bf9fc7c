"""The unfused formulas, computed in their inputs' own dtype.

In float64 they are the truth, and in a lower precision they set the tolerance. They share no code
with any backend. `keep` holds dropout's multipliers.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def band(
    queries: int,
    keys: int,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    left, right = window or (None, None)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if causal or right is not None:
        visible = visible.tril(keys - queries + (0 if causal else right or 0))
    return visible if left is None else visible.triu(keys - queries - left)


def _gaps(queries: int, keys: int, device: torch.device) -> Tensor:
    """|key - query|, where the last query stands at the last key."""
    places = torch.arange(keys - queries, keys, device=device)
    return (torch.arange(keys, device=device) - places[:, None]).abs()


def _first_rows(x: Tensor, count: int) -> Tensor:
    """Zeros in the place of the others."""
    return F.pad(x[:, :count], (0, 0, 0, x.shape[1] - count))


def _safe_softmax(scores: Tensor) -> Tensor:
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    keep: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    alibi_slopes: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if block_table is not None:
        k, v = (torch.stack([torch.cat([*x[row]], 1) for row in block_table]) for x in (k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    lengths = [keys] * len(q) if key_lengths is None else key_lengths.tolist()
    if key_lengths is not None:
        k, v = (
            torch.stack([_first_rows(*row) for row in zip(x, lengths, strict=True)]) for x in (k, v)
        )
        bands = [F.pad(band(queries, n, causal, window, q.device), (0, keys - n)) for n in lengths]
        visible = torch.stack(bands)[:, None]
    else:
        visible = band(queries, keys, causal, window, q.device)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        gaps = torch.stack([F.pad(_gaps(queries, n, q.device), (0, keys - n)) for n in lengths])
        scores = scores - (alibi_slopes[..., None, None] * gaps[:, None]).to(scores.dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), dim=-1)
    weights = _safe_softmax(scores)[..., :keys].to(q.dtype)
    out = (weights if keep is None else weights * keep.to(q.dtype)) @ v
    if not return_lse:
        return out
    empty = (scores == -torch.inf).all(-1)
    lse = scores.masked_fill(empty[..., None], 0).logsumexp(-1)
    return out, lse.masked_fill(empty, -torch.inf)


def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    keep: Tensor | None = None,
) -> Tensor:
    scores = x * scale
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    if causal:
        scores = scores.where(band(x.shape[-2], x.shape[-1], True, None, x.device), -torch.inf)
    weights = _safe_softmax(scores).to(x.dtype)
    return weights if keep is None else weights * keep.to(x.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    out = centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(input.dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    keep: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = residual + (x if keep is None else x * keep.to(x.dtype))
    out = layer_norm(total, (x.shape[-1],), weight, bias, eps)
    return (out, total) if return_sum else out


def rms_norm(
    input: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    eps: float = 2**-23,
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    out = input * torch.rsqrt(input.square().mean(axes, keepdim=True) + eps)
    return (out if weight is None else out * weight).to(input.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 2**-23,
    *,
    keep: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = residual + (x if keep is None else x * keep.to(x.dtype))
    out = rms_norm(total, (x.shape[-1],), weight, eps)
    return (out, total) if return_sum else out


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    pairs = cos.shape[-1]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    out = input @ weight.T if bias is None else input @ weight.T + bias
    return getattr(F, activation)(out) if activation else out


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(hidden @ weight.T, target, **options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    keep: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """One long sequence under a block-diagonal mask. `keep` counts keys from a sequence's start."""
    mask = torch.zeros(len(q), len(k), dtype=torch.bool, device=q.device)
    placed = None if keep is None else keep.new_zeros(q.shape[1], *mask.shape)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    bias = None if alibi_slopes is None else q.new_zeros(q.shape[1], *mask.shape)
    for index, ((a, b), (c, d)) in enumerate(spans):
        if alibi_slopes is not None and bias is not None:
            slopes = alibi_slopes[index] if alibi_slopes.dim() == 2 else alibi_slopes
            bias[:, a:b, c:d] = -slopes[:, None, None] * _gaps(b - a, d - c, q.device)
        mask[a:b, c:d] = band(b - a, d - c, causal, window, q.device)
        if keep is not None and placed is not None:
            placed[:, a:b, c:d] = keep[:, a:b, : d - c]
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    result = attention(q, k, v, mask=mask, bias=bias, keep=placed, **options)
    if isinstance(result, Tensor):
        return result[0].transpose(0, 1)
    return result[0][0].transpose(0, 1), result[1][0]
