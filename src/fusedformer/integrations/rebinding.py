"""Moves the attention and the rotary embedding of a `transformers` model onto the kernels.

Both are global names inside an attention module's `forward`. The module gets a copy of that
function in which the names mean ours. The configuration keeps its implementation, so masks and
every branch on that name stay as they were, and a call that we cannot serve goes where it went.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.integrations import huggingface
from fusedformer.integrations.padding import PackedMask
from fusedformer.integrations.payoff import is_host_bound, lacks_kernels, stock_is_faster
from fusedformer.integrations.probing import Sandbox, agree
from fusedformer.integrations.variants import (
    Forward,
    Recipe,
    argument_reader,
    being_traced,
)
from fusedformer.kernels.backends.calls import KERNEL_DTYPES
from fusedformer.kernels.backends.dispatch import MAX_HEAD_SIZE, portable_trace
from fusedformer.kernels.backends.masking import CAUSAL_FROM_START, EVERYTHING
from fusedformer.kernels.backends.torch_private import under_transform
from fusedformer.kernels.functional.rotary import rotary

_TABLE = "ALL_ATTENTION_FUNCTIONS"
_SDPA_HOME = "transformers.integrations.sdpa_attention"
_COLLECTOR_HOME = "transformers.utils.output_capturing"
_ROTARY_ARITHMETIC = {
    *("unsqueeze", "mul", "add", "sub", "neg", "cat", "chunk", "getitem"),
    *("shape", "to", "float", "dtype"),
}


@dataclass(frozen=True)
class Attention(Recipe):
    # Whether the model declares that attention's arguments say all that its eager function does.
    moves_eager: bool
    rotary: str | None  # the global name of a function that rotates queries and keys

    def moves(self, name: str) -> bool:
        """Whether we serve the implementation of this name."""
        return name in ("sdpa", huggingface.NAME) or (name == "eager" and self.moves_eager)

    def forward(self, stock: Any) -> Forward:
        probed, names = stock.forward, inspect.unwrap(stock.forward).__globals__
        ours: dict[str, Any] = {_TABLE: _Table(names[_TABLE], self)}
        if self.rotary:
            ours[self.rotary] = partial(_rotate, names[self.rotary])
        rebound = _rebind(probed, ours)
        wants_weights = argument_reader(stock, "output_attentions")

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if stock.forward is not probed or portable_trace() or wants_weights(args, kwargs):
                return stock.forward(module, *args, **kwargs)
            return rebound(module, *args, **kwargs)

        return forward


def recognise(module: nn.Module, moves_eager: bool) -> Attention | None:
    """Raises if `forward` is wrapped in a way that we cannot copy."""
    function = inspect.unwrap(type(module).forward)
    used = function.__code__.co_names
    if _TABLE not in used or "get_interface" not in used:
        return None
    _rebind(type(module).forward, {})
    names = function.__globals__
    rotating = (name for name in used if name in names and _is_rotary(names[name]))
    return Attention(moves_eager, next(rotating, None))


def _rebind(function: Any, names: dict[str, Any]) -> Forward:
    """A copy of a function, under copies of its decorators, that sees other globals."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # Given a module's name, torch.compile would look the globals up there.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | names
    else:
        place = [cell.cell_contents is inner for cell in cells].index(True)
        cells = (*cells[:place], CellType(_rebind(inner, names)), *cells[place + 1 :])
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Table:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, theirs: Any, recipe: Attention) -> None:
        self.theirs, self.recipe = theirs, recipe

    def __getitem__(self, name: str) -> Callable:
        return self.theirs[name]

    def get_interface(self, name: str, default: Callable) -> Callable:
        theirs = self.theirs.get_interface(name, default)
        replaced = name == "sdpa" and getattr(theirs, "__module__", None) != _SDPA_HOME
        return (
            partial(_attend, theirs, name) if self.recipe.moves(name) and not replaced else theirs
        )


def _attend(
    theirs: Callable,
    name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *others: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """What `theirs`, the implementation called `name`, gives."""
    mask = attention_mask
    packed = isinstance(mask, PackedMask)
    if (
        name == "sdpa"
        and not packed
        and stock_is_faster(module, query, fuses=True, keys=key.shape[2])
    ):
        return theirs(module, query, key, value, mask, *others, **options)
    ours = not others and _can_serve(theirs, name, module, query, options)
    if packed:
        if ours and mask.causal is not None and options.get("position_bias") is None:
            return mask.attend(query, key, value, options), None
        padded = (mask.unpack_heads(x) for x in (query, key, value))
        out = _attend(theirs, name, module, *padded, mask.padded, *others, **options)[0]
        return mask.packing.pack(out), None
    if not ours or name == huggingface.NAME:
        return theirs(module, query, key, value, mask, *others, **options)

    band = EVERYTHING
    if name == "sdpa" and mask is None and query.shape[2] > 1:
        causal = options.get("is_causal")
        if getattr(module, "is_causal", True) if causal is None else causal:
            band = CAUSAL_FROM_START
    return huggingface.attend_batch(query, key, value, mask, band, options), None


def _can_serve(theirs: Callable, name: str, module: Any, query: Tensor, options: dict) -> bool:
    if lacks_kernels(query) or query.dtype not in KERNEL_DTYPES or query.shape[-1] > MAX_HEAD_SIZE:
        return False
    unknown = huggingface.unknown_arguments(options)
    if name == huggingface.NAME:
        return not unknown
    if name == "eager" and _may_want_weights(module):
        return False
    unknown = [argument for argument in unknown if _reads(theirs, argument)]
    if name == "sdpa":  # it refuses or ignores these
        unknown += [x for x in ("softcap", "s_aux", "sinks") if options.get(x) is not None]
    if unknown and not being_traced():
        warnings.warn(
            f"fusedformer leaves attention with {unknown[0]} to transformers", stacklevel=2
        )
    return not unknown


def _reads(function: Any, argument: str) -> bool:
    """Whether a function names this, as a parameter or as a key of its `kwargs`."""
    code = inspect.unwrap(function).__code__
    return argument in code.co_varnames or argument in code.co_consts


def _may_want_weights(module: Any) -> bool:
    """Where attention is not told so, a hook collects them: the user's or transformers'."""
    config = getattr(module, "config", None)
    if getattr(config, "output_attentions", False):
        return True
    for hook in module._forward_hooks.values():
        # In training a layer may be replayed, when the collector has gone.
        if getattr(hook, "__module__", None) != _COLLECTOR_HOME or module.training:
            return True
        if any(
            "attentions" in key
            for key in sys.modules[_COLLECTOR_HOME]._active_collector.get() or ()
        ):
            return True
    return False


def _is_rotary(function: Any) -> bool:
    """Whether `function(q, k, cos, sin)` turns each half of a head towards the other."""
    try:
        called = function.forward if isinstance(function, nn.Module) else function
        if list(inspect.signature(called).parameters)[2:4] != ["cos", "sin"]:
            return False
        q, k, (cos, sin) = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.randn(2, 2, 3, 8)
        with Sandbox(_ROTARY_ARITHMETIC, q, k, cos, sin):
            found = function(q, k, cos, sin)
    except Exception:
        return False
    turned = [torch.cat((-x[..., 4:], x[..., :4]), -1) for x in (q, k)]
    expected = [x * cos[:, None] + y * sin[:, None] for x, y in zip((q, k), turned, strict=True)]
    return len(found) == 2 and all(map(agree, found, expected))


def _rotate(theirs: Callable, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and not being_traced() and _fits_rotary(*args):
        q, k, cos, sin = *args[:2], _half(args[2]), _half(args[3])
        if cos is not None and sin is not None:
            return rotary(q, cos, sin), rotary(k, cos, sin)
    return theirs(*args, **kwargs)


def _fits_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        type(q) is type(k) is type(cos) is type(sin) is Tensor
        and q.dtype == k.dtype == cos.dtype == sin.dtype
        and cos.dim() == 3
        and q.shape[2:] == k.shape[2:] == cos.shape[1:]
        and not lacks_kernels(q)
        and not (q.requires_grad and is_host_bound(q))
    )


def _half(table: Tensor) -> Tensor | None:
    """One half, if both are the same, as the kernel needs. Layers share a table, so it is kept."""
    if "_half" not in table.__dict__:
        capturing = table.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or table.is_meta or table.requires_grad or under_transform():
            return None
        first, second = table.detach()[:, None].chunk(2, -1)
        table.__dict__["_half"] = first if torch.equal(first, second) else None
    return table.__dict__["_half"]
