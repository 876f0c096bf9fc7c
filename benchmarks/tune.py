"""Searches for the Triton tilings that are fastest on this GPU."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from multiprocessing import get_context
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

# The kernel, the dtype's bits, the head size and the kind of call.
type Facts = tuple[str, int, int, str]

# The batch, heads and length that are timed.
SHAPE = (4, 16, 2048)
# A change must win by this much, to be more than noise.
_WORTHWHILE = 0.98
_RANGES = {"rows": (16, 256), "keys": (32, 256), "warps": (4, 8), "stages": (1, 5)}
# A tiling has at most this many neighbours, and each compiler takes a CUDA context's memory.
_MOST_COMPILERS = 8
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


def _workload(facts: Facts, shape: tuple[int, ...], device: torch.device) -> Work:
    (kernel, bits, width, kind), (batch, heads, length) = facts, shape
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


def _compile(facts: Facts, shape: tuple[int, ...], tiling: Tiling, device: torch.device) -> None:
    """In another process, for Triton's cache on disk. Whoever times the tiling meets its errors."""
    tilings = tuning.table().setdefault(chip_of(device).name, {})
    tilings[tuning.format_key(*facts)] = list(tiling)
    forget_plans()
    with suppress(TritonError, RuntimeError):
        _workload(facts, shape, device)()
        Session(device, quick=True).wait()


def _climb(
    facts: Facts, tilings: dict[str, list[int]], session: Session, pool: Executor, deadline: float
) -> None:
    """Moves a tiling, which the launchers read, to ever faster neighbours."""

    def compile_side_by_side(candidates: list[Tiling]) -> None:
        for job in [pool.submit(_compile, facts, SHAPE, x, session.device) for x in candidates]:
            job.result()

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

    key = tuning.format_key(*facts)
    best = Tiling(*tilings[key])
    untried = [best, *neighbours(best)]
    compile_side_by_side(untried)
    work = _workload(facts, SHAPE, session.device)
    expected = [x.detach().double() for x in work()]  # type: ignore[attr-defined]
    times: dict[Tiling, float] = {}
    while True:
        times |= {tiling: seconds_with(tiling) for tiling in untried}
        fastest = min(times, key=times.__getitem__)
        if not times[fastest] < _WORTHWHILE * times[best]:
            break
        best = fastest
        if time.monotonic() >= deadline:
            break
        untried = [tiling for tiling in neighbours(best) if tiling not in times]
        compile_side_by_side(untried)
    tilings[key] = list(best)
    forget_plans()


def tune(session: Session, seconds: float, path: Path) -> Iterator[tuple[str, list[int]]]:
    """Yields each key with its best tiling, after writing the whole table to `path`."""
    end, table = time.monotonic() + seconds, tuning.table()
    tilings = table.setdefault(chip_of(session.device).name, {})
    compilers = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    with ProcessPoolExecutor(compilers, get_context("spawn")) as pool:
        for index, facts in enumerate(_KEYS):
            now, key = time.monotonic(), tuning.format_key(*facts)
            if now >= end:
                return
            tilings.setdefault(key, table["any"][key])
            _climb(facts, tilings, session, pool, now + (end - now) / min(8, len(_KEYS) - index))
            _write_table(table, path)
            yield key, tilings[key]


def _write_table(table: dict[str, dict[str, list[int]]], path: Path) -> None:
    chips = (
        f'  "{chip}": {{\n'
        + ",\n".join(f'    "{name}": {json.dumps(found[name])}' for name in sorted(found))
        + "\n  }"
        for chip, found in table.items()
    )
    write_bytes(path, ("{\n" + ",\n".join(chips) + "\n}\n").encode())
