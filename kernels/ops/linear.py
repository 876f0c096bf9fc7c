"""The linear op. Its gradients are the same kernel on transposed views."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import ACTIVATIONS, ActivationCall, LinearCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.activation import SMOOTH, activation_gradients
from fusedformer.kernels.ops.kernel import Op, needs_plain_backward

_RELU = ACTIVATIONS.index("relu")


class _Linear(Op):
    name, formula, differentiable = "linear", "linear", 3

    def check(self, call: LinearCall, *extras: Any) -> None:
        x, weight = call.x, call.weight
        checks.check_rows("x", x)
        checks.check_alike("weight", weight, "x", x)
        if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
            raise ArgumentError(f"weight must be (width, {x.shape[-1]}), not {tuple(weight.shape)}")
        checks.check_exactly("bias", call.bias, (weight.shape[0],), x.dtype, "x", x)
        if not 0 <= call.activation < len(ACTIVATIONS):
            raise ArgumentError(f"activation must index {ACTIVATIONS}, not be {call.activation}")

    def allocate(self, call: LinearCall, *extras: Any) -> Tensor:
        return call.x.new_empty(*call.x.shape[:-1], call.weight.shape[0])

    def flops(self, call: LinearCall) -> int:
        return 2 * call.x.numel() * call.weight.shape[0]

    def remember(self, ctx: Any, call: LinearCall, outputs: Tensor) -> None:
        # Each factor is needed only for the other's gradient, which matters with frozen weights.
        again = call.activation in SMOOTH
        ctx.save_for_backward(
            call.x if again or call.weight.requires_grad else None,
            call.weight,
            call.bias if again else None,
            outputs if call.activation == _RELU else None,
        )
        ctx.activation = call.activation

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        (d_out,), (x, weight, bias, rectified) = d_outputs, ctx.saved_tensors
        x_wanted, weight_wanted, bias_wanted = ctx.needs_input_grad[:3]
        plain = needs_plain_backward(d_out)
        if rectified is not None:
            d_out = torch.ops.aten.threshold_backward(d_out, rectified, 0)
        elif ctx.activation:
            gate = self.again(ctx.backend, LinearCall(x, weight, bias, 0))
            call = ActivationCall(gate, None, ctx.activation)
            d_out = activation_gradients(ctx.backend, call, (True,), d_out)[0]

        def product(a: Tensor, b: Tensor) -> Tensor:
            return a @ b if plain else self.on(ctx.backend, LinearCall(a, b.T, None, 0))

        rows = d_out.reshape(-1, d_out.shape[-1]) if weight_wanted or bias_wanted else d_out
        d_weight = None
        if weight_wanted:  # stored as the weight is, or autograd would copy it
            x = x.reshape(-1, x.shape[-1])
            d_weight = product(x.T, rows).T if weight.stride(0) == 1 else product(rows.T, x)
        return (
            product(d_out, weight) if x_wanted else None,
            d_weight,
            rows.sum(0) if bias_wanted else None,
        )


LINEAR = _Linear()
