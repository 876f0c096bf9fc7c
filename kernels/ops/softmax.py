"""The softmax ops."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import SoftmaxBackwardCall, SoftmaxCall
from fusedformer.kernels.backends.dropout import apply_dropout
from fusedformer.kernels.backends.reference import widen
from fusedformer.kernels.ops.registry import Differentiable, Kernel, needs_plain_backward


def _allocate_forward(call: SoftmaxCall) -> tuple[Tensor, Tensor | None]:
    out = torch.empty_like(call.x, memory_format=torch.contiguous_format)
    return out, torch.empty_like(out) if call.keep_undropped else None


def _allocate_backward(call: SoftmaxBackwardCall) -> Tensor:
    return torch.empty_like(call.probabilities)


_FORWARD = Kernel("softmax_forward", SoftmaxCall, _allocate_forward, "(Tensor, Tensor?)")
_BACKWARD = Kernel("softmax_backward", SoftmaxBackwardCall, _allocate_backward, "Tensor")


def _remember(ctx: Any, call: SoftmaxCall, outputs: tuple[Tensor, Tensor | None]) -> None:
    out, undropped = outputs
    ctx.save_for_backward(out if call.seed is None else undropped, call.seed)
    ctx.scale, ctx.dropout_options = call.scale, call[-2:]
    ctx.mask_shape = None if call.mask is None else call.mask.shape


def _gradients(ctx: Any, d_out: Tensor | None, d_undropped: Tensor | None) -> tuple:
    probabilities, seed = ctx.saved_tensors
    dropout = (seed, *ctx.dropout_options)
    mask_gradient = ctx.needs_input_grad[1]
    # The mask is added after the scaling, so its gradient needs the unscaled one.
    scale = 1.0 if mask_gradient else ctx.scale
    if d_out is None or d_undropped is not None or needs_plain_backward(d_out):
        p = widen(probabilities)
        d_p = torch.zeros_like(p) if d_out is None else apply_dropout(widen(d_out), dropout)
        d_p = d_p if d_undropped is None else d_p + d_undropped
        d_x = p * (d_p - (p * d_p).sum(-1, keepdim=True)) * scale
    else:
        d_x = _BACKWARD(ctx.backend, SoftmaxBackwardCall(probabilities, d_out, scale, *dropout))
    if not mask_gradient:
        return (d_x,)
    d_mask = widen(d_x).sum_to_size(ctx.mask_shape)
    return d_x * ctx.scale if ctx.needs_input_grad[0] else None, d_mask


SOFTMAX = Differentiable(_FORWARD, 2, _remember, _gradients)
