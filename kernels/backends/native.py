"""Loads and calls the compiled libraries."""

import platform
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import (
    ForwardCall,
    LayerNormBackwardCall,
    LayerNormCall,
    LinearCall,
)

KERNEL_NAMES = tuple(
    f"{op}_{direction}"
    for op in ("attention", "softmax", "layer_norm")
    for direction in ("forward", "backward")
)
_DIRECTORY = Path(__file__).parent


def load_library(path: Path) -> SimpleNamespace:
    import tvm_ffi

    try:
        module = tvm_ffi.load_module(str(path))
    except (RuntimeError, ValueError) as error:
        raise ImportError(
            f"cannot load fusedformer's kernels from {path}; reinstall the package. {error}"
        ) from error
    names = filter(module.implements_function, (*KERNEL_NAMES, "linear"))
    return SimpleNamespace(module=module, **{name: module[name] for name in names})


def _as_rows(x: Tensor | None) -> Tensor | None:
    """The norm kernels take a contiguous tensor, or a matrix whose rows are."""
    if x is None or x.is_contiguous():
        return x
    return x.reshape(-1, x.shape[-1]) if x.stride(-1) == 1 else x.contiguous()


class NativeBackend:
    """The six ops of a library built from csrc/."""

    def library_path(self) -> Path:
        raise NotImplementedError

    def workers(self, like: Tensor) -> int:
        raise NotImplementedError

    def gradient_parts(self, rows: int, width: int, workers: int) -> int:
        """Into how many fp32 partial sums a norm's parameter gradients are gathered."""
        return 1

    @cached_property
    def library(self) -> SimpleNamespace:
        return load_library(self.library_path())

    def attention_forward(self, call: Any, *rest: Any) -> None:
        self.library.attention_forward(*call, *rest, self.workers(call[0]))

    def attention_backward(self, call: Any, *rest: Any) -> None:
        self.library.attention_backward(*call, *rest, self.workers(call[0]))

    def softmax_forward(self, call: Any, *rest: Any) -> None:
        self.library.softmax_forward(*call, *rest, self.workers(call[0]))

    def softmax_backward(self, call: Any, *rest: Any) -> None:
        self.library.softmax_backward(*call, *rest, self.workers(call[0]))

    def layer_norm_forward(self, call: LayerNormCall, *outputs: Tensor | None) -> None:
        self.library.layer_norm_forward(
            _as_rows(call.x), _as_rows(call.residual), *call[2:], *outputs, self.workers(call.x)
        )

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
        self.library.layer_norm_backward(
            _as_rows(call.sum), call.weight, call.moments, _as_rows(call.d_out),
            _as_rows(call.d_sum_out), *call[5:], d_sum, d_x, partials, workers,
        )  # fmt: skip
        if partials is not None and parts > 1:
            torch.sum(partials, 0, out=d_parameters)


class CpuBackend(NativeBackend):
    @property
    def instruction_set(self) -> str:
        """Follows torch's choice, and so also its ATEN_CPU_CAPABILITY variable."""
        capability = torch.backends.cpu.get_cpu_capability().lower()
        built = platform.machine() == "x86_64" and capability in ("avx2", "avx512")
        return capability if built else "baseline"

    def library_path(self) -> Path:
        return _DIRECTORY / f"cpu_{self.instruction_set}.so"

    def workers(self, like: Tensor) -> int:
        return torch.get_num_threads()

    def declines(self, call: ForwardCall) -> str | None:
        main = call[0]
        # Meta tensors only reach the fake rule, which is the same for every backend.
        return None if main.is_cpu or main.is_meta else f"the tensors are on {main.device}"

    @cached_property
    def outruns_blas(self) -> bool:
        """torch's x86 builds multiply through MKL, which keeps its best code for Intel's chips."""
        return (
            self.instruction_set != "baseline"
            and torch.backends.mkl.is_available()
            and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        )

    def linear(self, call: LinearCall, out: Tensor, add: bool = False) -> None:
        """With `add`, the product is added to `out`."""
        self.library.linear(*call, out, add, self.workers(out))
