"""Registers a kernel as a `torch.library` op, with a shortcut for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.dispatch import PLAIN_TENSORS, under_transform

_LIBRARY = torch.library.Library("fusedformer", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
}
_PLAIN_SCALARS = frozenset({type(None), int, float, bool})


def _needs_dispatcher(arguments: tuple) -> bool:
    """Whether anything could be watching. If not, the dispatcher only costs time."""
    if torch.compiler.is_compiling():
        return True
    for argument in arguments:
        kind = type(argument)
        # The dispatcher also resolves lazy negation, of which a bare pointer knows nothing.
        if kind not in _PLAIN_SCALARS and (kind not in PLAIN_TENSORS or argument.is_neg()):
            return True
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or profiler._is_profiler_enabled
        or torch._C._is_tracing()
        or arguments[0].is_meta
    )


def needs_plain_backward(*gradients: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched, which kernels cannot be."""
    return (
        torch.is_grad_enabled()
        or under_transform()
        or any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in gradients)
    )


class Kernel:
    """The op `fusedformer::name(*call, *extras, backend)`.

    `allocate(call, *extras)` makes the outputs, and so is also the fake rule. The backend's
    method `name(call, *extras, *outputs)` fills them.
    """

    def __init__(
        self,
        name: str,
        call_type: Any,
        allocate: Callable[..., Any],
        returns: str,
        extras: str = "",
        check: Callable[[Any], None] | None = None,
    ) -> None:
        self._name, self._call_type, self._allocate, self._check = name, call_type, allocate, check
        self._fields = len(call_type._fields)
        fields = [
            f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in call_type.__annotations__.items()
        ]
        parameters = ", ".join(filter(None, [*fields, extras, "str backend"]))
        _LIBRARY.define(f"{name}({parameters}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(torch.ops.fusedformer, name).default
        _LIBRARY.impl(name, self._run_flat, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._allocate_flat, lib=_LIBRARY)

    def __call__(self, backend: str, call: Any, *extras: Any) -> Any:
        if _needs_dispatcher(call + extras):
            return self.op(*call, *extras, backend)
        return self._run(backend, call, *extras)

    def _run(self, backend: str, call: Any, *extras: Any) -> Any:
        if self._check is not None:
            self._check(call)
        outputs = self._allocate(call, *extras)
        buffers = outputs if type(outputs) is tuple else (outputs,)
        getattr(BACKENDS[backend], self._name)(call, *extras, *buffers)
        return outputs

    def _unflatten(self, arguments: tuple) -> tuple:
        return self._call_type(*arguments[: self._fields]), *arguments[self._fields : -1]

    def _run_flat(self, *arguments: Any) -> Any:
        return self._run(arguments[-1], *self._unflatten(arguments))

    def _allocate_flat(self, *arguments: Any) -> Any:
        return self._allocate(*self._unflatten(arguments))


class Differentiable:
    """A forward kernel with its autograd rule.

    `remember(ctx, call, outputs)` saves what `gradients(ctx, *output_gradients)` needs. That
    returns the gradients of the call's first `inputs` fields, and gets None for unused outputs.
    """

    def __init__(
        self,
        kernel: Kernel,
        inputs: int,
        remember: Callable[[Any, Any, tuple], None],
        gradients: Callable[..., tuple],
    ) -> None:
        def set_up(ctx: Any, call: Any, outputs: tuple, backend: str) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend = backend
            remember(ctx, call, outputs)

        def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple:
            unused = all(gradient is None for gradient in output_gradients)
            found = () if unused else gradients(ctx, *output_gradients)
            return found + (None,) * (len(ctx.needs_input_grad) - len(found))

        def set_up_op(ctx: Any, inputs: tuple, output: tuple) -> None:
            set_up(ctx, kernel._unflatten(inputs)[0], output, inputs[-1])

        def forward(ctx: Any, *arguments: Any) -> tuple:
            call, backend = arguments[-2:]
            outputs = kernel._run(backend, call)
            set_up(ctx, call, outputs, backend)
            return outputs

        torch.library.register_autograd(kernel.op, backward, setup_context=set_up_op, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.function: Any = type(
            f"fusedformer_{kernel._name}", (torch.autograd.Function,), methods
        )
        # The Python `apply` around this one only prepares for torch.func, which never gets here.
        self._apply = super(torch.autograd.Function, self.function).apply  # type: ignore[misc]
        self.op, self._kernel, self._inputs = kernel.op, kernel, inputs

    def __call__(self, backend: str, call: Any) -> Any:
        if _needs_dispatcher(call):
            return self.op(*call, backend)
        inputs = call[: self._inputs]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return self._apply(*inputs, call, backend)
        return self._kernel._run(backend, call)
