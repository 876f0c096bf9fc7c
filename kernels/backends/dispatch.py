"""Chooses the backend for a checked call, and lets users steer the choice."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_tracing

from fusedformer.kernels.backends import BACKENDS, NAMES, record, steering, table, torch_ops
from fusedformer.kernels.backends.calls import (
    KERNEL_DTYPES,
    AttentionCall,
    ForwardCall,
    LinearCall,
    LossCall,
)
from fusedformer.kernels.backends.errors import ArgumentError, BackendError
from fusedformer.kernels.backends.torch_private import (
    TRACED_TENSORS,
    aot_tracing,
    constant_when_compiled,
    under_transform,
)

MAX_HEAD_SIZE = 512
PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_PORTABLE = "a traced graph must run without this package"
# What the ops have worked out for each kind of call. Clear it if the table or a backend changes.
plans: dict[tuple | None, Any] = {}
_MOST_PLANS = 4096


def keep_plan(key: tuple | None, plan: Any) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    if key is not None:
        plans[key] = plan


@constant_when_compiled
def _exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def portable_trace() -> bool:
    """Whether the graph that is being traced must run without this package."""
    return is_tracing() or (torch.compiler.is_compiling() and _exporting_onnx())


def _has_own_rules(x: Any) -> bool:
    """Whether this is a tensor subclass, such as DTensor, that implements every op itself."""
    kind = type(x)
    return (
        kind not in PLAIN_TENSORS
        and isinstance(x, Tensor)
        and kind not in TRACED_TENSORS
        and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def stays_with_torch(op: str, *inputs: Any) -> bool:
    """Whether a drop-in must hand its arguments, as they are, to the function that it replaces."""
    if portable_trace():
        reason = _PORTABLE
    elif any(not isinstance(x, Tensor) or x.is_nested or _has_own_rules(x) for x in inputs):
        reason = "an input is a nested tensor, a subclass or no tensor"
    else:
        return False
    note_torch(op, reason)
    return True


def _is_empty(call: Any) -> bool:
    return any(isinstance(x, Tensor) and x.numel() == 0 for x in call)


def _obstacle_to_fusing(call: Any) -> str | None:
    """Why only plain formulas can serve this call, if that is so."""
    main = call[0]
    if main.dtype not in KERNEL_DTYPES:
        return f"no kernel computes in {main.dtype}"
    if _is_empty(call):
        return "an input is empty"
    if isinstance(call, AttentionCall) and (
        main.shape[-1] > MAX_HEAD_SIZE or call.v.shape[-1] > MAX_HEAD_SIZE
    ):
        return f"kernels take head sizes up to {MAX_HEAD_SIZE}"
    return None


def refusal(name: str, kernel: str, call: Any) -> str | None:
    """Why this backend cannot fill the kernel's buffers for this call, if it cannot."""
    if name == "torch" and isinstance(call, LossCall):
        return None
    if name not in BACKENDS:
        return f"the backends with kernels are {', '.join(BACKENDS)}"
    backend = BACKENDS[name]
    if not backend.offers(kernel):
        return "it has no kernel for this op"
    return _obstacle_to_fusing(call) or backend.declines(call)


def _declines(name: str, kernel: str, call: ForwardCall) -> str | None:
    if name == "reference" or (name == "torch" and isinstance(call, LinearCall)):
        return None
    if under_transform():
        return "torch.func transforms and forward-mode AD need plain formulas"
    if name == "torch" and not isinstance(call, LossCall):
        return _obstacle_to_fusing(call) or torch_ops.declines(call)
    # Packed attention has no plain formula that a trace would hold rightly for other offsets.
    if _exporting_onnx() or (is_tracing() and not isinstance(call, AttentionCall)):
        return _PORTABLE
    if any(_has_own_rules(x) for x in call):
        return "a tensor subclass has no rule for this package's ops"
    return refusal(name, kernel, call)


def _forced(kernel: str, call: ForwardCall) -> str | None:
    """A whole model must run under any backend, so it is forced only for what it can have."""
    name = steering.thread.forced
    if name not in BACKENDS:
        return name
    if isinstance(call, LinearCall):
        return "torch" if _declines(name, kernel, call) else name
    return name if BACKENDS[name].offers(kernel) and not _is_empty(call) else None


def choose(kernel: str, call: ForwardCall) -> str:
    if forced := _forced(kernel, call):
        if reason := _declines(forced, kernel, call):
            note(kernel, call, None)
            raise BackendError(f'the "{forced}" backend cannot serve this call: {reason}')
        return forced
    for name in table.order(call[0].device, table.call_traits(call)):
        if not _declines(name, kernel, call):
            break
    return name


def _recording() -> bool:
    return not torch.compiler.is_compiling() and bool(record.open_reports) and not aot_tracing()


def note(kernel: str, call: ForwardCall, chosen: str | None) -> None:
    """Tells the open reports, and works out the reasons only for them."""
    if not _recording():
        return
    forced = steering.thread.forced
    outranked = f'use_backend("{forced}") is in force' if forced else f"{chosen} comes first"
    if chosen == "torch" and not forced:
        outranked = "the dispatch table expects torch to be faster for such calls on this device"
    asked = dict.fromkeys([*BACKENDS, *["torch"] * (chosen == "reference" or forced == "torch")])
    reasons = {name: _declines(name, kernel, call) or outranked for name in asked if name != chosen}
    nearest = forced if forced in reasons else "triton" if call[0].is_cuda else "cpu"
    record.add(record.Choice(call.op, chosen, tuple(reasons.items()), reasons.get(nearest, "")))


def note_torch(op: str, reason: str) -> None:
    """Tells the open reports of a call that went to torch without reaching an op."""
    if _recording():
        record.add(record.Choice(op, "torch", tuple((name, reason) for name in BACKENDS), reason))


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Sends this thread's calls to one backend: "cpu", "triton", "cuda", "torch" or "reference".

    A call that the backend cannot serve raises `BackendError` with the reason. An op for which it
    has no kernel at all is dispatched as usual. A backward pass, and the replay of a checkpoint,
    use the backend of the forward pass, wherever they run.
    """
    if name not in NAMES:
        raise ArgumentError(f"unknown backend {name!r}; choose from {list(NAMES)}")
    steering.steer_replays()
    previous, steering.thread.forced = steering.thread.forced, name
    try:
        yield
    finally:
        steering.thread.forced = previous
