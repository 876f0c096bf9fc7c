"""How attention's time and memory grow with the length n and the head size d."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.attention_peers import unfused
from fusedformer.benchmarks.fitting import fit_exponents
from fusedformer.benchmarks.timing import Session, Work, describe_failure, interleaved, peak_bytes
from fusedformer.benchmarks.workload import with_backward

WINDOW = 256


def _inputs(n: int, d: int, session: Session, grad: bool = False) -> list[Tensor]:
    heads, dtype = (64, torch.bfloat16) if session.on_gpu else (2, torch.float32)
    return [
        torch.randn(1, heads, n, d, dtype=dtype, device=session.device, requires_grad=grad)
        for _ in range(3)
    ]


def sweep(works: dict[tuple[int, int], Work], session: Session) -> list[dict[str, Any]]:
    """Times the work at each (n, d)."""
    for work in works.values():
        work()
    samples = interleaved(works, session, 0, 2 if session.quick else 5)
    return [
        {"n": n, "d": d, "seconds": float(np.median(times))} for (n, d), times in samples.items()
    ]


def _times(
    lengths: list[int], sizes: list[int], session: Session, **options: Any
) -> dict[str, Any]:
    works: dict[tuple[int, int], Work] = {
        (n, d): partial(ff.attention, *_inputs(n, d, session), **options)
        for n in lengths
        for d in sizes
    }
    points = sweep(works, session)
    return {
        "points": points,
        "fit": fit_exponents(points, "seconds", *("nd" if len(sizes) > 1 else "n")),
    }


def _memory(attend: Callable[..., Tensor], lengths: list[int], session: Session) -> dict[str, Any]:
    points: list[dict[str, Any]] = []
    for n in [lengths[0], *lengths]:
        try:
            inputs = _inputs(n, 64, session, grad=True)
            work = with_backward(partial(attend, *inputs), inputs, torch.ones_like(inputs[0]))
            points.append({"n": n, "d": 64, "bytes": max(peak_bytes(work, session), 1)})
        except (MemoryError, RuntimeError) as error:
            points.append({"n": n, "d": 64, "status": describe_failure(error)})
    # The first call also paid for whatever loads on first use.
    measured = [point for point in points[1:] if "bytes" in point]
    return {
        "points": points[1:],
        "fit": fit_exponents(measured, "bytes", "n") if len(measured) > 1 else {},
    }


def run(session: Session) -> dict[str, Any]:
    lengths = (
        [1000, 2000, 4000, 8000] if session.quick else [1000, 1400, 2000, 2800, 4000, 5600, 8000]
    )
    sizes = [64, 128, 256] if session.quick else [64, 96, 128, 192, 256]
    longer = [2048, 4096, 8192, 16384, 32768]
    return {
        "time": _times(lengths, sizes, session),
        "window time": _times(longer, [64], session, window=(WINDOW - 1, 0)),
        "memory": _memory(ff.attention, longer[: 3 if session.quick else None], session),
        "torch SDPA memory": _memory(F.scaled_dot_product_attention, longer[:3], session),
        "unfused memory": _memory(
            unfused, [1024, 2048, 4096, 8192][: 3 if session.quick else None], session
        ),
    }
