"""Where a model is better off with its own code than with the kernels.

A GPU finishes small work sooner than Python can ask for the next. Only the host's time counts
then, and a backward pass through Python takes longer than the few ops of torch that it replaces.
"""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedformer.kernels.backends.dispatch import note_torch
from fusedformer.kernels.backends.record import open_reports
from fusedformer.kernels.backends.steering import thread
from fusedformer.kernels.backends.table import device_traits
from fusedformer.kernels.backends.torch_private import constant_when_compiled

# With fewer elements in a layer's input, a GPU waits for the host. An estimate, not yet timed.
FEWEST_ELEMENTS = 1 << 22
# Attention over more keys than this is as much work as that many more elements.
_USUAL_KEYS = 512
HOST_BOUND = "the GPU would wait for Python on so small an input"


def lacks_kernels(x: Tensor) -> bool:
    """On such a device the reference would serve some calls, and the stock module is faster."""
    return not x.is_cpu and not _has_kernels(x.device)


@constant_when_compiled
def _has_kernels(device: torch.device) -> bool:
    traits = device_traits(device)
    return device.type in ("cuda", "meta") and "before sm_80" not in traits


def is_host_bound(x: Tensor, keys: int = 0) -> bool:
    """For attention, `x` holds the queries."""
    return (
        x.is_cuda
        and not is_compiling()
        and x.numel() * max(keys // _USUAL_KEYS, 1) < FEWEST_ELEMENTS
        and thread.forced is None
    )


def stock_is_faster(module: nn.Module, x: Tensor, *, fuses: bool, keys: int = 0) -> bool:
    """`fuses` says that a kernel stands for several of torch's ops, and so wins in inference.

    A checkpoint may first run without gradients. Its replay must drop the same elements, so
    `training` alone decides wherever there can be dropout.
    """
    if x.is_cpu:
        return False
    if not is_host_bound(x, keys) or (fuses and not (module.training or torch.is_grad_enabled())):
        return not _has_kernels(x.device)
    if open_reports:
        note_torch(type(module).__name__, HOST_BOUND)
    return True
