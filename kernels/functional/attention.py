"""`attention` and `varlen_attention`."""

import math
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.masking import Band, Window, lower_band
from fusedformer.kernels.backends.torch_private import any_autocast
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.scalars import lower_dropout, lower_softcap, number
from fusedformer.kernels.ops.attention import ATTENTION, LSE_PLANE
from fusedformer.kernels.ops.checks import check_float, check_tensor
from fusedformer.kernels.ops.shortcut import with_shortcut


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
    alibi_slopes: Tensor | None


class _DenseOptions(_Options, total=False):
    mask: Tensor | None
    bias: Tensor | None
    key_lengths: Tensor | None
    block_table: Tensor | None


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
    alibi_slopes: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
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
        alibi_slopes: (H,) or (B, H); adds -slope * |key - query|, measured from causal's diagonal.
        key_lengths: (B,) int32. Later keys are never read, and the diagonal meets each row's end.
        block_table: (B, blocks) int32, each row's pages in order. `k` and `v` are then
            (pages, Hk, page size, D), and S is blocks times the page size.

    Returns:
        (B, H, L, Dv), stored in the same order as `q`.
    """
    band = lower_band(causal, window)
    options = (band, scale, dropout_p, softcap, sinks, return_lse, _NAMES)
    return attend(q, k, v, mask, bias, *options, alibi_slopes, key_lengths, block_table)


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
    alibi_slopes: Tensor | None = None,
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
    q, k, v = _cast(q, k, v)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    call = AttentionCall(
        q,
        k,
        v,
        None,
        None,
        _per_head("sinks", sinks, q),
        cu_seqlens_q,
        cu_seqlens_k,
        _lower_hint(max_seqlen_q),
        _lower_hint(max_seqlen_k),
        *lower_band(causal, window),
        _lower_scale(scale, q.shape),
        lower_softcap(softcap),
        bool(return_lse) or sinks is not None,
        *lower_dropout(dropout_p, q),
        _per_head("alibi_slopes", alibi_slopes, q),
    )
    out, stats = ATTENTION(call)
    return (out, stats[LSE_PLANE]) if return_lse else out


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
    alibi_slopes: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    contiguous_out: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` with any band, for the adapters built on it."""
    options = (band, scale, dropout_p, softcap, return_lse, names, contiguous_out)
    if sinks is alibi_slopes is key_lengths is block_table is None:
        return _attend_plainly(options, q, k, v, mask, bias)
    return _attend(options, q, k, v, mask, bias, sinks, alibi_slopes, key_lengths, block_table)


def _attend(
    options: tuple,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    band, scale, dropout_p, softcap, return_lse, names, contiguous_out = options
    left, right, align_end = band
    try:
        q, k, v = _cast(q, k, v)
        q_shape, k_shape = q.shape, k.shape
        # The op refuses other shapes.
        queries, keys = (q_shape[2], k_shape[2]) if len(q_shape) == len(k_shape) == 4 else (0, 0)
        if isinstance(block_table, Tensor) and block_table.dim() == 2:
            keys *= block_table.shape[1]
        call = AttentionCall(
            q,
            k,
            v,
            mask,
            None if bias is None else autocast.no_wider_than(bias, q),
            None if sinks is None else _per_head("sinks", sinks, q),
            None,
            None,
            queries,
            keys,
            left,
            right,
            align_end,
            _lower_scale(scale, q_shape),
            0.0 if softcap is None else lower_softcap(softcap),
            bool(return_lse) or sinks is not None,
            *lower_dropout(dropout_p, q),
            None if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, q),
            key_lengths,
            block_table,
            contiguous_out,
        )
        out, stats = ATTENTION(call)
    except ArgumentError as error:
        raise error.renamed(**names._asdict()) from None
    return (out, stats[LSE_PLANE]) if return_lse else out


# Lengths and pages are checked by value, so calls with those go the whole way.
_attend_plainly = with_shortcut(_attend)


def _cast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if type(q) is not Tensor or type(k) is not Tensor or q.is_nested or k.is_nested:
        check_tensor("q", q)
        check_tensor("k", k)
    if any_autocast():
        return autocast.for_matmul(q), autocast.for_matmul(k), autocast.for_matmul(v)
    return q, k, v


def _lower_hint(longest: int) -> int:
    return longest if isinstance(longest, int | torch.SymInt) else int(longest)


def _lower_scale(scale: float | None, shape: torch.Size) -> float:
    if scale is not None:
        return number("scale", scale)
    return 1 / math.sqrt((shape and shape[-1]) or 1)


def _per_head(name: str, x: Tensor | None, q: Tensor) -> Tensor | None:
    if x is None:
        return None
    check_float(name, x)
    return x.to(torch.promote_types(q.dtype, torch.float32))
