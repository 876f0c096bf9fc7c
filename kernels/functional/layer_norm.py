"""`layer_norm` and `add_layer_norm`: check the arguments, lower them and run a backend."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import LayerNormCall
from fusedformer.kernels.backends.dispatch import REFERENCE, choose
from fusedformer.kernels.backends.dropout import lower_dropout
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.ops.checks import ArgumentError, check_device, check_float, check_length
from fusedformer.kernels.ops.layer_norm import LAYER_NORM


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for `torch.nn.functional.layer_norm`."""
    check_float("input", input)
    if torch._C._is_any_autocast_enabled():
        input = autocast.for_reduction(input)
    shape = input.shape
    row = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not row or shape[-len(row) :] != row:
        raise ArgumentError(
            f"normalized_shape {row} must be the last axes of input, whose shape is {tuple(shape)}"
        )
    _check_parameters(weight, bias, row, "input", input)
    if len(row) > 1:
        input = input.flatten(-len(row))
        weight = None if weight is None else weight.flatten()
        bias = None if bias is None else bias.flatten()
    out = _run(LayerNormCall(input, None, weight, bias, float(eps), False, None, 0, 1.0))[0]
    return out.reshape(shape) if len(row) > 1 else out


# fmt: off
@overload
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None,
                   bias: Tensor | None = None, eps: float = 1e-5, *, dropout_p: float = 0.0,
                   return_sum: Literal[False] = False) -> Tensor: ...
@overload
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None,
                   bias: Tensor | None = None, eps: float = 1e-5, *, dropout_p: float = 0.0,
                   return_sum: Literal[True]) -> tuple[Tensor, Tensor]: ...
# fmt: on
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm(residual + dropout(x)) over the last axis, in one pass.

    `x` and `residual` have one shape, and the results have the dtype of their sum. With
    `return_sum` the result is (output, sum), as a pre-norm block needs.
    """
    check_float("x", x)
    check_float("residual", residual)
    check_device("residual", residual, "x", x)
    shape = x.shape
    if not shape or shape != residual.shape:
        raise ArgumentError(
            "x and residual must have one shape of at least one axis, "
            f"not {tuple(shape)} and {tuple(residual.shape)}"
        )
    if torch._C._is_any_autocast_enabled():
        residual = autocast.for_reduction(residual)
    if x.dtype != residual.dtype:
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
        if residual.dtype == torch.float64:
            x = x.double()
    _check_parameters(weight, bias, (shape[-1],), "x", residual)
    keep_sum = return_sum or (
        torch.is_grad_enabled()
        and any(
            tensor is not None and tensor.requires_grad for tensor in (x, residual, weight, bias)
        )
    )
    dropout = lower_dropout(dropout_p, x)
    results = _run(LayerNormCall(x, residual, weight, bias, float(eps), bool(keep_sum), *dropout))
    return results[:2] if return_sum else results[0]


def _run(call: LayerNormCall) -> tuple:
    check_length("the input", call.x.shape[-1])
    backend = choose(call, empty=call.x.numel() == 0)
    return reference.layer_norm(call) if backend == REFERENCE else LAYER_NORM(backend, call)


def _check_parameters(
    weight: Tensor | None, bias: Tensor | None, row: tuple[int, ...], main_name: str, main: Tensor
) -> None:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        check_device(name, parameter, main_name, main)
        if parameter.shape != row:
            raise ArgumentError(f"{name} must have shape {row}, not {tuple(parameter.shape)}")
        dtype = parameter.dtype
        if dtype != main.dtype and not _may_mix(dtype, main.dtype):
            raise ArgumentError(f"{name} has dtype {dtype}, but {main_name} has {main.dtype}")


def _may_mix(parameter: torch.dtype, main: torch.dtype) -> bool:
    """16-bit inputs may have fp32 parameters, and autocast may leave it the other way round."""
    if parameter == torch.float32:
        return main.itemsize == 2
    narrow = parameter in (torch.bfloat16, torch.float16)
    return narrow and main == torch.float32 and torch._C._is_any_autocast_enabled()
