"""The one place where kernels meet a device.

Choosing tiles and finding the compiled kernel take longer than a small kernel runs, and depend
only on a call's signature: its options, and its tensors' dtypes, shapes, strides and alignment. So
each op is written as a function that fills a `Plan` from the signature, and the plan is replayed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from fusedformer.kernels.backends import dispatch
from fusedformer.kernels.backends.triton import interpreting
from fusedformer.kernels.backends.triton.wgmma_descriptors import inspect_cubin, miscompiled

_MOST_PLANS = 4096
_PTXAS_CAN_MISCOMPILE = triton.__version__.startswith(("3.6.", "3.7."))

# A compile-time argument. Triton finds its kernel sooner if equal ones are the same object.
constant = lru_cache(maxsize=None, typed=True)(tl.constexpr)


class Miscompiled(RuntimeError):
    """ptxas has made wrong machine code of right PTX."""


@cache
def _is_miscompiled(compiled: Any) -> bool:
    uses_wgmma = "wgmma.mma_async" in compiled.asm.get("ptx", "")
    return uses_wgmma and bool(miscompiled(inspect_cubin("-sass", compiled.asm["cubin"])))


class Chip(NamedTuple):
    name: str  # such as "sm_90" or "gfx942"
    multiprocessors: int


# The interpreter takes the paths that an H100 would.
_INTERPRETED = Chip("sm_90", 132)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return _INTERPRETED
    found = torch.cuda.get_device_properties(device)
    name = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return Chip(name, found.multi_processor_count)


def device_index(like: Tensor) -> int:
    """Negative for the interpreter, which has no driver."""
    return like.get_device()


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor while a plan is made, also to Triton's compiler."""

    slot: int  # in the list of tensors that the plan runs on
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # bytes past a multiple of 16

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        """The bytes that the tensor spans."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.dtype.itemsize * (1 + sum((size - 1) * stride for size, stride in steps))


# An `Operand` or None. To a type checker, the call that a plan is made from still holds tensors.
CallField = Any


def _binder(argument: Operand | tuple) -> Callable[[list[Tensor]], Any] | None:
    """A function that puts tensors in place of the argument's operands, or None if it has none."""
    if isinstance(argument, Operand):
        return itemgetter(argument.slot)
    holes = [
        (index, fill)
        for index, item in enumerate(argument)
        if isinstance(item, (Operand, tuple)) and (fill := _binder(item))
    ]
    kind, make = type(argument), tuple.__new__

    def bind(tensors: list[Tensor]) -> tuple:
        items = [*argument]
        for index, fill in holes:
            items[index] = fill(tensors)
        return make(kind, items)

    return bind if holes else None


@contextmanager
def _on_device(index: int) -> Iterator[None]:
    previous = driver.active.get_current_device()
    driver.active.set_current_device(index)
    try:
        yield
    finally:
        driver.active.set_current_device(previous)


class Plan:
    """The allocations and launches of one call. Each step's result takes the next slot."""

    def __init__(self, like: Tensor, operands: int) -> None:
        self.device, self.chip, self._index = like.device, chip_of(like.device), device_index(like)
        self.steps: list[Callable[[list[Tensor], int | None], Any]] = []
        self._operands = operands

    def __call__(self, *operands: Tensor) -> None:
        """Runs on the current stream of the tensors' device."""
        if self._index < 0 or driver.active.get_current_device() == self._index:
            return self._run([*operands])
        with _on_device(self._index):
            self._run([*operands])

    def _run(self, tensors: list[Tensor]) -> None:
        stream = None if self._index < 0 else driver.active.get_current_stream(self._index)
        for step in self.steps:
            tensors.append(step(tensors, stream))

    def _add_tensor(self, make: Callable, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        slot, strides = self._operands + len(self.steps), [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = strides[axis] * shape[axis]
        self.steps.append(make)
        return Operand(slot, dtype, tuple(shape), tuple(strides))

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Operand:
        """Memory that is not initialised."""
        device = self.device
        return self._add_tensor(
            lambda *_: torch.empty(*shape, dtype=dtype, device=device), shape, dtype
        )

    def contiguous_copy(self, x: Operand) -> Operand:
        def copy(tensors: list[Tensor], stream: int | None) -> Tensor:
            return tensors[x.slot].clone(memory_format=torch.contiguous_format)

        return self._add_tensor(copy, x.shape, x.dtype)

    def apply(self, function: Callable[..., Any], *operands: Operand) -> None:
        """Calls a torch function that works in place."""
        self.steps.append(lambda tensors, _: function(*[tensors[x.slot] for x in operands]))

    def launch(
        self,
        kernel: triton.JITFunction,
        grid: tuple[int, ...],
        *,
        warps: int = 4,
        stages: int = 1,
        **named: Any,
    ) -> None:
        """Compiles the kernel. Raises `Miscompiled`, or `OutOfResources` if it does not fit."""
        arguments = tuple(named.pop(name) for name in kernel.arg_names)
        assert not named, f"{kernel} takes no {', '.join(named)}"
        bind = _binder(arguments)
        assert bind is not None
        grid = (*grid, 1, 1)[:3]
        # A fused scale * score - maximum keeps the product's rounding error, and for a huge score
        # exp overflows on that error.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        if interpreting():
            self.steps.append(lambda tensors, _: kernel[grid](*bind(tensors), **options))
        else:
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            start = compiled[grid]
            if _PTXAS_CAN_MISCOMPILE and _is_miscompiled(compiled):
                raise Miscompiled(f"Triton {triton.__version__} miscompiles {kernel}; upgrade it")
            self.steps.append(lambda tensors, stream: start(*bind(tensors), stream=stream))


_plans: dict[tuple, Plan] = {}


def forget_plans() -> None:
    """For whoever changes the table of tilings."""
    _plans.clear()
    dispatch.plans.clear()  # shortcuts hold some


def _make_plan(fill: Callable[..., None], call: Any, values: tuple, like: Tensor) -> Plan:
    described, count = [], 0
    for x in values:
        if isinstance(x, Tensor):
            x = Operand(count, x.dtype, tuple(x.shape), x.stride(), x.data_ptr() & 15)
            count += 1
        described.append(x)
    plan, index = Plan(like, count), device_index(like)
    with nullcontext() if index < 0 else _on_device(index):
        fill(plan, call._make(described[: len(call)]), *described[len(call) :])
    return plan


def planned(fill: Callable[..., None]) -> Callable[..., Plan]:
    """Turns `fill(plan, call, *others)`, which gets operands, into `run(call, *others)`.

    That takes tensors, and gives the plan that it ran.
    """

    @wraps(fill)
    def run(call: Any, *others: Any) -> Plan:
        values = call + others
        tensors, signature = [], [fill]
        for x in values:
            if isinstance(x, Tensor):
                tensors.append(x)
                x = (x.dtype, x.shape, x.stride(), x.data_ptr() & 15)
            signature.append(x)
        key = (device_index(tensors[0]), *signature)
        plan = _plans.get(key)
        if plan is None:
            if len(_plans) >= _MOST_PLANS:
                forget_plans()
            plan = _plans[key] = _make_plan(fill, call, values, tensors[0])
        plan(*tensors)
        return plan

    return run


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
