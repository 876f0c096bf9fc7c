"""A language model's loss without its full logits.

While a model that was given labels runs, its output projection returns deferred logits. Casts,
reshapes, slices of positions and a softcap stay deferred, and `F.cross_entropy` on the result
becomes `linear_cross_entropy`. Any other use computes the logits, with their gradient.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.integrations.deferred import Deferred
from fusedformer.integrations.variants import (
    Forward,
    Recipe,
    argument_reader,
    being_traced,
    observed,
)
from fusedformer.kernels.backends.torch_private import under_transform
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.cross_entropy import linear_cross_entropy
from fusedformer.kernels.functional.linear import linear

LABEL_NAMES = ("labels", "targets")
FEWEST_LOGITS = 1 << 20  # fewer are cheaper to hold than to defer
aten = torch.ops.aten


class _Scope(threading.local):
    def __init__(self) -> None:
        self.labelled = False


_scope = _Scope()


@dataclass(frozen=True)
class Labelled(Recipe):
    """A model whose `forward` takes labels."""

    argument: str

    def forward(self, stock: Any) -> Forward:
        read_labels = argument_reader(stock, self.argument)

        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if being_traced() or read_labels(args, kwargs) is None:
                return stock.forward(model, *args, **kwargs)
            outer, _scope.labelled = _scope.labelled, True
            try:
                return stock.forward(model, *args, **kwargs)
            finally:
                _scope.labelled = outer

        return forward


@dataclass(frozen=True)
class Head(Recipe):
    """A `Linear` onto the vocabulary."""

    def forward(self, stock: Any) -> Forward:
        def forward(head: Any, input: Tensor, **kwargs: Any) -> Tensor:
            if being_traced() or not _scope.labelled or kwargs or not _worth_deferring(head, input):
                return stock.forward(head, input, **kwargs)
            factors = (input, head.weight, head.bias)
            return _Project.apply(*(x if x is None else autocast.for_matmul(x) for x in factors))

        return forward


def _worth_deferring(head: Any, x: Tensor) -> bool:
    return (
        torch.is_grad_enabled()
        and type(x) is Tensor
        and type(head.weight) is nn.Parameter
        and (x.requires_grad or head.weight.requires_grad)
        and x.dim() >= 2
        and x.shape[-1] == head.in_features
        and x.numel() // x.shape[-1] * head.out_features >= FEWEST_LOGITS
        and head.is_stock()
        and not (observed(head) or under_transform() or x.is_meta)
        # Sharding frees a parameter's storage between uses.
        and not getattr(head, "_is_fsdp_managed_module", False)
    )


class _Source:
    """The factors of some logits, shared by all the tensors that are derived from them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.factors = (hidden, weight, bias)
        self.versions = self._versions()
        self.deferred: list[weakref.ref[Callable]] | None = []  # None once they are computed

    def _versions(self) -> list[int]:
        return [x._version for x in self.factors if x is not None]

    def product(self) -> Tensor:
        if self._versions() != self.versions:
            raise RuntimeError(
                "fusedformer.patch computes logits when they are first read, and the output "
                "projection has changed since; read them before changing it"
            )
        with torch.no_grad(), torch.autocast(self.factors[0].device.type, enabled=False):
            return linear(*self.factors)

    def compute_all(self) -> None:
        """In order, so that a later write to one of them cannot reach an earlier copy."""
        deferred, self.deferred = self.deferred or [], None
        for reference in deferred:
            if (compute := reference()) is not None:
                compute()

    def keep_weights(self) -> None:
        """An optimiser is about to change them, and the caller may read the logits after that."""
        if self.deferred is not None and self._versions() == self.versions:
            hidden, weight, bias = self.factors
            with torch.enable_grad():
                self.factors = (hidden, weight.clone(), bias if bias is None else bias.clone())
            self.versions = self._versions()


class _Form(NamedTuple):
    """Logits as `outer * tanh(inner * x)`, or as `inner * x` if `outer` is None."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "_Form":
        if self.outer is None:
            return _Form(self.inner * factor)
        return _Form(self.inner, self.outer * factor)


class Logits(Deferred):
    source: _Source
    rows: Tensor  # which row of the hidden states each row of logits comes from
    form: _Form

    @staticmethod
    def of(source: _Source, rows: Tensor, form: _Form, like: Tensor, compute: Any) -> "Logits":
        # Derived logits hold this function, not the tensor: autograd may save them, and a cycle
        # through its graph would never be collected.
        compute = cache(compute)
        logits = Logits(like, source.factors[0].device, compute)
        logits.source, logits.rows, logits.form = source, rows, form
        assert source.deferred is not None
        source.deferred.append(weakref.ref(compute))
        return logits

    def value(self) -> Tensor:
        self.source.compute_all()
        return super().value()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.cross_entropy and (loss := _loss(*args, **kwargs or {})) is not None:
                return loss
            if func in _NEED_ELEMENTS:
                args = (args[0].value().detach().requires_grad_(args[0].requires_grad), *args[1:])
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        x, kwargs = args[0], kwargs or {}
        if isinstance(x, Logits) and x.source.deferred is not None:
            derived = x._derive(func, args[1:], kwargs)
            if derived is not None:
                return derived
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _derive(self, func: Any, args: tuple, kwargs: dict) -> "Logits | None":
        rows, form = self.rows, self.form
        if (
            func in (aten.mul.Tensor, aten.div.Tensor)
            and type(args[0]) in (int, float)
            and args[0] > 0
        ):
            form = form.times(args[0] if func is aten.mul.Tensor else 1 / args[0])
        elif func is aten.tanh.default and form.outer is None:
            form = _Form(form.inner, 1.0)
        elif func is aten.slice.Tensor and args and args[0] % self.dim() < rows.dim():
            rows = func(rows, args[0] % self.dim(), *args[1:])
        elif func is aten._to_copy.default:
            if (
                kwargs.get("dtype") != torch.float32
                or kwargs.get("device", self.device) != self.device
            ):
                return None
        elif func not in _KEEP_ORDER:
            return None
        like = torch.empty_strided(
            (self.storage_offset() + 1,), (1,), dtype=self.dtype, device="meta"
        ).as_strided(self.shape, self.stride(), self.storage_offset())
        like = func(like, *args, **{key: x for key, x in kwargs.items() if key != "device"})
        if like.shape[-1:] != self.shape[-1:]:
            return None
        compute = partial(_apply, func, self._compute, args, kwargs)
        return Logits.of(self.source, rows.reshape(like.shape[:-1]), form, like, compute)


def _apply(func: Any, operand: Callable[[], Tensor], args: tuple, kwargs: dict) -> Tensor:
    with torch.no_grad():
        return func(operand(), *args, **kwargs)


_KEEP_ORDER = (
    *(aten.view.default, aten._unsafe_view.default, aten.clone.default),
    *(aten.alias.default, aten.detach.default),
)
_PLAIN_STEPS = {"View", "UnsafeView", "Clone", "Alias", "Slice", "ToCopy", "Mul", "Div", "Tanh"}
# These read memory without going through the dispatcher.
_NEED_ELEMENTS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__array__),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__dlpack__, Tensor.__repr__),
}


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        source, shape = _Source(hidden, weight, bias), hidden.shape[:-1]
        rows = torch.arange(shape.numel(), device=hidden.device).view(shape)
        like = torch.empty(*shape, len(weight), dtype=hidden.dtype, device="meta")
        return Logits.of(source, rows, _Form(), like, source.product)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple:
        hidden, weight = ctx.saved_tensors
        wanted, by_row = ctx.needs_input_grad, d_logits.flatten(0, -2)
        return (
            linear(d_logits, weight.T) if wanted[0] else None,
            linear(by_row.T, hidden.flatten(0, -2).T) if wanted[1] else None,
            by_row.sum(0) if wanted[2] else None,
        )


def _loss(*args: Any, **kwargs: Any) -> Tensor | None:
    """`F.cross_entropy`'s result, or None for a call that the fused loss does not cover."""
    call = inspect.signature(F.cross_entropy).bind(*args, **kwargs)
    call.apply_defaults()
    logits, target, *unsupported = (
        call.arguments[name] for name in ("input", "target", "weight", "size_average", "reduce")
    )
    if not isinstance(logits, Logits) or any(x is not None for x in unsupported):
        return None
    source, rows, (inner, outer) = logits.source, logits.rows, logits.form
    if source.deferred is None or logits.dim() != 2 or not _gradient_is_plain(logits):
        return None
    if target.dtype != torch.int64 or target.shape != rows.shape or target.device != rows.device:
        return None

    options = {x: call.arguments[x] for x in ("ignore_index", "reduction", "label_smoothing")}
    hidden, weight, bias = source.factors
    hidden = hidden.flatten(0, -2).index_select(0, rows)
    scale = inner * (outer or 1)
    if abs(scale - 1) > 1e-12:
        hidden, bias = hidden * scale, bias if bias is None else bias * scale
    loss = linear_cross_entropy(hidden, weight, target, bias=bias, softcap=outer, **options)
    loss.register_hook(partial(_before_backward, weakref.ref(source)))
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)


def _gradient_is_plain(logits: Logits) -> bool:
    """Whether autograd would lead back to the projection by the same steps, and by no others."""
    node: Any = logits.grad_fn
    while node is not None and node.name().removesuffix("Backward0") in _PLAIN_STEPS:
        node = node.next_functions[0][0]
    return torch.is_grad_enabled() and node is not None and node.name() == "_ProjectBackward"


def _before_backward(reference: "weakref.ref[_Source]", gradient: Tensor) -> None:
    if (source := reference()) is not None:
        source.keep_weights()
