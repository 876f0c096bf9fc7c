"""The loss op: it sweeps over the logits a few rows at a time, taking the gradients as it goes."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import CPU, reference
from fusedformer.kernels.backends.calls import LinearCall
from fusedformer.kernels.backends.dispatch import REFERENCE, choose_for_product
from fusedformer.kernels.functional.linear import linear
from fusedformer.kernels.functional.softmax import masked_softmax
from fusedformer.kernels.ops.registry import needs_plain_backward

# Logits per chunk: a CPU's stay in its cache, and a GPU's are enough to fill it.
_CPU_CHUNK, _GPU_CHUNK = 1 << 21, 1 << 26


def _allocate(
    hidden: Tensor, weight: Tensor, target: Tensor, row_scales: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that is not wanted is empty."""
    hidden_gradient, weight_gradient = options[-2:]
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (
        hidden.new_empty(target.shape, dtype=wide),
        hidden.new_empty(hidden.shape if hidden_gradient else 0, dtype=wide),
        weight.new_zeros(weight.shape if weight_gradient else 0, dtype=wide),
    )


def _less_twin(rows: Tensor) -> Tensor:
    return rows - rows.roll(len(rows) // 2, 0)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype != total.dtype:
        total += a @ b
    elif choose_for_product(a, b) == REFERENCE:
        total.addmm_(a, b)
    else:
        CPU.linear(LinearCall(a, b.T, None, False), total, add=True)


@torch.library.custom_op("fusedformer::linear_cross_entropy", mutates_args=())
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    row_scales: Tensor | None,
    smoothing: float,
    ignore_index: int,
    consistency: float,
    hidden_gradient: bool,
    weight_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum, weighted by `row_scales` if given.

    With `consistency`, the two halves of the rows are twins. Their targets cancel, so the gradient
    of their divergence is the difference of their own gradients, and needs no further product.
    """
    losses, d_hidden, d_weight = _allocate(
        hidden, weight, target, row_scales, hidden_gradient, weight_gradient
    )
    classes = len(weight)
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)[:, None]
    if target.is_cpu and ((target < 0) | (target >= classes)).any():
        raise IndexError(f"target holds an index outside the {classes} classes")
    scales = (~ignored if row_scales is None else ~ignored * row_scales)[:, None]
    # With fewer rows than the width, the products would wait on the weight matrix.
    step = max((_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // max(classes, 1), weight.shape[1])
    inputs = hidden + consistency * _less_twin(hidden) if consistency else hidden
    with reference.without_autocast(hidden):
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = reference.widen(linear(hidden[rows], weight))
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
                d_hidden[rows] = linear(d_logits, weight.T) * scales[rows]
            if weight_gradient:
                _add_product(d_weight, d_logits.T, (inputs[rows] * scales[rows]).to(hidden.dtype))
    if consistency:
        pull = consistency * _less_twin(d_hidden)
        losses += (pull * _less_twin(reference.widen(hidden))).sum(-1) / 2
        d_hidden += pull
    return losses.masked_fill_(ignored, 0), d_hidden, d_weight


_sweep.register_fake(_allocate)


class Loss(torch.autograd.Function):
    """A summed loss takes its gradients in the forward pass, so the logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        smoothing: float,
        ignore_index: int,
        consistency: float,
        summed: bool,
        training: bool,
    ) -> Tensor:
        ctx.options, ctx.summed = (smoothing, ignore_index, consistency), summed
        wanted = [summed and training and need for need in ctx.needs_input_grad[:2]]
        wanted[0] |= consistency > 0  # the divergence is read off that gradient
        losses, d_hidden, d_weight = _sweep(hidden, weight, target, None, *ctx.options, *wanted)
        ctx.save_for_backward(hidden, weight, target, d_hidden, d_weight)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple:
        hidden, weight, target, d_hidden, d_weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        if not torch.compiler.is_compiling() and needs_plain_backward(d_loss):
            pull_back = torch.func.vjp(
                lambda h, w: reference.cross_entropies(h, w, target, *ctx.options), hidden, weight
            )[1]
            d_hidden, d_weight = pull_back(d_loss.expand(target.shape))
        elif ctx.summed:
            d_hidden, d_weight = d_hidden * d_loss, d_weight * d_loss
        else:
            _, d_hidden, d_weight = _sweep(hidden, weight, target, d_loss, *ctx.options, *wanted)
        return d_hidden if wanted[0] else None, d_weight if wanted[1] else None, *[None] * 6
