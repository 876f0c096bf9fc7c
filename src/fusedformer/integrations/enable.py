"""Points torch's own attention, norms and linear at the kernels, for the whole process.

Each gets a kernel in torch's dispatcher, so it does not matter how, or from which language, it is
called. Autocast has been applied by then, and autograd has not.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from fusedformer.integrations.payoff import HOST_BOUND, is_host_bound
from fusedformer.kernels.backends import BACKENDS, dispatch, steering, table, torch_ops
from fusedformer.kernels.backends.calls import KERNEL_DTYPES
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.torch_private import (
    composite_kernel,
    forget_resolved_kernels,
    under_transform,
)
from fusedformer.kernels.functional.layer_norm import layer_norm, rms_norm
from fusedformer.kernels.functional.linear import linear
from fusedformer.kernels.functional.sdpa import scaled_dot_product_attention

# Compiled graphs are cached on disk under what the user wrote, which routing does not change.
_CACHE_TAG = "+fusedformer"


def _layer_norm(x: Tensor, row: list[int], *others: Any) -> Tensor:
    return layer_norm(x, tuple(row), *others[:3])  # a fourth is about cuDNN


def _rms_norm(x: Tensor, row: list[int], *others: Any) -> Tensor:
    return rms_norm(x, tuple(row), *others)


# Each function of torch, with its name in reports and what stands in for it.
_ROUTES: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "scaled_dot_product_attention": ("attention", scaled_dot_product_attention),
    "layer_norm": ("layer_norm", _layer_norm),
    "rms_norm": ("rms_norm", _rms_norm),
    "linear": ("linear", linear),
}


def _left_to_torch(op: str, x: Tensor, second: Any, *_: Any) -> str | None:
    """Why torch keeps a call for which we would have only the reference, or nothing better."""
    if x.dtype not in KERNEL_DTYPES:
        return f"no kernel computes in {x.dtype}"
    keys = second.shape[-2] if x.is_cuda and op == "attention" and second.dim() > 1 else 0
    if is_host_bound(x, keys):
        return HOST_BOUND
    if under_transform():
        return "torch.func transforms and forward-mode AD need plain formulas"
    if op == "attention":
        return (
            "the heads are too wide" if x.dim() and x.shape[-1] > dispatch.MAX_HEAD_SIZE else None
        )
    return None if type(x) in dispatch.PLAIN_TENSORS else "a compiler can fuse torch's own"


def _route(
    op: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    if steering.is_routed():
        try:
            if (reason := _left_to_torch(op, *args)) is None:
                return ours(*args, **kwargs)
        except ArgumentError as error:  # torch may take the call, or has its own words for why not
            reason = str(error)
        dispatch.note_torch(op, reason)
    return theirs(*args, **kwargs)


def _dispatch_keys(op: str) -> list[str]:
    """Where a kernel can win. Elsewhere, even the detour through Python would be a loss."""
    if op == "linear":
        first = table.order(torch.device("cpu"), (op, "fp32", "large", "inference"))[0]
        return ["CPU", "AutogradCPU"] if first in BACKENDS else []
    return ["CPU", "AutogradCPU", "CUDA", "AutogradCUDA"]


def _tell_compilers() -> None:
    for name in _ROUTES:
        forget_resolved_kernels(getattr(torch.ops.aten, name).default)


class _Routes:
    """Stays installed while `enable`, or the replay of a checkpoint made under it, needs it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._holders = 0
        self._library: torch.library.Library | None = None

    def hold(self) -> None:
        with self.lock:
            self._holders += 1
            if self._library is None:
                self._library = self._install()
                _tell_compilers()
                torch.compiler.config.cache_key_tag += _CACHE_TAG

    def release(self) -> None:
        with self.lock:
            self._holders -= 1
            if not self._holders:
                self._library = None  # torch withdraws a library's kernels when it is collected
                torch_ops.originals.clear()
                _tell_compilers()
                tag = torch.compiler.config.cache_key_tag
                torch.compiler.config.cache_key_tag = tag.removesuffix(_CACHE_TAG)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.release()

    @staticmethod
    def _install() -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        for name, (op, ours) in _ROUTES.items():
            theirs = composite_kernel(getattr(torch.ops.aten, name).default)
            for key in _dispatch_keys(op):
                torch_ops.originals[name] = theirs
                library.impl(name, partial(_route, op, ours, theirs), key)
        return library


_routes = _Routes()
steering.process.holding_routes = _routes.held


def _switch(routed: bool) -> None:
    steering.steer_replays()
    with _routes.lock:
        if routed != steering.process.routed:
            _routes.hold() if routed else _routes.release()
            steering.process.routed = routed
    if steering.thread.routed is not None:  # a checkpointed function is doing this again
        steering.thread.routed = routed


def enable() -> None:
    """From now on torch's own attention, layer norm, RMS norm and linear run on the kernels.

    It holds in every thread, for any model. Calls that no kernel serves stay with torch.
    """
    _switch(True)


def disable() -> None:
    """Undoes `enable`. Backward passes that are still to come use what their forward pass used."""
    _switch(False)
