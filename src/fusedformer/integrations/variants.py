"""Gives a module another `forward` by changing its class, and gives the old class back.

Parameters, hooks, optimisers and state dicts stay valid, and copies of the module follow it.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]
_UNDO = "_before_patch"
_ABSENT = "absent"


@dataclass(frozen=True)
class Recipe:
    """What `patch` found out about a module: enough to write its `forward`, and to pickle it."""

    def forward(self, stock: Any) -> Forward:
        raise NotImplementedError


@cache
def variant(stock: Any, recipe: Recipe) -> type:
    """A subclass under the same name, since libraries file and look up modules by that."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple:
        return _blank, _lineage(type(self)), self.__getstate__()

    namespace = {
        "forward": wraps(stock.forward)(recipe.forward(stock)),
        "__reduce_ex__": __reduce_ex__,
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "_recipe": recipe,
    }
    return type(stock)(stock.__name__, (stock,), namespace)


def _lineage(kind: Any) -> tuple:
    """The first class that is no variant, and the recipes that lead from it to `kind`."""
    recipe = vars(kind).get("_recipe")
    return (kind,) if recipe is None else (*_lineage(kind.__base__), recipe)


def _blank(kind: Any, *recipes: Recipe) -> nn.Module:
    for recipe in recipes:
        kind = variant(kind, recipe)
    return object.__new__(kind)


def recipe_of(module: nn.Module) -> Recipe | None:
    return type(module).__dict__.get("_recipe")


def recipes_of(module: nn.Module) -> tuple[Recipe, ...]:
    return _lineage(type(module))[1:]


def adopt(module: nn.Module, recipe: Recipe) -> None:
    if recipe not in recipes_of(module):
        stock: Any = type(module)
        change(module, "__class__", variant(stock, recipe))


def drop(module: nn.Module, recipe: Recipe) -> None:
    """Undoes the last `adopt`, if it was of this recipe."""
    if recipe_of(module) == recipe:
        change(module, "__class__", type(module).__base__)


def change(module: nn.Module, name: str, value: Any) -> None:
    """Sets an attribute so that `restore` can undo it."""
    before = type(module) if name == "__class__" else vars(module).get(name, _ABSENT)
    vars(module).setdefault(_UNDO, {}).setdefault(name, before)
    object.__setattr__(module, name, value)


def restore(module: nn.Module) -> None:
    for name, before in vars(module).pop(_UNDO, {}).items():
        if name == "__class__":
            _restore_class(module, before)
        elif before == _ABSENT:
            del vars(module)[name]
        else:
            vars(module)[name] = before


def _restore_class(module: nn.Module, stock: type) -> None:
    def is_ours(kind: type) -> bool:
        return "_recipe" in vars(kind) or kind.__module__.startswith(__package__)

    kind = type(module)
    if kind is stock:
        return
    if is_ours(kind) and not nn.utils.parametrize.is_parametrized(module):
        module.__class__ = stock
    else:  # parametrisation or sharding has since put a subclass of its own on top
        bases = tuple(stock if is_ours(base) else base for base in kind.__bases__)
        module.__class__ = type(kind.__name__, bases, dict(vars(kind)))


def observed(module: nn.Module) -> bool:
    """Whether hooks, or a wrapper around `forward`, expect this module to be called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or nn.modules.module._has_any_global_hook()
    )


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Several times faster than by attribute, which counts when a model decodes."""
    own = module._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return module.weight, getattr(module, "bias", None)


def being_traced() -> bool:
    """Compilers fuse plain operations themselves, and exporters know only those."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def own_methods(kind: type, *names: str) -> tuple[tuple[str, Any], ...]:
    """Each name with the class's own method, or with None if that has been replaced already."""
    home = vars(inspect.getmodule(kind))
    methods = ((name, getattr(kind, name)) for name in names)
    return tuple(
        (name, x if getattr(x, "__globals__", None) is home else None) for name, x in methods
    )


def overridden(module: nn.Module, kind: type, methods: tuple[tuple[str, Any], ...]) -> bool:
    """Whether one of the `methods` of `kind` has been replaced, there or on the instance."""
    for name, method in methods:
        if getattr(kind, name) is not method or (name != "forward" and name in module.__dict__):
            return True
    return False


def argument_reader(kind: Any, name: str) -> Callable[[tuple, dict], Any]:
    """Finds one argument of a call to `forward`, or None, faster than binding them all."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    positional = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    place = positional.index(name) if name in positional else sys.maxsize
    return lambda args, kwargs: args[place] if place < len(args) else kwargs.get(name)
