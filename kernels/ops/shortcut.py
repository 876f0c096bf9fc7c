"""Spares a repeated CPU call nearly all of its Python, which takes longer than a small kernel.

A public function often comes down to one native call on the very tensors that it was given. That
call is kept once it has passed the checks. The library runs it again only on tensors of the same
shapes, strides, dtypes and device; any others go the whole way.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fusedformer.kernels.backends import CPU
from fusedformer.kernels.backends.dispatch import PLAIN_TENSORS, keep_plan, plans
from fusedformer.kernels.backends.record import open_reports
from fusedformer.kernels.backends.steering import thread
from fusedformer.kernels.backends.torch_private import any_autocast, empty_on_cpu, watched


class _Shortcut(NamedTuple):
    allocate: Callable[[], Tensor]
    run: Callable[..., bool]
    outputs: int  # which are all alike


# What the plans hold for a call that has no shortcut. One that comes only once is not worth it.
_SEEN_ONCE, _IMPOSSIBLE = "seen once", "impossible"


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
            or not first.is_cpu
            or watched()
            or any_autocast()
            or open_reports
            or thread.inferred is not None  # a caller is making its own shortcut
        ):
            return function(options, *tensors)
        key: Any = [function, options, thread.forced, training, get_num_threads()]
        known: Any = _IMPOSSIBLE
        try:
            # The library sees shapes, strides and dtypes, but none of this.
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
            else:
                key = (*key, first.shape, None if tensors[1] is None else tensors[1].shape)
                known = plans.get(key)
        except (RuntimeError, TypeError):  # a tensor is not dense, or an option has no hash
            pass
        if type(known) is _Shortcut:
            allocate, run, count = known
            if count == 1:
                out = allocate()
                if run(*tensors, out):
                    return out
            elif run(*tensors, *(outputs := (allocate(), allocate()))):
                return outputs
        elif known is None:
            keep_plan(key, _SEEN_ONCE if _are_numbers(options) else _IMPOSSIBLE)
        elif known is _SEEN_ONCE:
            return _learn(key, function, options, tensors)
        return function(options, *tensors)

    return call


def _are_numbers(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_are_numbers, x))
    return x is None or type(x) in (bool, int, float, str)


def _learn(key: tuple, function: Callable[..., Any], options: tuple, tensors: tuple) -> Any:
    inferred: list[tuple[str, Any, tuple]] = []
    thread.inferred = inferred
    try:
        result = function(options, *tensors)
    finally:
        thread.inferred = None
    outputs = result if type(result) is tuple else (result,)
    shortcut = _shortcut_for(*inferred[0], tensors, outputs) if len(inferred) == 1 else None
    keep_plan(key, shortcut or _IMPOSSIBLE)
    return result


def _shortcut_for(
    kernel: str, call: Any, buffers: tuple, tensors: tuple, outputs: tuple
) -> _Shortcut | None:
    # The backend may copy a tensor on its way, so it is asked what it would pass on.
    asked, native = copy(CPU), []
    asked.library = SimpleNamespace(**{kernel: lambda *arguments: native.extend(arguments)})
    getattr(asked, kernel)(call, *buffers)
    passed = [id(x) for x in native if isinstance(x, Tensor)]
    if passed != [id(x) for x in (*tensors, *outputs) if x is not None]:
        return None
    function, out = getattr(CPU.library, kernel), outputs[0]
    run = CPU.library.module.shortcut(function.func, *function.args, *native)
    allocate = partial(empty_on_cpu, tuple(out.shape), out.stride(), out.dtype)
    return _Shortcut(allocate, run, len(outputs))
