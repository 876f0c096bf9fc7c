"""The softmax ops."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import SoftmaxBackwardCall, SoftmaxCall
from fusedformer.kernels.backends.dropout import apply_dropout, dropout_of
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.masking import CAUSAL_FROM_END, EVERYTHING
from fusedformer.kernels.backends.reference import widen
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Kernel, Op, needs_plain_backward
from fusedformer.kernels.ops.saving import save_call, saved_call


def _check_scores(name: str, x: Tensor, call: SoftmaxCall | SoftmaxBackwardCall) -> None:
    checks.check_rows(name, x, most_axes=4)
    if x.dim() > 1:
        checks.check_length(name, x.shape[-2])
    checks.check_scale(call.scale)
    checks.check_dropout(call, name, x)


class _Backward(Kernel):
    name = "softmax_backward"

    def check(self, call: SoftmaxBackwardCall, *extras: Any) -> None:
        p = call.probabilities
        _check_scores("probabilities", p, call)
        checks.check_exactly("d_out", call.d_out, p.shape, p.dtype, "probabilities", p)

    def allocate(self, call: SoftmaxBackwardCall, *extras: Any) -> Tensor:
        return torch.empty_like(call.probabilities, memory_format=torch.contiguous_format)


class _Softmax(Op):
    name, formula, differentiable = "softmax_forward", "softmax", 2

    def check(self, call: SoftmaxCall, *extras: Any) -> None:
        x, mask = call.x, call.mask
        _check_scores("x", x, call)
        if (call.left, call.right, call.align_end) not in (EVERYTHING, CAUSAL_FROM_END):
            raise ArgumentError("softmax's band must be causal, or hide nothing")
        if mask is None:
            return
        checks.check_beside("mask", mask, "x", x)
        if mask.dtype == torch.bool:
            checks.check_broadcasts("mask", mask, x.shape)
        else:
            checks.check_operand("mask", mask, x.shape, "x", x)

    def allocate(self, call: SoftmaxCall, *extras: Any) -> tuple[Tensor, Tensor | None]:
        out = torch.empty_like(call.x, memory_format=torch.contiguous_format)
        return out, torch.empty_like(out) if call.keep_undropped and call.seed is not None else None

    def remember(self, ctx: Any, call: SoftmaxCall, outputs: tuple[Tensor, Tensor | None]) -> None:
        out, undropped = outputs
        probabilities = out if call.seed is None else undropped
        ctx.mask_shape = None if call.mask is None else call.mask.shape
        # A program that was exported without gradients kept none, and must compute them again.
        needed = call if probabilities is None else call._replace(x=None, mask=None)  # type: ignore[arg-type]
        save_call(ctx, needed, probabilities)

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        (d_out, d_undropped), (call, probabilities) = d_outputs, saved_call(ctx)
        if probabilities is None:
            probabilities = self.again(ctx.backend, call._replace(keep_undropped=True))[1]
        x_wanted, mask_wanted = ctx.needs_input_grad[:2]
        # The mask is added after the scaling, so its gradient needs the unscaled one.
        scale, dropout = 1.0 if mask_wanted else call.scale, dropout_of(call)
        if d_out is None or d_undropped is not None or needs_plain_backward(d_out):
            p = widen(probabilities)
            d_p = torch.zeros_like(p) if d_out is None else apply_dropout(widen(d_out), dropout)
            d_p = d_p if d_undropped is None else d_p + d_undropped
            d_x = p * (d_p - (p * d_p).sum(-1, keepdim=True)) * scale
        else:
            backward = SoftmaxBackwardCall(probabilities, d_out, scale, *dropout)
            d_x = _BACKWARD.on(ctx.backend, backward)
        if not mask_wanted:
            return (d_x,)
        return d_x * call.scale if x_wanted else None, widen(d_x).sum_to_size(ctx.mask_shape)


_BACKWARD = _Backward()
SOFTMAX = _Softmax()
