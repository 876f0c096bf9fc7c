"""The output projection and its cross-entropy, a few rows of logits at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels import autocast
from fusedformer.kernels.checks import ArgumentError, check_alike, check_device, check_float
from fusedformer.kernels.dispatch import under_transform
from fusedformer.kernels.ops.registry import needs_plain_backward
from fusedformer.kernels.reference import widen, without_autocast
from fusedformer.kernels.softmax import masked_softmax

# Logits per chunk: a CPU's stay in its cache, and a GPU's are enough to fill it.
_CPU_CHUNK, _GPU_CHUNK = 1 << 22, 1 << 26


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, target)` without ever holding all the logits.

    Args:
        hidden: (..., d).
        weight: (classes, d).
        target: (...), class indices.
        label_smoothing: the share of the target spread evenly over all classes.
        ignore_index: targets of this value add no loss, and the mean does not count them.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss, in fp32 for 16-bit inputs.
    """
    check_float("hidden", hidden)
    if torch._C._is_any_autocast_enabled():
        hidden, weight = autocast.for_matmul(hidden), autocast.for_matmul(weight)
    check_alike("weight", weight, "hidden", hidden)
    check_device("target", target, "hidden", hidden)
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
    options = (float(label_smoothing), ignore_index)
    if under_transform():
        loss = _plain_losses(rows, weight, labels, *options)
        loss = loss if reduction == "none" else loss.sum()
    else:
        loss = _Loss.apply(
            rows, weight, labels, *options, reduction != "none", torch.is_grad_enabled()
        )
    if reduction == "none":
        return loss.view(target.shape)
    if reduction == "sum":
        return loss
    # As in torch, the mean of nothing is NaN and its gradients are zero.
    count = (labels != ignore_index).sum()
    return torch.where(count > 0, loss / count.clamp(min=1), torch.nan)


def _plain_losses(
    hidden: Tensor, weight: Tensor, target: Tensor, smoothing: float, ignore_index: int
) -> Tensor:
    logits = widen(hidden @ weight.T)
    return F.cross_entropy(
        logits, target, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
    )


def _allocate(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    row_scales: Tensor | None,
    smoothing: float,
    ignore_index: int,
    hidden_gradient: bool,
    weight_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that is not wanted is empty."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (
        hidden.new_empty(target.shape, dtype=wide),
        hidden.new_empty(hidden.shape if hidden_gradient else 0),
        weight.new_zeros(weight.shape if weight_gradient else 0, dtype=wide),
    )


@torch.library.custom_op("fusedformer::linear_cross_entropy", mutates_args=())
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    row_scales: Tensor | None,
    smoothing: float,
    ignore_index: int,
    hidden_gradient: bool,
    weight_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum, weighted by `row_scales` if given."""
    losses, d_hidden, d_weight = _allocate(
        hidden,
        weight,
        target,
        row_scales,
        smoothing,
        ignore_index,
        hidden_gradient,
        weight_gradient,
    )
    classes = len(weight)
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)[:, None]
    if target.is_cpu and ((target < 0) | (target >= classes)).any():
        raise IndexError(f"target holds an index outside the {classes} classes")
    scales = (~ignored if row_scales is None else ~ignored * row_scales)[:, None]
    # With fewer rows than the width, the products would wait on the weight matrix.
    step = max((_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // max(classes, 1), weight.shape[1])
    with without_autocast(hidden):
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = widen(hidden[rows] @ weight.T)
            probabilities = masked_softmax(logits)
            # The target's probability may underflow, but the largest cannot.
            expected = logits.gather(1, target[rows])[:, 0]
            if smoothing:
                expected = expected.lerp(logits.mean(-1), smoothing)
            losses[rows] = logits.amax(-1) - expected - probabilities.amax(-1).log()
            if not (hidden_gradient or weight_gradient):
                continue
            d_logits = probabilities.sub_(smoothing / classes)
            d_logits.scatter_(1, target[rows], d_logits.gather(1, target[rows]) - (1 - smoothing))
            d_logits = d_logits.to(hidden.dtype)
            # The scales go on the narrow side of each product, which saves a pass over the logits.
            if hidden_gradient:
                d_hidden[rows] = d_logits @ weight * scales[rows]
            if weight_gradient:
                scaled = (hidden[rows] * scales[rows]).to(hidden.dtype)
                if hidden.dtype == d_weight.dtype:
                    d_weight.addmm_(d_logits.T, scaled)
                else:
                    d_weight += d_logits.T @ scaled
    return losses.masked_fill_(ignored, 0), d_hidden, d_weight


_sweep.register_fake(_allocate)


class _Loss(torch.autograd.Function):
    """A summed loss takes its gradients in the forward pass, so the logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        smoothing: float,
        ignore_index: int,
        summed: bool,
        training: bool,
    ) -> Tensor:
        ctx.options, ctx.summed = (smoothing, ignore_index), summed
        wanted = [summed and training and need for need in ctx.needs_input_grad[:2]]
        losses, d_hidden, d_weight = _sweep(hidden, weight, target, None, *ctx.options, *wanted)
        ctx.save_for_backward(hidden, weight, target, d_hidden, d_weight)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple:
        hidden, weight, target, d_hidden, d_weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        if not torch.compiler.is_compiling() and needs_plain_backward(d_loss):
            pull_back = torch.func.vjp(
                lambda h, w: _plain_losses(h, w, target, *ctx.options), hidden, weight
            )[1]
            d_hidden, d_weight = pull_back(d_loss.expand(target.shape))
        elif ctx.summed:
            d_hidden, d_weight = d_hidden * d_loss, d_weight * d_loss
        else:
            _, d_hidden, d_weight = _sweep(hidden, weight, target, d_loss, *ctx.options, *wanted)
        return d_hidden if wanted[0] else None, d_weight if wanted[1] else None, *[None] * 5
