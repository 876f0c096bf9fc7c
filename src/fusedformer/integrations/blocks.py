"""Recognises modules that only wire their children into an MLP or a post-norm residual.

A stand-in runs with children that just note their calls. That gives the result as an expression,
which is matched against the few that a kernel can fuse.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.integrations import parts
from fusedformer.integrations.leaves import ACTIVATIONS
from fusedformer.integrations.probing import Call, Probed, Sandbox, run_in, settings_of, stand_in
from fusedformer.kernels.functional.gating import geglu, swiglu
from fusedformer.kernels.functional.linear import linear

# ("input", index), ("child", name, x), ("act", kind, child's name or None, x), ("add", x, y),
# ("mul", x, y) or ("half", index, x)
Expression = tuple
_GATES: dict[str, Any] = {
    "silu": swiglu,
    "gelu": geglu,
    "gelu_tanh": partial(geglu, approximate="tanh"),
}
_WIRING = {"clone", "gelu", "relu", "silu", "add", "mul", "chunk"}


@dataclass(frozen=True)
class _Mlp(Probed):
    activation: str
    activation_child: str | None
    tail: tuple[str, ...]  # the children that are then applied in turn

    def _activation_holds(self, children: dict) -> bool:
        name = self.activation_child
        return name is None or parts.activation(children[name]) == self.activation

    def _finish(self, children: dict, x: Tensor) -> Tensor:
        for name in self.tail:
            x = _apply(children[name], x)
        return x


def _apply(child: Any, x: Tensor) -> Tensor:
    """Spares a small model the cost of calling a module."""
    factors = parts.projection(child)
    if factors:
        return linear(x, *factors)
    return x if parts.dropout(child) == 0 else child(x)


@dataclass(frozen=True)
class PlainMlp(_Mlp):
    first: str

    def run(self, module: Any, *inputs: Tensor) -> Tensor | None:
        children = module._modules
        factors = parts.projection(children[self.first])
        if not factors or not self._activation_holds(children):
            return None
        return self._finish(children, linear(inputs[0], *factors, activation=self.activation))


@dataclass(frozen=True)
class GatedMlp(_Mlp):
    gate: str
    up: str | None  # None if one child gives both, the gate first
    gains_on_gpu = True

    def run(self, module: Any, *inputs: Tensor) -> Tensor | None:
        children = module._modules
        if not self._activation_holds(children):
            return None
        gate = _apply(children[self.gate], inputs[0])
        gate, up = (gate, _apply(children[self.up], inputs[0])) if self.up else gate.chunk(2, -1)
        if gate.shape != up.shape or gate.dtype != up.dtype:
            return self._finish(children, ACTIVATIONS[self.activation](gate) * up)
        return self._finish(children, _GATES[self.activation](gate, up))


@dataclass(frozen=True)
class PostNorm(Probed):
    dense: str
    dropout: str
    norm: str
    gains_on_gpu = True

    @property
    def inputs(self) -> int:
        return 2

    def run(self, module: Any, *inputs: Tensor) -> Tensor | None:
        children = module._modules
        x = _apply(children[self.dense], inputs[0])
        return parts.post_norm(x, inputs[1], children[self.dropout], children[self.norm])


def recognise(module: nn.Module, inputs: int) -> Probed | None:
    """`module` has children. It may raise on what a probe gives it."""
    expression = _trace(module, inputs, training=False)
    if expression != _trace(module, inputs, training=True):
        return None
    children, settings = module._modules, settings_of(module)
    match expression:
        case ("child", norm, ("add", a, b)) if inputs == 2:
            match sorted((a, b)):
                case [("child", dropout, ("child", dense, ("input", 0))), ("input", 1)]:
                    fits = type(children[dropout]) is nn.Dropout
                    fits = fits and isinstance(children[norm], nn.LayerNorm)
                    return PostNorm(settings, dense, dropout, norm) if fits else None
    tail: tuple[str, ...] = ()
    while expression[0] == "child":
        tail, expression = (expression[1], *tail), expression[2]
    match expression:
        case ("act", kind, child, ("child", first, ("input", 0))):
            return PlainMlp(settings, kind, child, tail, first)
        case ("mul", a, b):
            match sorted((a, b)):
                case [("act", kind, child, ("child", gate, x)), ("child", up, y)]:
                    if kind in _GATES and x == y == ("input", 0):
                        return GatedMlp(settings, kind, child, tail, gate, up)
                case [("act", kind, child, ("half", 0, x)), ("half", 1, y)]:
                    if kind in _GATES and x == y and x[0] == "child" and x[2] == ("input", 0):
                        return GatedMlp(settings, kind, child, tail, x[1], None)
    return None


def _trace(module: nn.Module, inputs: int, training: bool) -> Expression:
    """Raises on anything that an expression cannot say."""
    given = [torch.zeros(2, 3, 4) for _ in range(inputs)]
    twin, sandbox = stand_in(module), Sandbox(_WIRING, *given)

    def note(name: str, x: Tensor) -> Tensor:
        result = x.clone()
        sandbox.calls[-1] = Call("child", name, (x,), {}, result)  # in place of that clone
        return result

    twin.training = training
    for name, child in twin.named_children():
        child._compiled_call_impl = partial(note, name)
    result = run_in(sandbox, twin, *given)

    known: dict[int, Expression] = {id(x): ("input", index) for index, x in enumerate(given)}
    unused: set[int] = set()
    for call in sandbox.calls:
        operands = [x for x in call.args if isinstance(x, Tensor)]
        results = call.result if isinstance(call.result, tuple) else (call.result,)
        found = _expressions(module, call, [known[id(x)] for x in operands])
        known.update(zip(map(id, results), found, strict=True))
        unused = unused - set(map(id, operands)) | set(map(id, results))
    if unused != {id(result)}:
        raise ValueError("a call is made for its side effects")
    return known[id(result)]


def _expressions(module: Any, call: Call, operands: list[Expression]) -> list[Expression]:
    options = [*call.args[len(operands) :], *call.kwargs.values()]
    match call.name, operands, options:
        case "child", [x], []:
            kind = parts.activation(module._modules[call.function])
            return [("act", kind, call.function, x) if kind else ("child", call.function, x)]
        case "gelu", [x], ["tanh"]:
            return [("act", "gelu_tanh", None, x)]
        case "gelu" | "relu" | "silu", [x], [] | ["none"] | [False]:
            return [("act", call.name, None, x)]
        case "add" | "mul", [x, y], [] if call.result is not call.args[0]:
            return [(call.name, x, y)]
        case "chunk", [x], [2, -1]:
            return [("half", 0, x), ("half", 1, x)]
    raise ValueError(f"{call.name} is not part of a block that we fuse")
