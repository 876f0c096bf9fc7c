"""Spares a repeated call nearly all of its Python, which takes longer than a small kernel.

A public function often comes down to one kernel call on the very tensors that it was given. That
call is kept once it has passed the checks, and runs again only on tensors of the same shapes,
strides, dtypes and device; any others go the whole way.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fusedformer.kernels.backends import CPU
from fusedformer.kernels.backends.dispatch import PLAIN_TENSORS, keep_plan, plans
from fusedformer.kernels.backends.record import open_reports
from fusedformer.kernels.backends.steering import thread
from fusedformer.kernels.backends.torch_private import any_autocast, empty_on_cpu, watched


class Inferred(NamedTuple):
    """A kernel call that needed no gradient."""

    op: Any
    backend: str
    call: Any
    buffers: tuple
    repeat: Callable[..., Any] | None  # see `Kernel.fill`


class _CpuShortcut(NamedTuple):
    allocate: Callable[[], Tensor]
    run: Callable[..., bool]  # gives whether the tensors were of the right kind
    outputs: int  # which are all alike


class _GpuShortcut(NamedTuple):
    allocators: list[Callable[[], Tensor]]  # the outputs come first
    run: Callable[..., Any]
    outputs: int


# What the plans hold for a call that has no shortcut. One that comes only once is not worth it.
_SEEN_ONCE, _IMPOSSIBLE = "seen once", "impossible"
_GPU_BACKENDS = ("triton", "cuda")


def with_shortcut(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a `function(options, *tensors)` whose result depends on nothing else.

    `options` is a tuple, and a tensor after the first may be None.
    """

    def call(options: tuple, *tensors: Any) -> Any:
        first, training = tensors[0], is_grad_enabled()
        if (
            is_dynamo_compiling()
            or type(first) not in PLAIN_TENSORS
            or (training and first.requires_grad)
            or watched()
            or (any_autocast() and not first.is_cuda)
            or open_reports
            or thread.inferred is not None  # a caller is making its own shortcut
        ):
            return function(options, *tensors)
        forced = thread.forced
        on_cpu = first.is_cpu and forced not in _GPU_BACKENDS
        setting = get_num_threads() if on_cpu else any_autocast() and _gpu_autocast()
        key: Any = [function, options, forced, training, setting]
        known: Any = _IMPOSSIBLE
        try:
            for x in tensors:
                if x is None:
                    key.append(None)
                    continue
                if type(x) not in PLAIN_TENSORS or (training and x.requires_grad) or x.is_neg():
                    break
                storage = x.untyped_storage()
                if not storage.data_ptr():
                    break
                key.append(storage.nbytes())
                if not on_cpu:  # the CPU's library compares these itself
                    key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
            else:
                key = (*key, first.shape, None if tensors[1] is None else tensors[1].shape)
                known = plans.get(key)
        except (RuntimeError, TypeError):  # a tensor is not dense, or an option has no hash
            pass
        if type(known) is _CpuShortcut:
            allocate, run, count = known
            if count == 1:
                out = allocate()
                if run(*tensors, out):
                    return out
            elif run(*tensors, *(outputs := (allocate(), allocate()))):
                return outputs
        elif type(known) is _GpuShortcut:
            buffers = [allocate() for allocate in known.allocators]
            known.run(*[x for x in tensors if x is not None], *buffers)
            return buffers[0] if known.outputs == 1 else tuple(buffers[: known.outputs])
        elif known is None:
            keep_plan(key, _SEEN_ONCE if _are_numbers(options) else _IMPOSSIBLE)
        elif known is _SEEN_ONCE:
            return _learn(key, function, options, tensors)
        return function(options, *tensors)

    return call


def _gpu_autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _are_numbers(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_are_numbers, x))
    return x is None or type(x) in (bool, int, float, str)


def _learn(key: tuple, function: Callable[..., Any], options: tuple, tensors: tuple) -> Any:
    inferred: list[Inferred] = []
    thread.inferred = inferred
    try:
        result = function(options, *tensors)
    finally:
        thread.inferred = None
    outputs, shortcut = result if type(result) is tuple else (result,), None
    if len(inferred) == 1:
        make = _cpu_shortcut if inferred[0].backend == "cpu" else _gpu_shortcut
        shortcut = make(inferred[0], tensors, outputs)
    keep_plan(key, shortcut or _IMPOSSIBLE)
    return result


def _identities(values: Any) -> list[int]:
    return [id(x) for x in values if isinstance(x, Tensor)]


def _cpu_shortcut(inferred: Inferred, tensors: tuple, outputs: tuple) -> _CpuShortcut | None:
    # The backend may copy a tensor on its way, so it is asked what it would pass on.
    kernel, asked, native = inferred.op.name, copy(CPU), []
    asked.library = SimpleNamespace(**{kernel: lambda *arguments: native.extend(arguments)})
    getattr(asked, kernel)(inferred.call, *inferred.buffers)
    if _identities(native) != _identities(tensors + outputs):
        return None
    function, out = getattr(CPU.library, kernel), outputs[0]
    run = CPU.library.module.shortcut(function.func, *function.args, *native)
    allocate = partial(empty_on_cpu, tuple(out.shape), out.stride(), out.dtype)
    return _CpuShortcut(allocate, run, len(outputs))


def _gpu_shortcut(inferred: Inferred, tensors: tuple, outputs: tuple) -> _GpuShortcut | None:
    buffers = [x for x in inferred.buffers if x is not None]
    if _identities(inferred.call) != _identities(tensors):
        return None
    if _identities(outputs) != _identities(buffers[: len(outputs)]):
        return None
    allocators: list[Callable[[], Tensor]] = [
        partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for x in buffers
    ]
    return _GpuShortcut(allocators, inferred.repeat or _refiller(inferred), len(outputs))


def _refiller(inferred: Inferred) -> Callable[..., None]:
    """Makes the same call on other tensors. It keeps none of the present ones alive."""
    fill, values = partial(inferred.op.fill, inferred.backend), inferred.call + inferred.buffers
    make_call, count = inferred.call._make, len(inferred.call)
    places = [place for place, x in enumerate(values) if isinstance(x, Tensor)]
    blank = [None if isinstance(x, Tensor) else x for x in values]

    def refill(*tensors: Tensor) -> None:
        filled = blank.copy()
        for place, x in zip(places, tensors, strict=True):
            filled[place] = x
        fill(make_call(filled[:count]), *filled[count:])

    return refill
