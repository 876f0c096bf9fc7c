"""A small set of calls that holds a backend to the tolerance rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.dispatch import use_backend
from fusedformer.kernels.backends.errors import BackendError
from fusedformer.kernels.backends.record import report
from fusedformer.kernels.functional.explain import explain
from fusedformer.kernels.functional.softmax import masked_softmax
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


def _cache(leaf: Leaf) -> dict[str, Any]:
    return {
        "q": leaf(2, 4, 3, 64),
        "k": leaf(2, 2, 200, 64),
        "v": leaf(2, 2, 200, 64),
        "key_lengths": torch.tensor([200, 77], dtype=torch.int32),
        "alibi_slopes": torch.rand(4) / 8,
        "causal": True,
    }


def _pages(leaf: Leaf) -> dict[str, Any]:
    """Without gradients, which pages do not have on any kernel."""
    shapes = {"q": (2, 4, 1, 64), "k": (12, 2, 32, 64), "v": (12, 2, 32, 64)}
    return {name: leaf(*shape).detach() for name, shape in shapes.items()} | {
        "block_table": torch.randperm(12, dtype=torch.int32).view(2, 6),
        "key_lengths": torch.tensor([190, 45], dtype=torch.int32),
    }


def _rotary(leaf: Leaf) -> dict[str, Tensor]:
    x, angles = leaf(2, 3, 20, 64), leaf(20, 24).detach()
    return {"x": x, "cos": angles.cos(), "sin": angles.sin()}


def _loss(leaf: Leaf) -> dict[str, Any]:
    return {
        "hidden": leaf(50, 16),
        "weight": leaf(1001, 16),
        "target": torch.randint(1001, (50,)).where(torch.rand(50) < 0.8, -100),
        "label_smoothing": 0.1,
    }


def _gating(leaf: Leaf) -> dict[str, Tensor]:
    return {"gate": leaf(9, 1000), "up": leaf(9, 1000)}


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
    "attention, cache and ALiBi": ("attention", _cache),
    "attention, pages": ("attention", _pages),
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
    "RMS norm": (
        "add_rms_norm",
        lambda leaf: {"x": leaf(9, 768), "residual": leaf(9, 768), "weight": leaf(768)},
    ),
    "rotary": ("rotary", _rotary),
    "SwiGLU": ("swiglu", _gating),
    "GeGLU": ("geglu", _gating),
    "linear": (
        "linear",
        lambda leaf: (
            {"input": leaf(70, 96), "weight": leaf(130, 96), "bias": leaf(130)}
            | {"activation": "gelu"}
        ),
    ),
    "cross-entropy": ("linear_cross_entropy", _loss),
}


def available_backends() -> tuple[dict[str, torch.device], dict[str, str]]:
    """The backends that can run here, each with its device, and why the others cannot."""
    found, missing = {}, {}
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, device in (("cpu", torch.device("cpu")), ("triton", gpu), ("cuda", gpu)):
        with use_backend(name):
            explanation = explain(masked_softmax, torch.zeros(1, device=device))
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
        with device, use_backend(backend), report() as found:
            verdicts = compare(
                op, arguments(lambda *shape: torch.randn(shape).to(dtype).requires_grad_())
            )
    except BackendError:
        return "declined"
    except Exception as error:
        return f"FAIL: {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    # An op that the backend lacks has gone to another, though it may have used this one for a part.
    if next(iter(found.calls))[1] != backend:
        return "declined"
    name, worst = max(verdicts.items(), key=lambda item: item[1].share)
    return (
        f"ok {worst.share:.2f}" if worst.share <= 1 else f"FAIL: {name} errs by {worst.error:.1e}"
    )
