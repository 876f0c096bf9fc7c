"""The output projection and its cross-entropy, a few rows of logits at a time."""

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import LossCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.torch_private import any_autocast
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.scalars import lower_softcap, number
from fusedformer.kernels.ops.checks import check_tensor
from fusedformer.kernels.ops.cross_entropy import LOSS
from fusedformer.kernels.ops.kernel import needs_gradient


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    consistency: float = 0.0,
    bias: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, target)` without ever holding all the logits.

    Args:
        hidden: (..., d).
        weight: (classes, d).
        target: (...), class indices.
        label_smoothing: the share of the target spread evenly over all classes.
        ignore_index: targets of this value add no loss, and the mean does not count them.
        reduction: "mean", "sum" or "none".
        consistency: if positive, `hidden` is (2, ..., d): two passes over the same tokens under
            different dropout. Each pass also pays this multiple of its KL divergence from the
            other's prediction, which counts as a constant. The loss must be a mean or a sum.
        bias: (classes,), added to the logits.
        softcap: c, for c * tanh(logit / c), after the bias.

    Returns:
        The loss, in fp32 for 16-bit inputs.
    """
    for name, x in (("hidden", hidden), ("weight", weight), ("target", target)):
        check_tensor(name, x)
    if any_autocast():
        hidden, weight = autocast.for_matmul(hidden), autocast.for_matmul(weight)
        bias = None if bias is None else autocast.for_matmul(bias)
    if consistency:
        if hidden.dim() < 2 or hidden.shape[0] != 2:
            raise ArgumentError(
                f"consistency needs hidden to be (2, ..., d), not {tuple(hidden.shape)}"
            )
        target = target.expand(2, *target.shape)
    if weight.dim() != 2 or hidden.shape != (*target.shape, weight.shape[1]):
        raise ArgumentError(
            "hidden must be (..., d), weight (classes, d) and target (...), "
            f"not {tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}"
        )
    if target.dtype not in (torch.int64, torch.int32):
        raise ArgumentError(f"target must hold int64 or int32 class indices, not {target.dtype}")
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')

    summed, labels = reduction != "none", target.reshape(-1).long()
    call = LossCall(
        hidden=hidden.reshape(target.numel(), weight.shape[1]),
        weight=weight,
        bias=bias,
        target=labels,
        row_scales=None,
        smoothing=number("label_smoothing", label_smoothing),
        ignore_index=int(ignore_index),
        consistency=number("consistency", consistency),
        softcap=lower_softcap(softcap),
        summed=summed,
        hidden_gradient=summed and needs_gradient(hidden),
        weight_gradient=summed and needs_gradient(weight),
        bias_gradient=summed and needs_gradient(bias),
    )
    loss = LOSS(call)[0]
    if reduction == "none":
        return loss.view(target.shape)
    if reduction == "sum":
        return loss
    # As in torch, the mean of nothing is NaN and its gradients are zero.
    count = (labels != ignore_index).sum()
    return torch.where(count > 0, loss / count.clamp(min=1), torch.nan)
