"""The linear op. Its gradients are the same kernel on transposed views."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import LinearCall
from fusedformer.kernels.ops.registry import Differentiable, Kernel, needs_plain_backward


def _allocate(call: LinearCall) -> Tensor:
    return call.x.new_empty(call.x.shape[0], call.weight.shape[0])


_PRODUCT = Kernel("linear", LinearCall, _allocate, "Tensor")


def _remember(ctx: Any, call: LinearCall, out: Tensor) -> None:
    ctx.save_for_backward(call.x, call.weight, out if call.relu else None)


def _gradients(ctx: Any, d_out: Tensor) -> tuple:
    x, weight, rectified = ctx.saved_tensors
    wanted, plain = ctx.needs_input_grad, needs_plain_backward(d_out)
    if rectified is not None:
        d_out = torch.ops.aten.threshold_backward(d_out, rectified, 0)

    def product(a: Tensor, b: Tensor) -> Tensor:
        return a @ b if plain else _PRODUCT(ctx.backend, LinearCall(a, b.T, None, False))

    return (
        product(d_out, weight) if wanted[0] else None,
        product(d_out.T, x) if wanted[1] else None,
        d_out.sum(0) if wanted[2] else None,
    )


LINEAR = Differentiable(_PRODUCT, 3, _remember, _gradients)
