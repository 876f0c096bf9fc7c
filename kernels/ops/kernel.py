"""The one way into a kernel.

Compiled, exported and traced programs, and anything that watches torch's dispatcher, come through
a `torch.library` op. A plain eager call skips the dispatcher, which costs more than a small kernel.
Both pass the same checks, and what those find is remembered for calls of the same signature.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusedformer.kernels.backends import BACKENDS, dispatch, reference, torch_ops
from fusedformer.kernels.backends.calls import KERNELS, Description
from fusedformer.kernels.backends.dispatch import keep_plan, plans
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.record import open_reports
from fusedformer.kernels.backends.steering import thread
from fusedformer.kernels.backends.torch_private import (
    TRACED_TENSORS,
    deterministic,
    direct_apply,
    flop_registries,
    is_batched_gradient,
    under_transform,
    watched,
)
from fusedformer.kernels.ops.shortcut import Inferred
from fusedformer.kernels.ops.storage import check_storage, materialised, signature

_LIBRARY = torch.library.Library("fusedformer", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
}
_COMPOSITES = {"torch": torch_ops, "reference": reference}
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


def _getter(places: list[int]) -> Callable[[tuple], tuple]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Kernel:
    """The op `fusedformer::name`. A subclass says how to check a call and allocate its buffers."""

    name: str
    description: Description

    def __init__(self) -> None:
        self.description = description = getattr(self, "description", None) or KERNELS[self.name]
        self._names = list(description.inputs)
        kinds = [_SCHEMA_TYPES[kind] for kind in description.inputs.values()]
        self._required = {name for name, kind in description.inputs.items() if kind is Tensor}
        self._tensors = _getter([i for i, kind in enumerate(kinds) if "Tensor" in kind])
        self._options = _getter([i for i, kind in enumerate(kinds) if "Tensor" not in kind])

        for name in description.updates:
            kinds[self._names.index(name)] = f"Tensor({name}!)"

        # The backend stands before the fields that have defaults.
        parameters = [f"{kind} {name}" for kind, name in zip(kinds, self._names, strict=True)]
        defaults = [] if description.extras else [*description.call._field_defaults.values()]
        self._backend_at = at = len(parameters) - len(defaults)
        optional = [f"{x}={value}" for x, value in zip(parameters[at:], defaults, strict=True)]
        returns = ", ".join("Tensor" + "?" * name.endswith("?") for name in description.buffers)
        inputs = ", ".join([*parameters[:at], "str backend", *optional])
        _LIBRARY.define(f"{self.name}({inputs}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(torch.ops.fusedformer, self.name).default
        _LIBRARY.impl(self.name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        _FLOP_FORMULAS[self.op.overloadpacket] = self._count_flops

    def check(self, call: Any, *extras: Any) -> None:
        """Raises unless a kernel can take these shapes, dtypes, devices and options."""
        raise NotImplementedError

    def allocate(self, call: Any, *extras: Any) -> Any:
        """The buffers, and so also the rule for fake tensors."""
        raise NotImplementedError

    def adopt(self, call: Any) -> Any:
        """Mends the fields that a stored program may hold from the time of its tracing."""
        return call

    def flops(self, call: Any) -> int:
        """Those of matrix products, which are all that torch counts."""
        return 0

    def fill(self, backend: str, call: Any, *rest: Any) -> Any:
        """Takes the extras and then the buffers.

        A backend may give a quicker way to do the same again: a function of just the tensors,
        which must be laid out and aligned as these are.
        """
        return getattr(BACKENDS[backend], self.name)(call, *rest)

    def on(self, backend: str, call: Any, extras: tuple = ()) -> Any:
        """Runs on a backend that is already settled, as in a backward pass."""
        key = None if is_compiling() or watched() else self._signature(backend, call + extras)
        if key is None:
            return self._through_dispatcher(backend, call + extras)
        if key not in plans:
            self._admit(backend, call, extras)
            keep_plan(key, True)
        return self._run(backend, call, extras)

    def _signature(self, backend: str, inputs: tuple) -> tuple | None:
        return signature(self._tensors(inputs), (self, backend, self._options(inputs)))

    def _check_all(self, call: Any, extras: tuple = ()) -> None:
        for name, x in zip(self._names, call + extras, strict=True):
            if x is None and name in self._required:
                raise TypeError(f"{name} must be a tensor, not None")
        self.check(call, *extras)
        if not is_compiling():
            for name, x in zip(self._names, call + extras, strict=True):
                check_storage(name, x)

    def _admit(self, backend: str, call: Any, extras: tuple) -> None:
        self._check_all(call, extras)
        if reason := dispatch.refusal(backend, self.kernel_needed, call):
            raise ArgumentError(f'the "{backend}" backend cannot serve {self.name}: {reason}')

    @property
    def kernel_needed(self) -> str:
        return self.name

    def _run(self, backend: str, call: Any, extras: tuple = ()) -> Any:
        buffers = self.allocate(call, *extras)
        self.fill(backend, call, *extras, *(buffers if type(buffers) is tuple else (buffers,)))
        return buffers

    def _through_dispatcher(self, backend: str, inputs: tuple) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for registry in flop_registries():
                registry.update(_FLOP_FORMULAS)
        return self.op(*inputs[: self._backend_at], backend, *inputs[self._backend_at :])

    def _parse(self, arguments: tuple) -> tuple[str, Any, tuple]:
        at, call_type = self._backend_at, self.description.call
        inputs, count = arguments[:at] + arguments[at + 1 :], len(call_type._fields)
        return arguments[at], call_type(*inputs[:count]), inputs[count:]

    def _implementation(self, *arguments: Any) -> Any:
        backend, call, extras = self._parse(arguments)
        key = self._signature(backend, call + extras)
        if key is None:
            backend, call, extras = self._parse(tuple(map(materialised, arguments)))
        if key not in plans:
            if call[0] is not None and not call[0].numel() and call[0].shape[-1]:
                return self._without_rows(call, extras)
            self._admit(backend, call, extras)
            keep_plan(key, True)
        call = self.adopt(call)
        self._note(backend, call)
        return self._run(backend, call, extras)

    def _without_rows(self, call: Any, extras: tuple) -> Any:
        """A stored program may be given an empty batch. Whatever sums over it is zero."""
        self._check_all(call, extras)
        buffers = self.allocate(call, *extras)
        for buffer in buffers if type(buffers) is tuple else (buffers,):
            if buffer is not None:
                buffer.zero_()
        return buffers

    def _note(self, backend: str, call: Any) -> None:
        pass

    def _fake(self, *arguments: Any) -> Any:
        _, call, extras = self._parse(arguments)
        return self.allocate(call, *extras)

    def _count_flops(self, *arguments: Any, **_: Any) -> int:
        return self.flops(self._parse(arguments)[1])


class Op(Kernel):
    """A forward kernel, with the choice of its backend and its autograd rule."""

    formula: str  # its name in the backends "torch" and "reference"
    differentiable: int  # how many of the call's first fields may get gradients

    def __init__(self) -> None:
        super().__init__()

        def forward(ctx: Any, *arguments: Any) -> Any:
            call, backend = arguments[-2:]
            outputs = self._run(backend, call)
            self._set_up(ctx, backend, call, outputs)
            return outputs

        def set_up_op(ctx: Any, inputs: tuple, output: Any) -> None:
            backend, call, _ = self._parse(inputs)
            self._set_up(ctx, backend, self.adopt(call), output)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        self.function: Any = type(f"fusedformer_{self.name}", (torch.autograd.Function,), methods)
        self._apply = direct_apply(self.function)
        torch.library.register_autograd(
            self.op, self._backward, setup_context=set_up_op, lib=_LIBRARY
        )

    def remember(self, ctx: Any, call: Any, outputs: Any) -> None:
        """Saves what `gradients` needs."""
        raise NotImplementedError

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        """Those of the call's first fields. An output that was not used has None."""
        raise NotImplementedError

    def allocate_lean(self, call: Any) -> Any:
        """The buffers, with None for what only a backward pass reads. The CPU can do without."""
        return self.allocate(call)

    def compose(self, backend: str, call: Any) -> Any:
        """Runs on "torch" or "reference", and gives as many of the outputs as users can see."""
        return getattr(_COMPOSITES[backend], self.formula)(call)

    def again(self, backend: str, call: Any) -> Any:
        """Runs within a backward pass, and can itself be differentiated."""
        if torch.is_grad_enabled():
            return self._through_dispatcher(backend, call)
        return self.on(backend, call)

    def has_kernel_on(self, backend: str) -> bool:
        return backend in BACKENDS

    def __call__(self, call: Any) -> Any:
        if is_compiling() or watched():
            return self._plan(call, None)(call)
        state = (self, thread.forced, torch.is_grad_enabled(), deterministic(), self._options(call))
        key = signature(self._tensors(call), state)
        plan = plans.get(key)
        if plan is None or open_reports:
            plan = self._plan(call, key)
            keep_plan(key, plan)
        return plan(call)

    def _plan(self, call: Any, key: tuple | None) -> Callable[[Any], Any]:
        self._check_all(call)
        backend = dispatch.choose(self.kernel_needed, call)
        if self.has_kernel_on(backend) and key is None:
            # The op's implementation tells the reports, but tensors without values never reach it.
            if call[0].is_meta or isinstance(call[0], TRACED_TENSORS):
                self._note(backend, call)
            return partial(self._through_dispatcher, backend)
        self._note(backend, call)
        if not self.has_kernel_on(backend):
            return partial(self.compose, backend)
        if needs_gradient(*call[: self.differentiable]):
            return partial(self._train, backend)
        return partial(self._infer, backend)

    def _infer(self, backend: str, call: Any) -> Any:
        outputs = self.allocate_lean(call) if backend == "cpu" else self.allocate(call)
        buffers = outputs if type(outputs) is tuple else (outputs,)
        repeat = self.fill(backend, call, *buffers)
        if thread.inferred is not None:
            thread.inferred.append(Inferred(self, backend, call, buffers, repeat))
        return outputs

    def _train(self, backend: str, call: Any) -> Any:
        return self._apply(*call[: self.differentiable], call, backend)

    def _note(self, backend: str, call: Any) -> None:
        dispatch.note(self.kernel_needed, call, backend)

    def _set_up(self, ctx: Any, backend: str, call: Any, outputs: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.backend = backend
        self.remember(ctx, call, outputs)

    def _backward(self, ctx: Any, *d_outputs: Tensor | None) -> tuple:
        unused = d_outputs[0] is None and all(x is None for x in d_outputs)
        found = () if unused else self.gradients(ctx, *d_outputs)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))


def needs_plain_backward(*gradients: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched, which kernels cannot be."""
    for gradient in gradients:
        if gradient is not None and is_batched_gradient(gradient):
            return True
    return torch.is_grad_enabled() or under_transform()


def needs_gradient(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
