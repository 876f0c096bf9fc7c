"""The paper's Table 1: self-attention, recurrent and convolutional layers, forward."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.benchmarks.fitting import fit_exponents
from fusedformer.benchmarks.scaling import sweep
from fusedformer.benchmarks.timing import Session, Work

KERNEL_WIDTH = 3
_HEAD_SIZE = 64
Layer = Callable[[Tensor], Tensor]


def _self_attention(d: int, like: Tensor) -> Layer:
    """Without its projections, as the table counts it."""

    def layer(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
        return ff.attention(heads, heads, heads)

    return layer


def _recurrent(d: int, like: Tensor) -> Layer:
    """A tanh RNN, written out so that its steps show in the graph on every device."""
    incoming, feedback = nn.Linear(d, d).to(like), nn.Linear(d, d, bias=False).to(like)

    def layer(x: Tensor) -> Tensor:
        states = [x.new_zeros(len(x), d)]
        for step in incoming(x).unbind(1):
            states.append(torch.addmm(step, states[-1], feedback.weight.T).tanh_())
        return torch.stack(states[1:], 1)

    return layer


def _convolutional(d: int, like: Tensor) -> Layer:
    convolution = nn.Conv1d(d, d, KERNEL_WIDTH, padding="same").to(like)
    return lambda x: convolution(x.mT)


# Each with its predicted cost, and the length at which attention's 4n²d operations reach it.
LAYERS: dict[str, tuple[Callable[[int, Tensor], Layer], str, float | None]] = {
    "self-attention": (_self_attention, "n²d", None),
    "recurrent": (_recurrent, "nd²", 1.0),
    "convolutional": (_convolutional, "knd²", KERNEL_WIDTH / 2),
}


def sequential_operations(out: Tensor) -> int:
    """The longest chain of operations in the graph that produced `out`."""
    depth, frontier = 0, {out.grad_fn}
    while frontier := {
        parent for node in frontier if node for parent, _ in node.next_functions if parent
    }:
        depth += 1
    return depth


def crossing(lengths: list[int], ratios: list[float]) -> float | None:
    """Where a ratio last rises through 1, interpolated on log scales."""
    found = None
    for (short, before), (long, after) in pairwise(zip(lengths, ratios, strict=True)):
        if before < 1 <= after:
            found = float(short * (long / short) ** (np.log(before) / np.log(before / after)))
    return found


def run(session: Session) -> dict[str, Any]:
    lengths = [64, 256, 1024] if session.quick else [64, 128, 256, 512, 1024, 2048, 4096]
    widths = [128, 256] if session.quick else [128, 256, 512]
    batch, dtype = (64, torch.bfloat16) if session.on_gpu else (8, torch.float32)

    def inputs(n: int, d: int) -> Tensor:
        return torch.randn(batch, n, d, dtype=dtype, device=session.device)

    results: dict[str, Any] = {}
    for name, (make, predicted, _) in LAYERS.items():
        layers = {d: make(d, inputs(1, d)) for d in widths}
        works: dict[tuple[int, int], Work] = {
            (n, d): partial(torch.no_grad()(layers[d]), inputs(n, d))
            for n in lengths
            for d in widths
        }
        points = sweep(works, session)
        steps = [
            {
                "n": n,
                "operations": sequential_operations(
                    layers[widths[0]](inputs(n, widths[0]).requires_grad_())
                ),
            }
            for n in lengths[:3]
        ]
        fit = fit_exponents(points, "seconds", "n", "d")
        results[name] = {"predicted": predicted, "points": points, "fit": fit, "sequential": steps}

    for name, (_, _, per_width) in LAYERS.items():
        if per_width is None:
            continue
        pairs = list(zip(results["self-attention"]["points"], results[name]["points"], strict=True))
        results[name]["crossings"] = [
            {
                "d": d,
                "predicted": per_width * d,
                "measured": crossing(
                    lengths, [a["seconds"] / b["seconds"] for a, b in pairs if a["d"] == d]
                ),
            }
            for d in widths
        ]
    return results
