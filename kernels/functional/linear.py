"""`linear`: the projections around attention, which are most of a Transformer's arithmetic."""

import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends.calls import LinearCall
from fusedformer.kernels.backends.dispatch import REFERENCE, choose_for_product
from fusedformer.kernels.ops.linear import LINEAR


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False
) -> Tensor:
    """A drop-in for `torch.nn.functional.linear`, followed by a ReLU on request.

    A kernel serves most fp32 products on AMD processors. Every other call goes to torch.
    """
    if not _fits(input, weight, bias) or choose_for_product(input, weight) == REFERENCE:
        out = F.linear(input, weight, bias)
        return out.relu_() if relu else out
    if input.ndim == 2:
        return LINEAR("cpu", LinearCall(input, weight, bias, bool(relu)))
    out = LINEAR("cpu", LinearCall(input.reshape(-1, input.shape[-1]), weight, bias, bool(relu)))
    return out.view(*input.shape[:-1], -1)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether this is the usual call. torch serves the others, or says what is wrong with them."""
    return (
        isinstance(x, Tensor)
        and _alike(weight, x, 2)
        and not x.is_nested
        and x.ndim > 0
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (_alike(bias, x, 1) and bias.shape[0] == weight.shape[0]))
    )


def _alike(tensor: Tensor, x: Tensor, axes: int) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.ndim == axes
        and tensor.dtype == x.dtype
        and tensor.is_cpu == x.is_cpu
    )
