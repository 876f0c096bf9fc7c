"""Layer norm and RMS norm, alone or after dropout and a residual."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.jit import is_tracing

from fusedformer.kernels.backends import torch_ops
from fusedformer.kernels.backends.calls import LayerNormCall
from fusedformer.kernels.backends.dispatch import stays_with_torch
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.torch_private import any_autocast
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.scalars import lower_dropout, number
from fusedformer.kernels.ops.checks import check_float, check_tensor
from fusedformer.kernels.ops.kernel import needs_gradient
from fusedformer.kernels.ops.layer_norm import LAYER_NORM
from fusedformer.kernels.ops.shortcut import with_shortcut


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for `torch.nn.functional.layer_norm`."""
    return _layer_norm((normalized_shape, eps), input, weight, bias)


@with_shortcut
def _layer_norm(options: tuple, input: Tensor, weight: Any, bias: Any) -> Tensor:
    normalized_shape, eps = options
    row = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    unusual = type(input) is not Tensor or input.is_nested or is_tracing()
    if unusual and stays_with_torch("layer_norm", input):
        return torch_ops.original("layer_norm")(input, row, weight, bias, eps)
    return _normalise(input, row, weight, bias, eps, False)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.rms_norm`."""
    return _rms_norm((normalized_shape, eps), input, weight)


@with_shortcut
def _rms_norm(options: tuple, input: Tensor, weight: Any) -> Tensor:
    normalized_shape, eps = options
    row = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    unusual = type(input) is not Tensor or input.is_nested or is_tracing()
    if unusual and stays_with_torch("rms_norm", input):
        return torch_ops.original("rms_norm")(input, row, weight, eps)
    return _normalise(input, row, _any_weight(weight, input), None, _rms_eps(eps, input), True)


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
    return _add_and_normalise((eps, dropout_p, return_sum, False), x, residual, weight, bias)


# fmt: off
@overload
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None,
                 eps: float | None = None, *, dropout_p: float = 0.0,
                 return_sum: Literal[False] = False) -> Tensor: ...
@overload
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None,
                 eps: float | None = None, *, dropout_p: float = 0.0,
                 return_sum: Literal[True]) -> tuple[Tensor, Tensor]: ...
# fmt: on
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`add_layer_norm` with an RMS norm."""
    return _add_and_normalise((eps, dropout_p, return_sum, True), x, residual, weight, None)


def _normalise(
    x: Tensor, row: tuple[int, ...], weight: Any, bias: Any, eps: float, rms: bool
) -> Tensor:
    shape = x.shape
    if len(row) != 1 or not shape or shape[-1] != row[0]:
        return _normalise_several_axes(x, row, weight, bias, eps, rms)
    if any_autocast():
        x = autocast.for_reduction(x)
        weight, bias = _under_autocast(weight, x), _under_autocast(bias, x)
    eps = eps if type(eps) is float else number("eps", eps)
    try:
        return LAYER_NORM(LayerNormCall(x, None, weight, bias, eps, False, None, 0, 1.0, rms))[0]
    except ArgumentError as error:
        raise error.renamed(x="input") from None


def _normalise_several_axes(
    x: Tensor, row: tuple[int, ...], weight: Any, bias: Any, eps: float, rms: bool
) -> Tensor:
    if not row or x.shape[-len(row) :] != row:
        raise ArgumentError(
            f"normalized_shape {row} must be the last axes of input, of shape {tuple(x.shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(name, parameter)
            if parameter.shape != row:
                raise ArgumentError(f"{name} must have shape {row}, not {tuple(parameter.shape)}")
    rows = x.flatten(-len(row))
    weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
    return _normalise(rows, (rows.shape[-1],), weight, bias, eps, rms).reshape(x.shape)


def _terms(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the residual the dtype of the sum."""
    if type(x) is not Tensor or type(residual) is not Tensor or x.dtype != residual.dtype:
        check_float("x", x)
        check_float("residual", residual)
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
        x = x.double() if residual.dtype == torch.float64 else x
    return x, autocast.for_reduction(residual) if any_autocast() else residual


@with_shortcut
def _add_and_normalise(
    options: tuple, x: Tensor, residual: Tensor, weight: Any, bias: Any
) -> Tensor | tuple[Tensor, Tensor]:
    eps, dropout_p, return_sum, rms = options
    x, residual = _terms(x, residual)
    if rms:
        weight, eps = _any_weight(weight, residual), _rms_eps(eps, residual)
    if any_autocast():
        weight, bias = _under_autocast(weight, residual), _under_autocast(bias, residual)
    keep_sum = bool(return_sum) or needs_gradient(x, residual, weight, bias)
    options = (number("eps", eps), keep_sum, *lower_dropout(dropout_p, x), rms)
    results = LAYER_NORM(LayerNormCall(x, residual, weight, bias, *options))
    return results[:2] if return_sum else results[0]


def _under_autocast(parameter: Any, x: Tensor) -> Any:
    """Autocast may leave an fp32 input with 16-bit parameters."""
    narrow = isinstance(parameter, Tensor) and parameter.dtype in (torch.bfloat16, torch.float16)
    return parameter.float() if narrow and x.dtype == torch.float32 else parameter


def _any_weight(weight: Any, x: Tensor) -> Any:
    """torch's RMS norm takes a weight of any float dtype."""
    if not isinstance(weight, Tensor) or weight.dtype == x.dtype or not weight.is_floating_point():
        return weight
    return weight.to(torch.promote_types(x.dtype, torch.float32))


def _rms_eps(eps: float | None, x: Tensor) -> float:
    """As in torch, the default is the spacing of the type in which the squares are summed."""
    if eps is not None:
        return eps
    return torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
