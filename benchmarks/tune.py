"""Searches for the Triton tilings that are fastest on this GPU."""

import json
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch
from triton.errors import TritonError

import fusedformer as ff
from fusedformer.benchmarks.race import WRONG
from fusedformer.benchmarks.timing import Session, Work, interleaved
from fusedformer.benchmarks.workload import relative_error
from fusedformer.kernels.backends.triton import tuning
from fusedformer.kernels.backends.triton.launch import chip_of, forget_plans
from fusedformer.kernels.backends.triton.tuning import Tiling
from fusedformer.transformer.files import write_bytes

# The batch, heads and length that are timed.
SHAPE = (4, 16, 2048)
# A change must win by this much, to be more than noise.
_WORTHWHILE = 0.98
_RANGES = {"rows": (16, 256), "keys": (32, 256), "warps": (4, 8), "stages": (1, 5)}
# The commonest calls come first, and get most of a short time limit.
_KEYS = [
    (kernel, bits, width, kind)
    for bits, widths in ((16, (64, 128)), (16, (256,)), (32, (64, 128, 256)))
    for kind, width, kernel in product(("plain", "rich"), widths, ("forward", "keys", "queries"))
]


def neighbours(tiling: Tiling) -> Iterator[Tiling]:
    for name, (low, high) in _RANGES.items():
        value = getattr(tiling, name)
        for changed in (value + 1, value - 1) if name == "stages" else (value * 2, value // 2):
            if low <= changed <= high:
                yield tiling._replace(**{name: changed})


def _workload(kernel: str, bits: int, width: int, kind: str, device: torch.device) -> Work:
    batch, heads, length = SHAPE
    dtype = torch.bfloat16 if bits == 16 else torch.float32
    inputs = [
        torch.randn(batch, heads, length, width, dtype=dtype, device=device, requires_grad=True)
        for _ in range(3)
    ]
    bias = torch.randn(length, length, dtype=dtype, device=device) if kind == "rich" else None

    def forward() -> tuple[torch.Tensor]:
        with ff.use_backend("triton"):
            return (ff.attention(*inputs, bias=bias),)

    if kernel == "forward":
        return forward
    (out,) = forward()
    d_out = torch.randn_like(out)

    def backward() -> tuple[torch.Tensor, ...]:
        # The queries' kernel runs only in deterministic mode.
        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(kernel == "queries")
        try:
            return torch.autograd.grad(out, inputs, d_out, retain_graph=True)
        finally:
            torch.use_deterministic_algorithms(before)

    return backward


def _climb(
    work: Work, tilings: dict[str, list[int]], key: str, session: Session, deadline: float
) -> None:
    """Moves tilings[key], which the launchers read, to ever faster neighbours."""

    def seconds_with(tiling: Tiling) -> float:
        tilings[key] = list(tiling)
        forget_plans()
        try:
            right = relative_error(work(), expected) < WRONG  # type: ignore[arg-type]
        except (TritonError, RuntimeError):
            return np.inf
        return (
            float(np.median(interleaved({key: work}, session, 0.05, 3)[key])) if right else np.inf
        )

    best, expected = Tiling(*tilings[key]), [x.detach().double() for x in work()]  # type: ignore[attr-defined]
    times, waiting = {best: seconds_with(best)}, list(neighbours(best))
    while waiting and time.monotonic() < deadline:
        candidate = waiting.pop(0)
        times[candidate] = seconds_with(candidate)
        if times[candidate] < _WORTHWHILE * times[best]:
            best = candidate
            waiting = [tiling for tiling in neighbours(best) if tiling not in times]
    tilings[key] = list(best)
    forget_plans()


def tune(session: Session, seconds: float, path: Path) -> Iterator[tuple[str, list[int]]]:
    """Yields each key with its best tiling, after writing the whole table to `path`."""
    end, table = time.monotonic() + seconds, tuning.table()
    tilings = table.setdefault(chip_of(session.device).name, {})
    for index, facts in enumerate(_KEYS):
        now, key = time.monotonic(), tuning.format_key(*facts)
        if now >= end:
            return
        tilings.setdefault(key, table["any"][key])
        _climb(
            _workload(*facts, session.device),
            tilings,
            key,
            session,
            now + (end - now) / min(8, len(_KEYS) - index),
        )
        chips = (
            f'  "{chip}": {{\n'
            + ",\n".join(f'    "{name}": {json.dumps(found[name])}' for name in sorted(found))
            + "\n  }"
            for chip, found in table.items()
        )
        write_bytes(path, ("{\n" + ",\n".join(chips) + "\n}\n").encode())
        yield key, tilings[key]
