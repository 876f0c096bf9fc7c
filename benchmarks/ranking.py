"""Checks and times the backends for each class of calls, and writes rules that rank them."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.timing import Session, Work, describe_failure, interleaved
from fusedformer.benchmarks.workload import DTYPES
from fusedformer.kernels.backends import table
from fusedformer.testing.accuracy import compare
from fusedformer.transformer.files import write_bytes

Leaf = Callable[..., Tensor]
# Takes a maker of inputs, and how many sequences or blocks of rows to make.
Sample = Callable[[Leaf, int], dict[str, Any]]

# Another backend must take less than this share of the present choice's time, to beat noise.
_WORTHWHILE = 0.95
_SECONDS = 0.15  # of timing, for each sample
_GPU_BATCH = 16
# Queries and keys. On a GPU the long ones are twice as long.
_LENGTHS = {"long": (1024, 1024), "decoding": (1, 2048), "short": (96, 96)}
_HEAD_SIZES = (64, 128, 256)


class CallClass(NamedTuple):
    op: str
    dtype: str
    mode: str
    shape: tuple[str, ...]
    samples: list[Sample]

    @property
    def traits(self) -> list[str]:
        return [self.op, self.dtype, self.mode, *self.shape]


class Ranking(NamedTuple):
    traits: list[str]
    use: list[str]
    seconds: dict[str, float]  # the geometric mean over the samples
    faults: dict[str, str]

    def __str__(self) -> str:
        found = [f"{name} {1e6 * seconds:,.0f} µs" for name, seconds in self.seconds.items()]
        found += [f"{name} FAILED ({fault})" for name, fault in self.faults.items()]
        return f"{', '.join(self.traits)}: {self.use[0]} ({'; '.join(found)})"


def _attention(
    queries: int, keys: int, size: int, option: str, leaf: Leaf, batch: int
) -> dict[str, Any]:
    kv_heads = 1 if queries == 1 else 4
    arguments: dict[str, Any] = {"q": leaf(batch, 4, queries, size), "causal": option == "causal"}
    arguments |= {name: leaf(batch, kv_heads, keys, size) for name in "kv"}
    if option == "padding":
        lengths = torch.linspace(keys * 0.6, keys, batch).view(-1, 1, 1, 1)
        arguments["mask"] = torch.arange(keys) < lengths
    elif option == "bias":
        arguments["bias"] = leaf(4, queries, keys).detach()
    elif option == "dropout":
        arguments["dropout_p"] = 0.1
    return arguments


def _attention_classes(dtype: str, mode: str, size: int, on_gpu: bool) -> Iterator[CallClass]:
    for length, (queries, keys) in _LENGTHS.items():
        if length == "long" and on_gpu:
            queries, keys = 2 * queries, 2 * keys
        kinds = {"plain": ["none", *["causal"] * (queries > 1)]}
        if on_gpu:  # on the CPU there would be one candidate; see `_rank`
            kinds["with options"] = ["padding", "bias", *["dropout"] * (mode == "training")]
        for kind, options in kinds.items():
            samples: list[Sample] = [partial(_attention, queries, keys, size, x) for x in options]
            yield CallClass("attention", dtype, mode, (kind, length, f"up to {size}"), samples)


def _rows(op: str, rows: int, width: int, leaf: Leaf, batch: int) -> dict[str, Any]:
    x = leaf(rows * (batch if rows > 32 else 1), width)
    if op == "masked_softmax":
        return {"x": x, "mask": torch.arange(width) < 0.8 * width}
    if op == "linear":
        return {"input": x, "weight": leaf(4 * width, width), "bias": leaf(4 * width)}
    return {"input": x, "normalized_shape": (width,), "weight": leaf(width)}


def _row_classes(dtype: str, mode: str, on_gpu: bool) -> Iterator[CallClass]:
    shapes = {"small": [(8, 768), (32, 128)], "large": [(2048, 256), (512, 4096)]}
    by_op = dict.fromkeys(("layer_norm", "rms_norm", "masked_softmax"), shapes)
    if not on_gpu:
        by_op["linear"] = {"small": [(1, 128), (16, 128)], "large": [(1, 768), (256, 768)]}
    for op, sizes in by_op.items():
        for size, pairs in sizes.items():
            yield CallClass(op, dtype, mode, (size,), [partial(_rows, op, *x) for x in pairs])


def call_classes(on_gpu: bool) -> Iterator[CallClass]:
    """The commonest come first, and a head size before the larger ones that include it."""
    dtypes = ("bf16", "fp16", "fp32") if on_gpu else ("fp32", "bf16", "fp16")
    for dtype, size, mode in product(dtypes, _HEAD_SIZES, ("training", "inference")):
        yield from _attention_classes(dtype, mode, size, on_gpu)
        if size == _HEAD_SIZES[0]:
            yield from _row_classes(dtype, mode, on_gpu)


def candidates(session: Session) -> tuple[str, ...]:
    return ("triton", "cuda", "torch") if session.on_gpu else ("cpu", "torch")


def _work(op: str, arguments: dict[str, Any], backend: str) -> Work:
    leaves = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]

    def forward() -> Tensor:
        with ff.use_backend(backend):
            return getattr(ff, op)(**arguments)

    d_out = torch.randn_like(forward())

    def both() -> object:
        return torch.autograd.grad(forward(), leaves, d_out)

    work = both if leaves else forward
    work()
    return work


def _fault(op: str, arguments: dict[str, Any], backend: str) -> str | None:
    """Holds a backend to the tolerance rule. Raises `BackendError` if it declines."""
    with ff.use_backend(backend), ff.report() as found:
        verdicts = compare(op, arguments)
    if not found.calls[op, backend]:
        raise ff.BackendError(f"{backend} has no {op}")
    name, worst = max(verdicts.items(), key=lambda item: item[1].share)
    return None if worst.share <= 1 else f"{name} errs by {worst.error:.1e}"


def _measure(kind: CallClass, session: Session) -> tuple[dict[str, float], dict[str, str]]:
    """The times of the backends that are right, and the faults of the others."""

    def inputs(sample: Sample, batch: int) -> dict[str, Any]:
        def leaf(*shape: int) -> Tensor:
            return torch.randn(shape).to(DTYPES[kind.dtype]).requires_grad_(kind.mode == "training")

        with session.device:
            return sample(leaf, batch)

    faults: dict[str, str] = {}
    timings = []
    for sample in kind.samples:
        # float64 holds every score, so the check takes a batch of one.
        checked, timed = inputs(sample, 1), inputs(sample, _GPU_BATCH if session.on_gpu else 1)
        works = {}
        for name in (name for name in candidates(session) if name not in faults):
            try:
                if fault := _fault(kind.op, checked, name):
                    faults[name] = fault
                else:
                    works[name] = _work(kind.op, timed, name)
            except ff.BackendError:
                continue
            except Exception as error:  # whatever a compiler or a driver raises
                faults[name] = describe_failure(error)
        if works:
            found = interleaved(works, session, _SECONDS, 3)
            timings.append({name: float(np.median(times)) for name, times in found.items()})

    # A call that one backend declines goes on to another.
    served = dict.fromkeys(name for found in timings for name in found if name not in faults)
    logs = {name: [np.log(x.get(name, min(x.values()))) for x in timings] for name in served}
    return {name: float(np.exp(np.mean(x))) for name, x in logs.items()}, faults


def _rank(kind: CallClass, session: Session) -> Ranking:
    torch.manual_seed(0)
    with torch.set_grad_enabled(kind.mode == "training"):
        seconds, faults = _measure(kind, session)
    # torch turns a window into a quadratic mask, and errs under a very low bias.
    eligible = [name for name in seconds if name != "torch" or "with options" not in kind.shape]
    present = next(
        (x for x in table.order(session.device, tuple(kind.traits)) if x in eligible), ""
    )
    use = sorted(eligible, key=lambda x: seconds[x] * (_WORTHWHILE if x == present else 1))
    # Backends that a rule leaves out come after it, so the reference shuts out those that failed.
    return Ranking(kind.traits, use + ["reference"] * bool(faults or not use), seconds, faults)


def _size_order(rule: table.Rule) -> int:
    return min((size for size in _HEAD_SIZES if f"up to {size}" in rule["when"]), default=0)


def rank_backends(session: Session, seconds: float, path: Path) -> Iterator[Ranking]:
    """Yields each class's ranking, after adding its rule to those in `path`.

    Classes that have no rule there come first, so that another run goes on where this one stops.
    """
    end, device = time.monotonic() + seconds, list(table.device_traits(session.device))
    rules = {tuple(x["when"]): x for x in (table.read_rules(path) if path.exists() else [])}
    for kind in sorted(call_classes(session.on_gpu), key=lambda x: (*x.traits, *device) in rules):
        if time.monotonic() >= end:
            return
        ranking = _rank(kind, session)
        rules[(*kind.traits, *device)] = table.Rule(when=kind.traits + device, use=ranking.use)
        lines = (f"  {json.dumps(rule)}" for rule in sorted(rules.values(), key=_size_order))
        write_bytes(path, ("[\n" + ",\n".join(lines) + "\n]\n").encode())
        yield ranking
