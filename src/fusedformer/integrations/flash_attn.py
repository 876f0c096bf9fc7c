"""flash-attn 2's functions, with its signatures, layouts and defaults, as adapters on `attention`.

Tensors are (batch, length, heads, size), or (tokens, heads, size) when packed. `window_size` is
(left, right) with -1 for no limit, and a `softcap` of 0 is none. fp32 is taken too.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.functional.attention import attention, varlen_attention
from fusedformer.kernels.functional.rotary import rotary

WindowSize = tuple[int, int]


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
    }


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"fusedformer.flash_attn does not implement {name}")


def _check_determinism(deterministic: bool, q: Tensor) -> None:
    """The CPU kernels always repeat. A GPU's follow torch's switch."""
    if deterministic and not q.is_cpu and not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError(
            "on a GPU, deterministic=True also needs torch.use_deterministic_algorithms(True)"
        )


def _heads_first(**tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        if x.dim() != 4:
            raise ArgumentError(
                f"{name} must be (batch, length, heads, size), not {tuple(x.shape)}"
            )
    return [x.transpose(1, 2) for x in tensors.values()]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    _refuse(return_attn_probs=return_attn_probs)
    _check_determinism(deterministic, q)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _heads_first(q=q, k=k, v=v)
    return attention(q, k, v, dropout_p=dropout_p, **options).transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    _refuse(return_attn_probs=return_attn_probs, block_table=block_table)
    _check_determinism(deterministic, q)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return varlen_attention(q, k, v, *sequences, dropout_p=dropout_p, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`qkv` is (batch, length, 3, heads, size). The rest is as in `flash_attn_func`."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`kv` is (batch, length, 2, heads, size). The rest is as in `flash_attn_func`."""
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    """`qkv` is (tokens, 3, heads, size). The rest is as in `flash_attn_varlen_func`."""
    q, k, v = qkv.unbind(1)
    sequences = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *sequences, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`kv` is (tokens, 2, heads, size). The rest is as in `flash_attn_varlen_func`."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to the caches in place, at `cache_seqlens`, and attends over the result.

    `num_splits` is only a hint about speed, and the kernels choose their own. No gradients flow.
    """
    _refuse(cache_leftpad=cache_leftpad)
    if cache_batch_idx is not None and block_table is not None:
        raise ArgumentError("cache_batch_idx cannot be combined with block_table")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ArgumentError("k goes with v, and rotary_cos with rotary_sin")
    batch = len(q)
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    # A row of the cache is a page of its own.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if k is not None and v is not None:
        if cache_seqlens is None:
            raise ArgumentError("k and v need cache_seqlens, which says where they go")
        steps = torch.arange(max(q.shape[1], k.shape[1]), device=q.device)
        places = cache_seqlens[:, None] + steps[: k.shape[1]]
        if rotary_cos is not None and rotary_sin is not None:
            # Without a diagonal, flash-attn puts every query at the first new position.
            ordered = causal or max(window_size) >= 0
            query_places = cache_seqlens[:, None] + steps[: q.shape[1] if ordered else 1]
            q, k = (
                rotary(
                    x, rotary_cos[at, None], rotary_sin[at, None], interleaved=rotary_interleaved
                )
                for x, at in ((q, query_places), (k, places))
            )
        slots = _slots(places, table, k_cache)
        k_cache[slots], v_cache[slots] = k, v
        cache_seqlens = cache_seqlens + k.shape[1]
    elif rotary_cos is not None:
        raise ArgumentError("rotary_cos and rotary_sin need new k and v")

    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"key_lengths": cache_seqlens, "block_table": table}
    q, k_cache, v_cache = _heads_first(q=q, k_cache=k_cache, v_cache=v_cache)
    if not return_softmax_lse:
        return attention(q, k_cache, v_cache, **options).transpose(1, 2)
    out, lse = attention(q, k_cache, v_cache, return_lse=True, **options)
    return out.transpose(1, 2), lse


def _slots(places: Tensor, table: Tensor | None, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The page and the slot of each new key. On the CPU, none is written if one is bad."""
    pages, size = cache.shape[:2]
    if table is None:
        table = torch.arange(pages, device=places.device)[:, None]
    if places.is_cpu and ((places < 0) | (places >= table.shape[1] * size)).any():
        raise ArgumentError(
            f"cache_seqlens leaves no room in rows of {table.shape[1] * size} slots"
        )
    found = table.gather(1, places // size)
    if places.is_cpu and ((found < 0) | (found >= pages)).any():
        raise ArgumentError(f"a new key would go to a page or row outside the {pages} of the cache")
    return found, places % size
