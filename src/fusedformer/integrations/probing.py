"""Finds out what a module computes, by running a stand-in for it on small CPU tensors."""

import copy
import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fusedformer.integrations.payoff import stock_is_faster
from fusedformer.integrations.variants import Recipe, being_traced, overridden

_SETTINGS = (bool, int, float, str, type(None), FunctionType, BuiltinFunctionType)


class Call(NamedTuple):
    name: str
    function: Any
    args: tuple
    kwargs: dict
    result: Any


class Recorder(TorchFunctionMode):
    """Lists torch's functions as they are called. Reading a tensor's shape or value is one."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def admit(self, name: str, arguments: list) -> None:
        """May raise, before the call is made."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = (func.__self__.__name__ if func.__name__ == "__get__" else func.__name__).strip("_")
        self.admit(name, tree_leaves((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        self.calls.append(Call(name, func, args, kwargs or {}, result))
        return result


class Sandbox(Recorder):
    """Admits some functions only, on the given tensors and what comes of them."""

    def __init__(self, allowed: Container[str], *given: Tensor | None) -> None:
        super().__init__()
        self.allowed, self.given = allowed, given

    def admit(self, name: str, arguments: list) -> None:
        known = set(map(id, tree_leaves((self.given, [call.result for call in self.calls]))))
        foreign = any(isinstance(x, Tensor) and id(x) not in known for x in arguments)
        if foreign or name not in self.allowed:
            raise ValueError(f"a probe may not call {name} with these arguments")


@contextmanager
def laboratory() -> Iterator[None]:
    """Probes draw the same numbers every time, and leave the user's generator where it was."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        with torch.no_grad():
            yield


def stand_in(module: nn.Module) -> Any:
    """A copy that shares tensors, whose attributes can change, and which refuses to be called."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin._modules = {name: x if x is None else stand_in(x) for name, x in module._modules.items()}
    twin._compiled_call_impl = _refuse  # this comes before its hooks
    return twin


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise ValueError("a probe reached into a child")


def run_in(sandbox: Sandbox, twin: nn.Module, *inputs: Tensor) -> Any:
    """The result of `forward`. Raises if the module keeps anything of the call."""

    def state() -> list[tuple]:
        return [
            (name, id(value), *(map(id, value) if isinstance(value, dict | list | set) else ()))
            for name, value in vars(twin).items()
        ]

    before = state()
    with sandbox:
        result = type(twin).forward(twin, *inputs)
    if state() != before:
        raise ValueError("the module has state")
    return result


def agree(found: Tensor, expected: Tensor) -> bool:
    return (
        isinstance(found, Tensor)
        and (found.shape, found.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(found, expected, rtol=2e-5, atol=2e-6)
    )


def required_inputs(module: nn.Module) -> int:
    """How many arguments `forward` cannot do without."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD for x in parameters)


def names_read(kind: type) -> set[str]:
    """The attribute names in `forward`, and in the methods that it calls."""
    names, unread = {"forward"}, ["forward"]
    while unread:
        method = inspect.unwrap(getattr(kind, unread.pop(), None))  # type: ignore[arg-type]
        if isinstance(method, FunctionType):
            unread += set(method.__code__.co_names) - names
            names.update(method.__code__.co_names)
    return names


def _methods_used(kind: type) -> tuple[tuple[str, Any], ...]:
    methods = ((name, getattr(kind, name, None)) for name in sorted(names_read(kind)))
    return tuple(
        (name, method)
        for name, method in methods
        if isinstance(method, FunctionType) and (name == "forward" or not hasattr(nn.Module, name))
    )


def has_own_methods(module: nn.Module) -> bool:
    """Whether the instance replaces a method, which a stand-in would then share with it."""
    return overridden(module, type(module), _methods_used(type(module)))


def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    names = sorted(names_read(type(module)) - {"training", "forward"})
    found = ((name, vars(module)[name]) for name in names if name in vars(module))
    return tuple((name, value) for name, value in found if isinstance(value, _SETTINGS))


@dataclass(frozen=True)
class Probed(Recipe):
    """A finding, which holds while the module's methods and `settings` stay as they were."""

    settings: tuple[tuple[str, Any], ...]
    # Products and lone activations are torch's there.
    gains_on_gpu: ClassVar[bool] = False

    def run(self, module: Any, *inputs: Tensor) -> Tensor | None:
        """The module's result, or None where its own `forward` must give it."""
        raise NotImplementedError

    def holds(self, module: nn.Module) -> bool:
        stock: Any = type(module).__base__
        return self._holds(module, stock, _methods_at_first_use(stock))

    def _holds(self, module: nn.Module, stock: type, methods: tuple) -> bool:
        attributes = module.__dict__
        for name, value in self.settings:
            if attributes.get(name) != value:
                return False
        return not overridden(module, stock, methods)

    def forward(self, stock: Any) -> Callable[..., Any]:
        methods, count, on_gpu = _methods_at_first_use(stock), self.inputs, self.gains_on_gpu

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if (
                len(args) == count
                and not kwargs
                and not being_traced()
                and type(args[0]) is type(args[-1]) is Tensor
                and not args[0].is_nested
                and (
                    args[0].is_cpu or (on_gpu and not stock_is_faster(module, args[0], fuses=True))
                )
                and self._holds(module, stock, methods)
                and (out := self.run(module, *args)) is not None
            ):
                return out
            return stock.forward(module, *args, **kwargs)

        return forward

    @property
    def inputs(self) -> int:
        return 1


_methods_at_first_use = cache(_methods_used)
