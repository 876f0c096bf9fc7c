"""Registers a kernel as a `torch.library` op, with a shortcut for plain eager calls."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.dispatch import PLAIN_TENSORS, under_transform

_LIBRARY = torch.library.Library("fusedformer", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
}


def _watched(tensors: tuple) -> bool:
    """Whether anything could be watching. If not, the dispatcher only costs time."""
    for tensor in tensors:
        # The dispatcher also resolves lazy negation, of which a bare pointer knows nothing.
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.is_neg()):
            return True
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or profiler._is_profiler_enabled
        or torch._C._is_tracing()
        or tensors[0].is_meta
    )


def needs_plain_backward(*gradients: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched, which kernels cannot be."""
    for gradient in gradients:
        if gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient):
            return True
    return torch.is_grad_enabled() or under_transform()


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
        places = [i for i, item in enumerate(parameters.split(", ")) if item.startswith("Tensor")]
        self._tensors = itemgetter(*places)
        _LIBRARY.impl(name, self._run_flat, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._allocate_flat, lib=_LIBRARY)

    def __call__(self, backend: str, call: Any, *extras: Any) -> Any:
        if torch.compiler.is_compiling() or _watched(self._tensors(call + extras)):
            return self.op(*call, *extras, backend)
        return self._run(backend, call, extras)

    def _run(self, backend: str, call: Any, extras: tuple = (), allocate: Any = None) -> Any:
        if self._check is not None:
            self._check(call)
        outputs = (allocate or self._allocate)(call, *extras)
        buffers = outputs if type(outputs) is tuple else (outputs,)
        getattr(BACKENDS[backend], self._name)(call, *extras, *buffers)
        return outputs

    def _unflatten(self, arguments: tuple) -> tuple:
        return self._call_type(*arguments[: self._fields]), *arguments[self._fields : -1]

    def _run_flat(self, *arguments: Any) -> Any:
        call, *extras = self._unflatten(arguments)
        return self._run(arguments[-1], call, tuple(extras))

    def _allocate_flat(self, *arguments: Any) -> Any:
        return self._allocate(*self._unflatten(arguments))


class Differentiable:
    """A forward kernel with its autograd rule.

    `remember(ctx, call, outputs)` saves what `gradients(ctx, *output_gradients)` needs. That
    returns the gradients of the call's first `inputs` fields, and gets None for unused outputs.
    `allocate_lean(call)` makes the outputs with None for what only a backward pass would read,
    which the CPU kernels can do without.
    """

    def __init__(
        self,
        kernel: Kernel,
        inputs: int,
        remember: Callable[[Any, Any, Any], None],
        gradients: Callable[..., tuple],
        allocate_lean: Callable[[Any], tuple] | None = None,
    ) -> None:
        def set_up(ctx: Any, call: Any, outputs: tuple, backend: str) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend = backend
            remember(ctx, call, outputs)

        def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple:
            unused = output_gradients[0] is None and all(g is None for g in output_gradients)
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
        self._allocate_lean = allocate_lean

    def __call__(self, backend: str, call: Any) -> Any:
        if torch.compiler.is_compiling() or _watched(self._kernel._tensors(call)):
            return self.op(*call, backend)
        if torch.is_grad_enabled():
            inputs = call[: self._inputs]
            for tensor in inputs:
                if tensor is not None and tensor.requires_grad:
                    return self._apply(*inputs, call, backend)
        return self._kernel._run(
            backend, call, (), self._allocate_lean if backend == "cpu" else None
        )
