"""The layer norm ops."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import KERNEL_DTYPES, LayerNormBackwardCall, LayerNormCall
from fusedformer.kernels.backends.dropout import apply_dropout
from fusedformer.kernels.ops.registry import Differentiable, Kernel, needs_plain_backward


def _allocate_lean(call: LayerNormCall) -> tuple[Tensor, Tensor | None, None]:
    like = call.x if call.residual is None else call.residual
    out = torch.empty_like(like, memory_format=torch.contiguous_format)
    return out, torch.empty_like(out) if call.keep_sum else None, None


def _allocate_forward(call: LayerNormCall) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the sum, and each row's mean in two parts and its inverse deviation."""
    out, total, _ = _allocate_lean(call)
    return out, total, out.new_empty(out.numel() // out.shape[-1], 3, dtype=torch.float32)


def _allocate_backward(call: LayerNormBackwardCall) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the sum, of x, and of the weight and the bias as two fp32 rows."""
    d_sum = torch.empty_like(call.sum, memory_format=torch.contiguous_format)
    d_x = d_parameters = None
    if call.d_x_dtype >= 0:
        d_x = torch.empty_like(d_sum, dtype=KERNEL_DTYPES[call.d_x_dtype])
    if call.parameter_gradients:
        d_parameters = call.moments.new_empty(2, d_sum.shape[-1])
    return d_sum, d_x, d_parameters


_FORWARD = Kernel(
    "layer_norm_forward", LayerNormCall, _allocate_forward, "(Tensor, Tensor?, Tensor)"
)
_BACKWARD = Kernel(
    "layer_norm_backward", LayerNormBackwardCall, _allocate_backward, "(Tensor, Tensor?, Tensor?)"
)


def _remember(ctx: Any, call: LayerNormCall, outputs: tuple[Tensor, Tensor | None, Tensor]) -> None:
    out, total, moments = outputs
    ctx.mark_non_differentiable(moments)
    ctx.save_for_backward(
        call.x if call.residual is None else total, call.weight, moments, call.seed
    )
    ctx.eps, ctx.dropout_options = call.eps, call[-2:]
    own_d_x = call.seed is not None or call.x.dtype != out.dtype
    ctx.d_x_dtype = KERNEL_DTYPES.index(call.x.dtype) if own_d_x else -1


def _gradients(ctx: Any, d_out: Tensor | None, d_sum_out: Tensor | None, _: Tensor | None) -> tuple:
    total, weight, moments, seed = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:4]
    dropout = (seed, *ctx.dropout_options)
    d_out = torch.zeros_like(total) if d_out is None else d_out
    if needs_plain_backward(d_out, d_sum_out):
        d_sum, d_weight, d_bias = _through_reference(total, weight, ctx.eps, d_out)
        d_sum = d_sum if d_sum_out is None else d_sum + d_sum_out
        d_x = apply_dropout(d_sum, dropout)
    else:
        call = LayerNormBackwardCall(
            total, weight, moments, d_out, d_sum_out, ctx.d_x_dtype if wanted[0] else -1,
            wanted[2] or wanted[3], *dropout,
        )  # fmt: skip
        d_sum, d_x, d_parameters = _BACKWARD(ctx.backend, call)
        d_weight, d_bias = (None, None) if d_parameters is None else d_parameters.unbind()
    return (
        (d_sum if d_x is None else d_x) if wanted[0] else None,
        d_sum if wanted[1] else None,
        d_weight if wanted[2] else None,
        d_bias if wanted[3] else None,
    )


def _through_reference(total: Tensor, weight: Tensor | None, eps: float, d_out: Tensor) -> tuple:
    bias = total.new_zeros(total.shape[-1], dtype=torch.float32)
    weight = bias + 1 if weight is None else weight

    def forward(total: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.normalise(total, weight, bias, eps)

    return torch.func.vjp(forward, total, weight, bias)[1](d_out)


LAYER_NORM = Differentiable(_FORWARD, 4, _remember, _gradients, _allocate_lean)
