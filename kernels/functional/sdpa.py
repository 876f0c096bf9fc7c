"""torch's `scaled_dot_product_attention`, as an adapter on `attention`."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing

from fusedformer.kernels.backends import torch_ops
from fusedformer.kernels.backends.dispatch import stays_with_torch
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.masking import (
    CAUSAL_FROM_END,
    CAUSAL_FROM_START,
    EVERYTHING,
    Band,
    merge_batch_axes,
)
from fusedformer.kernels.backends.torch_private import any_autocast
from fusedformer.kernels.functional.attention import Names, attend
from fusedformer.kernels.ops.checks import check_broadcasts, check_float, check_tensor
from fusedformer.kernels.ops.shortcut import with_shortcut

_NAMES = Names("query", "key", "value", "attn_mask", "attn_mask")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    As in torch, `is_causal` aligns the first query with the first key. It may be combined with
    `attn_mask`, and then both apply.
    """
    return _attend((dropout_p, is_causal, scale, enable_gqa), query, key, value, attn_mask)


@with_shortcut
def _attend(
    options: tuple, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
) -> Tensor:
    dropout_p, is_causal, scale, enable_gqa = options
    usual = type(query) is type(key) is type(value) is Tensor and not (
        query.is_nested or key.is_nested or value.is_nested or is_tracing()
    )
    if not usual and stays_with_torch("attention", query, key, value):
        return torch_ops.original("scaled_dot_product_attention")(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    band = CAUSAL_FROM_START if is_causal else EVERYTHING
    if attn_mask is not None and _is_causal_bias(attn_mask):
        band, attn_mask = _lower_causal_bias(attn_mask, query, key, is_causal), None

    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask)
    q, k, v = query.shape, key.shape, value.shape
    batch_shape = None
    if not (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    ):
        query, key, value, batch_shape = _to_four_axes(query, key, value, enable_gqa)
        if attn_mask is not None:
            shape = (*batch_shape, query.shape[2], key.shape[2])
            check_broadcasts("attn_mask", attn_mask, shape)
            attn_mask = merge_batch_axes(attn_mask, shape)

    mask = bias = None
    if attn_mask is None or attn_mask.dtype == torch.bool:
        mask = attn_mask
    elif attn_mask.dtype in (torch.float32, query.dtype) or any_autocast():
        bias = attn_mask
    else:
        raise ArgumentError(
            f"attn_mask must be bool, float32 or {query.dtype} like query, not {attn_mask.dtype}"
        )
    # Callers take views of the output, so it is stored as torch stores it. On the CPU, that is
    # contiguously wherever its fused kernel declines.
    contiguous = (
        query.is_cpu
        and not query.is_contiguous()
        and bool(
            dropout_p
            or batch_shape is not None
            or q[3] != v[3]
            or not query.stride()[3] == key.stride()[3] == value.stride()[3] == 1
            or (
                attn_mask is not None and (attn_mask.requires_grad or attn_mask.dim() not in (2, 4))
            )
        )
    )
    lowered = (band, scale, dropout_p, None, None, False, _NAMES)
    out = attend(query, key, value, mask, bias, *lowered, contiguous_out=contiguous)
    assert isinstance(out, Tensor)
    return out if batch_shape is None else out.reshape(*batch_shape, *out.shape[2:])


def _is_causal_bias(mask: Tensor) -> bool:
    if type(mask) is Tensor:
        return False
    # Importing that module takes a second, and whoever holds such a mask has done it already.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _lower_causal_bias(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> Band:
    if is_causal:
        raise ArgumentError("is_causal cannot be combined with a CausalBias as attn_mask")
    lengths = (query.shape[-2], key.shape[-2])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ArgumentError(
            f"attn_mask is for lengths {bias.seq_len_q, bias.seq_len_kv}, not {lengths}"
        )
    return CAUSAL_FROM_END if bias.variant.name == "LOWER_RIGHT" else CAUSAL_FROM_START


def _to_four_axes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Broadcasts and merges the batch axes. Also returns them as the output must have them."""
    tensors = (query, key, value)
    for name, tensor in zip(_NAMES, tensors, strict=False):
        check_float(name, tensor)
        if tensor.dim() < 2 + enable_gqa:
            raise ArgumentError(f"{name} needs {2 + enable_gqa} axes or more, not {tensor.dim()}")
    rank = max(tensor.dim() for tensor in tensors)
    query, key, value = (x[(None,) * (max(rank, 4) - x.dim())] for x in tensors)

    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if enable_gqa:
        if not key_heads or not value_heads or heads % key_heads or heads % value_heads:
            raise ArgumentError(
                f"the {key_heads} heads of key and {value_heads} of value "
                f"must divide the {heads} of query"
            )
        kv_heads = math.lcm(key_heads, value_heads)
        if key_heads != value_heads:
            key = key.repeat_interleave(kv_heads // key_heads, dim=-3)
            value = value.repeat_interleave(kv_heads // value_heads, dim=-3)
    else:
        (heads,) = _broadcast((heads,), (key_heads,), (value_heads,))
        kv_heads = 1 if key_heads == value_heads == 1 else heads
    batch = _broadcast(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def merged(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, *x.shape[-2:]).flatten(0, -4)

    batch_shape = (*batch, heads)[len(batch) + 3 - rank :]
    return merged(query, heads), merged(key, kv_heads), merged(value, kv_heads), batch_shape


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = []
    for sizes in zip(*shapes, strict=True):
        wide = [size for size in sizes if size != 1] or [1]
        if any(size != wide[0] for size in wide):
            raise ArgumentError(
                f"query, key and value have sizes {sizes} on a batch or head axis, which do not "
                "broadcast; grouped heads need enable_gqa=True"
            )
        result.append(wide[0])
    return tuple(result)
