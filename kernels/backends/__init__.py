"""The backends.

One with kernels has a method for each entry of `calls.KERNELS` that it offers, which fills the
buffers that it is handed. Checking, allocation, seeds and autograd happen above it. The other two,
"torch" and "reference", compute with torch's own ops under ordinary autograd.
"""

from typing import Any, Protocol

from fusedformer.kernels.backends.cpu import CpuBackend
from fusedformer.kernels.backends.cuda import CudaBackend
from fusedformer.kernels.backends.triton import TritonBackend


class Backend(Protocol):
    def offers(self, kernel: str) -> bool: ...

    def declines(self, call: Any) -> str | None:
        """Why it cannot serve this forward or backward call of a kernel that it offers."""


CPU = CpuBackend()
BACKENDS: dict[str, Backend] = {
    "cpu": CPU,
    "triton": TritonBackend(),
    "cuda": CudaBackend(),
}
# The order in which a call tries them, after those that the dispatch table puts first.
NAMES = (*BACKENDS, "torch", "reference")
