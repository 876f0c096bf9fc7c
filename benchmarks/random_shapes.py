"""Shapes that nothing was tuned to, most of them small, beside torch's own fused ops."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.race import WRONG
from fusedformer.benchmarks.timing import Session, interleaved
from fusedformer.benchmarks.workload import relative_error, with_backward

_SHAPES, _QUICK_SHAPES = 120, 6
# A label, the tensors that get gradients, and all the arguments.
Draw = tuple[str, list[Tensor], tuple]


def _size(draw: random.Random, low: int, high: int) -> int:
    """Every doubling is as likely as any other."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _norm(draw: random.Random, tensor: Callable[..., Tensor]) -> Draw:
    rows, width = _size(draw, 1, 4096), _size(draw, 32, 4096)
    x, weight, bias = tensor(rows, width), tensor(width), tensor(width)
    return f"{rows} x {width}", [x, weight, bias], (x, (width,), weight, bias)


def _attention(draw: random.Random, tensor: Callable[..., Tensor]) -> Draw:
    batch, heads, keys = _size(draw, 1, 8), _size(draw, 1, 16), _size(draw, 4, 1024)
    queries, dim = draw.choice([1, keys, keys]), draw.choice([16, 32, 40, 64, 80, 128])
    kind = draw.choice(["dense", "causal", "padding"] if queries > 1 else ["dense", "padding"])
    q, k, v = (tensor(batch, heads, length, dim) for length in (queries, keys, keys))
    lengths = torch.tensor([draw.randint(keys // 2, keys) for _ in range(batch)])
    padding = (torch.arange(keys) < lengths.view(-1, 1, 1, 1)).to(q.device)
    arguments = (q, k, v, padding if kind == "padding" else None, 0.0, kind == "causal")
    return f"{batch} x {heads} x {queries} x {keys} x {dim}, {kind}", [q, k, v], arguments


_OPS = {"layer_norm": _norm, "scaled_dot_product_attention": _attention}


def _race(name: str, seed: int, session: Session) -> dict[str, Any]:
    backward = seed % 2 == 1

    def tensor(*shape: int) -> Tensor:
        return torch.randn(shape, device=session.device, requires_grad=backward)

    label, leaves, arguments = _OPS[name](random.Random(seed), tensor)
    d_out = torch.randn_like(leaves[0]) if backward else None
    ours, theirs = (
        with_backward(partial(getattr(module, name), *arguments), leaves, d_out)
        for module in (ff, F)
    )
    with ff.use_backend("triton" if session.on_gpu else "cpu"):
        if not relative_error(ours(), theirs()) < WRONG:  # type: ignore[arg-type]
            raise RuntimeError(f"{name} differs from torch's on {label}")
        times = interleaved({"ours": ours, "torch": theirs}, session, 0.08, 5)
    medians = {side: float(np.median(samples)) for side, samples in times.items()}
    return {"shape": label + ("" if backward else ", forward"), **medians}


def run(session: Session) -> dict[str, Any]:
    """Every other shape has a backward pass."""
    seeds = range(_QUICK_SHAPES if session.quick else _SHAPES)
    return {name: [_race(name, seed, session) for seed in seeds] for name in _OPS}
