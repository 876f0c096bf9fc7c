"""The loss op. With a summed loss it takes the gradients in the forward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import Description, LossCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Op, needs_plain_backward
from fusedformer.kernels.ops.loss_sweep import Gradients, sweep
from fusedformer.kernels.ops.saving import pull_back, save_call, saved_call


class _Loss(Op):
    name, formula, differentiable = "linear_cross_entropy", "loss", 3
    description = Description(LossCall, ("loss", "d_hidden?", "d_weight?", "d_bias?"))

    @property
    def kernel_needed(self) -> str:
        return "cross_entropy"

    def has_kernel_on(self, backend: str) -> bool:
        return backend != "reference"

    def check(self, call: LossCall, *extras: Any) -> None:
        hidden, weight = call.hidden, call.weight
        checks.check_float("hidden", hidden)
        checks.check_alike("weight", weight, "hidden", hidden)
        if hidden.dim() != 2 or weight.dim() != 2 or hidden.shape[1] != weight.shape[1]:
            raise ArgumentError(
                "hidden and weight must be matrices of one width, "
                f"not {tuple(hidden.shape)} and {tuple(weight.shape)}"
            )
        rows, wide = hidden.shape[0], torch.promote_types(hidden.dtype, torch.float32)
        checks.check_length("weight", weight.shape[0])
        checks.check_exactly("bias", call.bias, (weight.shape[0],), hidden.dtype, "hidden", hidden)
        checks.check_exactly("target", call.target, (rows,), torch.int64, "hidden", hidden)
        checks.check_exactly("row_scales", call.row_scales, (rows,), wide, "hidden", hidden)
        checks.check_softcap(call.softcap)
        if not 0 <= call.smoothing <= 1:
            raise ArgumentError(f"label_smoothing must be between 0 and 1, not {call.smoothing}")
        if not 0 <= call.consistency < math.inf:
            raise ArgumentError(
                f"consistency must be finite and not negative, not {call.consistency}"
            )
        if call.consistency and (call.softcap or rows % 2 or not call.summed):
            raise ArgumentError("consistency needs pairs of rows, a mean or a sum, and no softcap")

    def allocate(self, call: LossCall, *extras: Any) -> tuple:
        hidden, weight = call.hidden, call.weight
        wide = torch.promote_types(hidden.dtype, torch.float32)
        # The divergence is read off the gradient of `hidden`.
        hidden_gradient = call.hidden_gradient or call.consistency > 0
        return (
            hidden.new_empty(() if call.summed else call.target.shape, dtype=wide),
            hidden.new_zeros(hidden.shape, dtype=wide) if hidden_gradient else None,
            weight.new_empty(weight.shape, dtype=wide) if call.weight_gradient else None,
            weight.new_zeros(weight.shape[0], dtype=wide) if call.bias_gradient else None,
        )

    def fill(self, backend: str, call: LossCall, *rest: Any) -> None:
        loss, *gradients = rest
        with reference.without_autocast(call.hidden):
            losses = sweep(backend, call, Gradients(*gradients))
        loss.copy_(losses.sum() if call.summed else losses)

    def flops(self, call: LossCall) -> int:
        products = 1 + call.hidden_gradient + call.weight_gradient
        return 2 * products * call.hidden.numel() * call.weight.shape[0]

    def remember(self, ctx: Any, call: LossCall, outputs: tuple) -> None:
        ctx.mark_non_differentiable(*(x for x in outputs[1:] if x is not None))
        save_call(ctx, call)
        ctx.taken = outputs[1:]

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        d_loss, (call,) = d_outputs[0], saved_call(ctx)
        wanted = ctx.needs_input_grad[:3]
        if needs_plain_backward(d_loss):
            return pull_back(reference.loss, call, wanted, (d_loss,))
        # The gradients are handed over and not copied, so a second backward pass sweeps again.
        pairs, ctx.taken = list(zip(ctx.taken, wanted, strict=True)), (None,) * 3
        if call.summed and all(x is not None for x, want in pairs if want):
            scaled = Tensor.mul_ if type(d_loss) is Tensor else Tensor.mul
            return tuple(scaled(x, d_loss) if want else None for x, want in pairs)
        again = call._replace(
            row_scales=d_loss.expand(call.target.shape),
            hidden_gradient=wanted[0],
            weight_gradient=wanted[1],
            bias_gradient=wanted[2],
        )
        found = self.on(ctx.backend, again)[1:]
        return tuple(x if want else None for x, want in zip(found, wanted, strict=True))


LOSS = _Loss()
