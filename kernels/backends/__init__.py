"""The backends, in order of preference.

A backend says why it `declines` a call, and has a method for each of the six ops that fills the
buffers it is handed. Checking, allocation, seeds and autograd happen above it.
"""

from typing import Protocol

from fusedformer.kernels.backends.calls import ForwardCall
from fusedformer.kernels.backends.cuda import CudaBackend
from fusedformer.kernels.backends.native import CpuBackend
from fusedformer.kernels.backends.triton import TritonBackend


class Backend(Protocol):
    def declines(self, call: ForwardCall) -> str | None: ...


CPU = CpuBackend()
BACKENDS: dict[str, Backend] = {
    "cpu": CPU,
    "triton": TritonBackend(),
    "cuda": CudaBackend(),
}
