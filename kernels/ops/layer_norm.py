"""The ops of layer norm and RMS norm."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import KERNEL_DTYPES, LayerNormBackwardCall, LayerNormCall
from fusedformer.kernels.backends.dropout import apply_dropout
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Kernel, Op, needs_plain_backward
from fusedformer.kernels.ops.saving import pull_back


def _empty_rows(like: Tensor) -> Tensor:
    if like.is_contiguous():
        return torch.empty_like(like)
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _check_parameter(name: str, parameter: Tensor | None, main: Tensor) -> None:
    """16-bit inputs may have fp32 parameters."""
    if parameter is None:
        return
    checks.check_tensor(name, parameter)
    mixed = parameter.dtype == torch.float32 and main.itemsize == 2
    dtype = parameter.dtype if mixed else main.dtype
    checks.check_exactly(name, parameter, (main.shape[-1],), dtype, "x", main)


def _moments_shape(x: Tensor) -> tuple[int, int]:
    """Each row's mean, in two parts, and its inverse deviation."""
    return x.shape[:-1].numel(), 3


class _Backward(Kernel):
    name = "layer_norm_backward"

    def check(self, call: LayerNormBackwardCall, *extras: Any) -> None:
        total = call.sum
        checks.check_rows("sum", total)
        _check_parameter("weight", call.weight, total)
        moments_shape = _moments_shape(total)
        checks.check_exactly("moments", call.moments, moments_shape, torch.float32, "sum", total)
        checks.check_exactly("d_out", call.d_out, total.shape, total.dtype, "sum", total)
        checks.check_exactly("d_sum_out", call.d_sum_out, total.shape, total.dtype, "sum", total)
        checks.check_dropout(call, "sum", total)
        allowed = [i for i, x in enumerate(KERNEL_DTYPES) if total.dtype in (x, torch.float32)]
        if call.d_x_dtype not in (-1, *allowed):
            raise ArgumentError(f"d_x_dtype must be -1 or one of {allowed}, not {call.d_x_dtype}")

    def allocate(self, call: LayerNormBackwardCall, *extras: Any) -> tuple:
        """The gradients of the sum, of x, and of the weight and the bias as two fp32 rows."""
        d_sum = _empty_rows(call.sum)
        d_x = d_parameters = None
        if call.d_x_dtype >= 0:
            d_x = torch.empty_like(d_sum, dtype=KERNEL_DTYPES[call.d_x_dtype])
        if call.parameter_gradients:
            d_parameters = call.moments.new_empty(2, d_sum.shape[-1])
        return d_sum, d_x, d_parameters

    def fill(self, backend: str, call: LayerNormBackwardCall, *rest: Any) -> None:
        if not call.moments.is_contiguous():
            call = call._replace(moments=call.moments.contiguous())
        Kernel.fill(self, backend, call, *rest)


class _LayerNorm(Op):
    name, formula, differentiable = "layer_norm_forward", "layer_norm", 4

    def check(self, call: LayerNormCall, *extras: Any) -> None:
        main = x = call.x
        checks.check_rows("x", x)
        checks.check_dropout(call, "x", x)
        if call.residual is not None:
            main = call.residual
            checks.check_beside("residual", main, "x", x)
            if main.shape != x.shape:
                raise ArgumentError(
                    "x and residual must have one shape, "
                    f"not {tuple(x.shape)} and {tuple(main.shape)}"
                )
            if main.dtype != x.dtype and not (main.dtype == torch.float32 and x.itemsize == 2):
                raise ArgumentError(f"residual has dtype {main.dtype}, but x has {x.dtype}")
        elif call.seed is not None or call.keep_sum:
            raise ArgumentError("dropout and keep_sum need a residual")
        _check_parameter("weight", call.weight, main)
        _check_parameter("bias", call.bias, main)

    def allocate_lean(self, call: LayerNormCall) -> tuple[Tensor, Tensor | None, None]:
        out = _empty_rows(call.x if call.residual is None else call.residual)
        return out, torch.empty_like(out) if call.keep_sum else None, None

    def allocate(self, call: LayerNormCall, *extras: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        out, total, _ = self.allocate_lean(call)
        return (
            out,
            total,
            out.new_empty(out.numel() // (out.shape[-1] or 1), 3, dtype=torch.float32),
        )

    def remember(self, ctx: Any, call: LayerNormCall, outputs: tuple) -> None:
        out, total, moments = outputs
        ctx.mark_non_differentiable(moments)
        # A program that was exported without gradients kept no sum, and must add again.
        terms = (call.x, call.residual) if total is None else (total, None)
        ctx.save_for_backward(*terms, call.weight, moments, call.seed)
        own_d_x = call.seed is not None or call.x.dtype != out.dtype
        d_x_dtype = KERNEL_DTYPES.index(call.x.dtype) if own_d_x else -1
        ctx.options = call.eps, call.drop_threshold, call.keep_gain, call.rms, d_x_dtype

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        d_out, d_sum_out, _ = d_outputs
        total, residual, weight, moments, seed = ctx.saved_tensors
        eps, drop_threshold, keep_gain, rms, d_x_dtype = ctx.options
        x_wanted, residual_wanted, weight_wanted, bias_wanted = ctx.needs_input_grad[:4]
        dropout = (seed, drop_threshold, keep_gain)
        if residual is not None:
            adding = LayerNormCall(total, residual, None, None, eps, True, *dropout, rms)
            total = self.again(ctx.backend, adding)[1]
        d_out = torch.zeros_like(total) if d_out is None else d_out
        if needs_plain_backward(d_out, d_sum_out):
            bias = total.new_zeros(total.shape[-1], dtype=torch.float32)
            norm = LayerNormCall(total, None, weight, bias, eps, False, None, 0, 1.0, rms)
            d_sum, _, d_weight, d_bias = pull_back(
                lambda x: reference.layer_norm(x)[0],
                norm,
                (True, False, weight_wanted, True),
                d_out,
            )
            d_sum = d_sum if d_sum_out is None else d_sum + d_sum_out
            d_x = apply_dropout(d_sum, dropout)
        else:
            call = LayerNormBackwardCall(
                total,
                weight,
                moments,
                d_out,
                d_sum_out,
                d_x_dtype if x_wanted else -1,
                weight_wanted or bias_wanted,
                *dropout,
                rms,
            )
            d_sum, d_x, d_parameters = _BACKWARD.on(ctx.backend, call)
            d_weight, d_bias = (None, None) if d_parameters is None else d_parameters.unbind()
        return (
            (d_sum if d_x is None else d_x) if x_wanted else None,
            d_sum if residual_wanted else None,
            d_weight if weight_wanted else None,
            d_bias if bias_wanted else None,
        )


_BACKWARD = _Backward()
LAYER_NORM = _LayerNorm()
