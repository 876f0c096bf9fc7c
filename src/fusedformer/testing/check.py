"""A small set of calls that holds a backend to the tolerance rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.testing.accuracy import compare

Leaf = Callable[..., Tensor]


def _qkv(
    leaf: Leaf, queries: int, keys: int, dim: int = 64, kv_heads: int = 2
) -> dict[str, Tensor]:
    return {
        "q": leaf(1, 2, queries, dim),
        "k": leaf(1, kv_heads, keys, dim),
        "v": leaf(1, kv_heads, keys, dim),
    }


def _packed(leaf: Leaf) -> dict[str, Any]:
    offsets = torch.tensor([0, 13, 13, 40, 47], dtype=torch.int32)
    arguments: dict[str, Any] = {name: leaf(47, 2, 64) for name in "qkv"}
    return arguments | {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": 27,
        "max_seqlen_k": 27,
    }


def _norm(leaf: Leaf, width: int) -> dict[str, Tensor]:
    return {
        "x": leaf(9, width),
        "residual": leaf(9, width),
        "weight": leaf(width),
        "bias": leaf(width),
    }


CASES: dict[str, tuple[str, Callable[[Leaf], dict[str, Any]]]] = {
    "attention, causal": ("attention", lambda leaf: _qkv(leaf, 300, 300) | {"causal": True}),
    # Some releases of ptxas miscompile Hopper's products at this size.
    "attention, head size 32": ("attention", lambda leaf: _qkv(leaf, 200, 200, 32)),
    "attention, all options": (
        "attention",
        lambda leaf: (
            _qkv(leaf, 70, 160, 128, 1)
            | {
                "mask": torch.rand(70, 160) < 0.8,
                "bias": leaf(2, 1, 160),
                "sinks": leaf(2),
                "window": (90, 20),
            }
            | {"dropout_p": 0.1, "softcap": 9.0, "return_lse": True}
        ),
    ),
    "attention, decoding": ("attention", lambda leaf: _qkv(leaf, 1, 1100, kv_heads=1)),
    "attention, packed": (
        "varlen_attention",
        lambda leaf: _packed(leaf) | {"causal": True, "dropout_p": 0.1},
    ),
    "softmax": (
        "masked_softmax",
        lambda leaf: {"x": leaf(3, 9, 200), "mask": torch.rand(200) < 0.8, "dropout_p": 0.1},
    ),
    "softmax, wide": ("masked_softmax", lambda leaf: {"x": leaf(2, 20001), "causal": True}),
    "layer norm": (
        "add_layer_norm",
        lambda leaf: _norm(leaf, 768) | {"dropout_p": 0.1, "return_sum": True},
    ),
    "layer norm, wide": ("add_layer_norm", lambda leaf: _norm(leaf, 20001)),
}


def available_backends() -> tuple[dict[str, torch.device], dict[str, str]]:
    """The backends that can run here, each with its device, and why the others cannot."""
    found, missing = {}, {}
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, device in (("cpu", torch.device("cpu")), ("triton", gpu), ("cuda", gpu)):
        with ff.use_backend(name):
            explanation = ff.explain(ff.masked_softmax, torch.zeros(1, device=device))
        if explanation.backend == name:
            found[name] = device
        else:
            missing[name] = explanation.declined[name]
    return found, missing


def run_check(case: str, backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The share of the tolerance that was used, "declined", or a text that starts with "FAIL"."""
    op, arguments = CASES[case]
    torch.manual_seed(0)
    # Whatever goes wrong belongs in the table, and the other checks must still run.
    try:
        with device, ff.use_backend(backend):
            verdicts = compare(
                op, arguments(lambda *shape: torch.randn(shape).to(dtype).requires_grad_())
            )
    except ff.BackendError:
        return "declined"
    except Exception as error:
        return f"FAIL: {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    name, worst = max(verdicts.items(), key=lambda item: item[1].share)
    return (
        f"ok {worst.share:.2f}" if worst.share <= 1 else f"FAIL: {name} errs by {worst.error:.1e}"
    )
