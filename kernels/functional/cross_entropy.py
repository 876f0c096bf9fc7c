"""The output projection and its cross-entropy, a few rows of logits at a time."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.dispatch import explaining, under_transform
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.softmax import masked_softmax
from fusedformer.kernels.ops.checks import ArgumentError, check_alike, check_device, check_float
from fusedformer.kernels.ops.cross_entropy import Loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    consistency: float = 0.0,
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

    Returns:
        The loss, in fp32 for 16-bit inputs.
    """
    check_float("hidden", hidden)
    if torch._C._is_any_autocast_enabled():
        hidden, weight = autocast.for_matmul(hidden), autocast.for_matmul(weight)
    check_alike("weight", weight, "hidden", hidden)
    check_device("target", target, "hidden", hidden)
    if not 0 <= consistency < math.inf:
        raise ArgumentError(f"consistency must be finite and not negative, not {consistency}")
    if consistency:
        if reduction == "none" or hidden.dim() < 2 or hidden.shape[0] != 2:
            raise ArgumentError(
                "consistency needs hidden to be (2, ..., d) and a mean or a sum, "
                f"not {tuple(hidden.shape)} and {reduction!r}"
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
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")

    rows, labels = hidden.reshape(target.numel(), weight.shape[1]), target.reshape(-1).long()
    if explaining():
        masked_softmax(rows)  # the softmax names the backend; the products may be torch's
    options = (float(label_smoothing), ignore_index, float(consistency))
    if under_transform():
        loss = reference.cross_entropies(rows, weight, labels, *options)
        loss = loss if reduction == "none" else loss.sum()
    else:
        loss = Loss.apply(
            rows, weight, labels, *options, reduction != "none", torch.is_grad_enabled()
        )
    if reduction == "none":
        return loss.view(target.shape)
    if reduction == "sum":
        return loss
    # As in torch, the mean of nothing is NaN and its gradients are zero.
    count = (labels != ignore_index).sum()
    return torch.where(count > 0, loss / count.clamp(min=1), torch.nan)
