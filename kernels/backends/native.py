"""Loads and calls the compiled libraries."""

from collections.abc import Container
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import KERNELS, LayerNormBackwardCall, LayerNormCall

# What every native library has.
KERNEL_NAMES = tuple(
    f"{op}_{direction}"
    for op in ("attention", "softmax", "layer_norm")
    for direction in ("forward", "backward")
)


def argument_names(kernel: str) -> str:
    """Goes with every call, so that the library reads each argument by name and checks its type."""
    description = KERNELS[kernel]
    return " ".join([*description.inputs, *description.buffers, "workers"]).replace("?", "")


def load_library(path: Path, with_scratch: Container[str] = ()) -> SimpleNamespace:
    """The kernels in `with_scratch` also take scratch memory, and return the bytes they need."""
    import tvm_ffi

    try:
        module = tvm_ffi.load_module(str(path))
    except (RuntimeError, ValueError) as error:
        raise ImportError(
            f"cannot load fusedformer's kernels from {path}; reinstall the package. {error}"
        ) from error
    # A string that has been through the FFI is not copied again on each call.
    lists = tvm_ffi.Array(
        [argument_names(name) + " scratch" * (name in with_scratch) for name in KERNELS]
    )
    functions = {
        name: partial(module[f"named_{name}"], names)
        for name, names in zip(KERNELS, lists, strict=True)
        if module.implements_function(f"named_{name}")
    }
    if not functions:
        raise ImportError(f"{path} is from another release of fusedformer; reinstall the package")
    return SimpleNamespace(module=module, **functions)


def as_rows(x: Any) -> Any:
    """Kernels that work row by row take a contiguous tensor, or a matrix whose rows are."""
    if x is None or x.is_contiguous():
        return x
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class NativeBackend:
    """The kernels of a library built from csrc/."""

    def library_path(self) -> Path:
        raise NotImplementedError

    def workers(self, like: Tensor) -> int:
        raise NotImplementedError

    def offers(self, kernel: str) -> bool:
        return hasattr(type(self), kernel)

    def gradient_parts(self, rows: int, width: int, workers: int) -> int:
        """Into how many fp32 partial sums a norm's parameter gradients are gathered."""
        return 1

    @cached_property
    def library(self) -> SimpleNamespace:
        return load_library(self.library_path())

    def attention_forward(self, call: Any, *rest: Any) -> None:
        self.library.attention_forward(*call, *rest, self.workers(call.q))

    def attention_backward(self, call: Any, *rest: Any) -> None:
        self.library.attention_backward(*call, *rest, self.workers(call.q))

    def softmax_forward(self, call: Any, *rest: Any) -> None:
        self.library.softmax_forward(*call, *rest, self.workers(call.x))

    def softmax_backward(self, call: Any, *rest: Any) -> None:
        self.library.softmax_backward(*call, *rest, self.workers(call.d_out))

    def layer_norm_forward(
        self, call: LayerNormCall, out: Tensor, total: Tensor | None, moments: Tensor | None
    ) -> None:
        if not (
            call.x.is_contiguous() and (call.residual is None or call.residual.is_contiguous())
        ):
            call = call._replace(x=as_rows(call.x), residual=as_rows(call.residual))
        self.library.layer_norm_forward(*call, out, total, moments, self.workers(out))

    def layer_norm_backward(
        self,
        call: LayerNormBackwardCall,
        d_sum: Tensor,
        d_x: Tensor | None,
        d_parameters: Tensor | None,
    ) -> None:
        workers = self.workers(d_sum)
        parts = self.gradient_parts(call.moments.shape[0], d_sum.shape[-1], workers)
        partials = d_parameters
        if d_parameters is not None and parts > 1:
            partials = d_parameters.new_empty((parts, *d_parameters.shape))
        total, d_out, d_sum_out = as_rows(call.sum), as_rows(call.d_out), as_rows(call.d_sum_out)
        if total is not call.sum or d_out is not call.d_out or d_sum_out is not call.d_sum_out:
            call = call._replace(sum=total, d_out=d_out, d_sum_out=d_sum_out)
        self.library.layer_norm_backward(*call, d_sum, d_x, partials, workers)
        if partials is not None and parts > 1:
            torch.sum(partials, 0, out=d_parameters)
