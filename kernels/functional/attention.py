"""`attention` and `varlen_attention`: check the arguments, lower them and run a backend."""

import math
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.dispatch import REFERENCE, choose
from fusedformer.kernels.backends.dropout import lower_dropout
from fusedformer.kernels.backends.masking import Band, Window, lower_band
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.ops.attention import ATTENTION, LSE_PLANE
from fusedformer.kernels.ops.checks import (
    ArgumentError,
    check_alike,
    check_broadcasts,
    check_device,
    check_float,
    check_length,
    check_offsets,
)


class Names(NamedTuple):
    """What the function that the user called names its arguments."""

    q: str = "q"
    k: str = "k"
    v: str = "v"
    mask: str = "mask"
    bias: str = "bias"


class _Options(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    dropout_p: float
    softcap: float | None
    sinks: Tensor | None


class _DenseOptions(_Options, total=False):
    mask: Tensor | None
    bias: Tensor | None


_NAMES = Names()


# fmt: off
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False,
              **options: Unpack[_DenseOptions]) -> Tensor: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True],
              **options: Unpack[_DenseOptions]) -> tuple[Tensor, Tensor]: ...
# fmt: on
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in memory linear in the sequence length.

    The steps are: scale, softcap, add the bias, hide, softmax, dropout, multiply by `v`. A query
    that sees no key gets zeros.

    Args:
        q: (B, H, L, D).
        k: (B, Hk, S, D), where Hk divides H.
        v: (B, Hk, S, Dv).
        mask: bool, True where visible; broadcasts to (B, H, L, S).
        bias: float, differentiable; broadcasts to (B, H, L, S).
        causal: hides later keys, with the last query aligned to the last key.
        window: how many keys a query sees (left, right) of that diagonal; None is no limit.
        scale: 1 / sqrt(D) by default.
        dropout_p: the probability of dropping a weight.
        softcap: c, for c * tanh(score / c).
        sinks: (H,), one more logit per head in the denominator; differentiable.
        return_lse: also return the log of the denominator, (B, H, L), differentiable.

    Returns:
        (B, H, L, Dv), stored in the same order as `q`.
    """
    band = lower_band(causal, window)
    return attend(q, k, v, mask, bias, band, scale, dropout_p, softcap, sinks, return_lse, _NAMES)


# fmt: off
@overload
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
                     max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[False] = False,
                     **options: Unpack[_Options]) -> Tensor: ...
@overload
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
                     max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[True],
                     **options: Unpack[_Options]) -> tuple[Tensor, Tensor]: ...
# fmt: on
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
    window: Window | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over sequences laid end to end, with no padding.

    Args:
        q: (Tq, H, D).
        k: (Tk, Hk, D).
        v: (Tk, Hk, Dv).
        cu_seqlens_q: int32, B + 1 offsets into `q`. Tokens outside every sequence get zeros.
        cu_seqlens_k: the same for `k` and `v`.
        max_seqlen_q: the longest sequence of queries. It guides tiling and never changes results.
        max_seqlen_k: the same for keys.

    Returns:
        (Tq, H, Dv), and with `return_lse` also (H, Tq).
    """
    q, k, v = _check_inputs(q, k, v, 3, _NAMES)
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_device(name, offsets, "q", q)
        if offsets.dtype != torch.int32 or offsets.dim() != 1 or offsets.shape[0] == 0:
            raise ArgumentError(
                f"{name} must hold batch + 1 int32 offsets, "
                f"not {offsets.dtype} of shape {tuple(offsets.shape)}"
            )
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ArgumentError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} offsets, "
            f"but cu_seqlens_k has {len(cu_seqlens_k)}"
        )
    call = AttentionCall(
        q, k, v, None, None, _lower_sinks(sinks, q),
        cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(),
        _lower_hint("max_seqlen_q", max_seqlen_q), _lower_hint("max_seqlen_k", max_seqlen_k),
        *lower_band(causal, window), _lower_scale(scale, q), _lower_softcap(softcap),
        bool(return_lse) or sinks is not None, *lower_dropout(dropout_p, q),
    )  # fmt: skip
    return _run(call, return_lse)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    band: Band,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    names: Names,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` with any band, for the adapters built on it."""
    q, k, v = _check_inputs(q, k, v, 4, names)
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    if mask is not None:
        check_device(names.mask, mask, names.q, q)
        if mask.dtype != torch.bool:
            raise ArgumentError(f"mask must be bool, not {mask.dtype}; pass floats as bias")
        check_broadcasts(names.mask, mask, (batch, heads, queries, keys))
    if bias is not None:
        check_float(names.bias, bias)
        check_device(names.bias, bias, names.q, q)
        check_broadcasts(names.bias, bias, (batch, heads, queries, keys))
        if bias.dtype == torch.float64 and q.dtype != torch.float64:
            bias = bias.float()
    call = AttentionCall(
        q, k, v, mask, bias, _lower_sinks(sinks, q), None, None, queries, keys, *band,
        _lower_scale(scale, q), _lower_softcap(softcap), bool(return_lse) or sinks is not None,
        *lower_dropout(dropout_p, q),
    )  # fmt: skip
    return _run(call, return_lse)


def _run(call: AttentionCall, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    backend = choose(call, empty=call.q.numel() == 0 or call.v.numel() == 0)
    if backend == REFERENCE:
        check_offsets(call)
        out, lse = reference.attention(call)
        return (out, lse) if return_lse else out
    out, stats = ATTENTION(backend, call)
    return (out, stats[LSE_PLANE]) if return_lse else out


def _check_inputs(
    q: Tensor, k: Tensor, v: Tensor, rank: int, names: Names
) -> tuple[Tensor, Tensor, Tensor]:
    check_float(names.q, q)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast.for_matmul(q), autocast.for_matmul(k), autocast.for_matmul(v)
    check_alike(names.k, k, names.q, q)
    check_alike(names.v, v, names.q, q)
    shapes = q.shape, k.shape, v.shape
    if problem := _shape_problem(*shapes, rank):
        found = (f"{name} {tuple(shape)}" for name, shape in zip(names, shapes, strict=False))
        raise ArgumentError(
            f"{problem.format(**names._asdict())}; the shapes are {', '.join(found)}"
        )
    length_axis = 2 if rank == 4 else 0
    check_length(names.q, shapes[0][length_axis])
    check_length(names.k, shapes[1][length_axis])
    return q, k, v


def _shape_problem(q: torch.Size, k: torch.Size, v: torch.Size, rank: int) -> str | None:
    if not len(q) == len(k) == len(v) == rank:
        layout = "(batch, heads, length, size)" if rank == 4 else "(tokens, heads, size)"
        return "{q}, {k} and {v} must be " + layout
    length_axis = 2 if rank == 4 else 0
    if k[length_axis] != v[length_axis]:
        return "{k} and {v} must have the same length"
    if rank == 4 and not q[0] == k[0] == v[0]:
        return "{q}, {k} and {v} must have the same batch size"
    if k[1] != v[1]:
        return "{k} and {v} must have the same number of heads"
    if q[1] != k[1] and (k[1] == 0 or q[1] % k[1] != 0):
        return "the heads of {k} must divide those of {q}"
    if q[-1] != k[-1]:
        return "{q} and {k} must have the same head size"
    return None


def _lower_hint(name: str, longest: int) -> int:
    if longest < 0:
        raise ArgumentError(f"{name} must not be negative, but is {longest}")
    check_length(name, longest)
    return longest if isinstance(longest, int | torch.SymInt) else int(longest)


def _lower_scale(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[-1] or 1) if scale is None else float(scale)


def _lower_softcap(softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    if not 0 < softcap < math.inf:
        raise ArgumentError(f"softcap must be positive and finite, or None, not {softcap}")
    return float(softcap)


def _lower_sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    check_float("sinks", sinks)
    check_device("sinks", sinks, "q", q)
    if sinks.shape != (q.shape[1],):
        raise ArgumentError(f"sinks must have shape ({q.shape[1]},), not {tuple(sinks.shape)}")
    return sinks.to(torch.promote_types(q.dtype, torch.float32)).contiguous()
