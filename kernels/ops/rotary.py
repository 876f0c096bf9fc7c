"""The rotary op. Its gradient is the opposite turn."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import RotaryCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Op, needs_plain_backward
from fusedformer.kernels.ops.saving import pull_back, save_call, saved_call


class _Rotary(Op):
    name, formula, differentiable = "rotary", "rotary", 3

    def check(self, call: RotaryCall, *extras: Any) -> None:
        x, cos = call.x, call.cos
        checks.check_rows("x", x, most_axes=4)
        checks.check_rows("cos", cos)
        checks.check_operand("cos", cos, (*x.shape[:-1], cos.shape[-1]), "x", x)
        checks.check_exactly("sin", call.sin, cos.shape, cos.dtype, "x", x)
        if 2 * cos.shape[-1] > x.shape[-1]:
            raise ArgumentError(
                f"cos has a column for each pair, so its {cos.shape[-1]} need twice as many in x, "
                f"which has {x.shape[-1]}"
            )

    def allocate(self, call: RotaryCall, *extras: Any) -> Tensor:
        """Stored in the order of `x`, with a last stride of 1."""
        if call.x.stride()[-1] == 1:
            return torch.empty_like(call.x)
        return torch.empty_like(call.x, memory_format=torch.contiguous_format)

    def remember(self, ctx: Any, call: RotaryCall, outputs: Tensor) -> None:
        learned = call.cos.requires_grad or call.sin.requires_grad
        save_call(ctx, call if learned else call._replace(x=None))  # type: ignore[arg-type]

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        (d_out,), (call,) = d_outputs, saved_call(ctx)
        if call.x is not None:
            return pull_back(reference.rotary, call, ctx.needs_input_grad[:3], d_out)
        back = RotaryCall(d_out, call.cos, call.sin, call.interleaved, not call.inverse)
        return (
            reference.rotary(back) if needs_plain_backward(d_out) else self.on(ctx.backend, back),
        )


ROTARY = _Rotary()
