"""`masked_softmax`: check the arguments, lower them and run a backend."""

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import SoftmaxCall
from fusedformer.kernels.backends.dispatch import REFERENCE, choose
from fusedformer.kernels.backends.dropout import lower_dropout
from fusedformer.kernels.backends.masking import lower_band, merge_batch_axes
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.ops.checks import check_broadcasts, check_device, check_float, check_length
from fusedformer.kernels.ops.softmax import SOFTMAX


def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(softmax(scale * x, masked)) over the last axis. A wholly hidden row gives zeros.

    Args:
        x: scores of any shape.
        mask: broadcasts to `x`. A bool mask is True where visible. A float mask is added after
            scaling, and is differentiable.
        scale: multiplies `x`.
        causal: hides later columns, with the last row aligned to the last column.
        dropout_p: the probability of dropping a weight.
    """
    check_float("x", x)
    if torch._C._is_any_autocast_enabled():
        x = autocast.for_reduction(x)
    shape = x.shape
    for length in shape[-2:]:
        check_length("x", length)
    if mask is not None:
        check_device("mask", mask, "x", x)
        if mask.dtype != torch.bool:
            check_float("mask", mask)
        check_broadcasts("mask", mask, shape)
        if mask.dtype == torch.float64 and x.dtype != torch.float64:
            mask = mask.float()
    reshaped = not 1 <= len(shape) <= 4
    if reshaped:
        x = x.flatten(0, -4) if shape else x[None]
        mask = None if mask is None else merge_batch_axes(mask, shape)

    keep_undropped = dropout_p != 0 and (
        torch.is_grad_enabled() and (x.requires_grad or (mask is not None and mask.requires_grad))
    )
    call = SoftmaxCall(
        x, mask, *lower_band(causal, None), float(scale), bool(keep_undropped),
        *lower_dropout(dropout_p, x),
    )  # fmt: skip
    backend = choose(call, empty=x.numel() == 0)
    out = reference.softmax(call) if backend == REFERENCE else SOFTMAX(backend, call)[0]
    return out.reshape(shape) if reshaped else out
