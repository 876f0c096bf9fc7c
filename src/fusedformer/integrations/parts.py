"""Looks into a module that a fused call is about to stand in for.

Each function gives None if the module must be called: it has hooks, or is no longer what it was.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.integrations.leaves import Activation, Projection
from fusedformer.integrations.modules import LayerNorm, Linear
from fusedformer.integrations.variants import (
    observed,
    overridden,
    own_methods,
    recipe_of,
    weight_and_bias,
)
from fusedformer.kernels.functional.layer_norm import add_layer_norm

_FUNCTIONS = ((F.gelu, "gelu"), (F.relu, "relu"), (F.silu, "silu"))
_TORCH: dict[type, tuple] = {
    kind: own_methods(kind, "forward")
    for kind in (nn.Linear, nn.Dropout, nn.GELU, nn.ReLU, nn.SiLU, nn.LayerNorm)
}


def _is_torchs(module: Any, kind: Any, ours: Any = None) -> bool:
    return (
        (type(module) is kind or type(module) is ours)
        and not observed(module)
        and not overridden(module, kind, _TORCH[kind])
    )


def _finding(module: Any, kind: Any) -> Any:
    recipe: Any = recipe_of(module)
    return (
        recipe if type(recipe) is kind and not observed(module) and recipe.holds(module) else None
    )


def projection(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight, as (outputs, inputs), and the bias."""
    if _is_torchs(module, nn.Linear, Linear):
        return weight_and_bias(module)
    found = _finding(module, Projection)
    return found and found.factors(module)


def activation(module: Any) -> str | None:
    """The name of an activation, which may be a module or a function."""
    if not isinstance(module, nn.Module):
        return next((name for function, name in _FUNCTIONS if module is function), None)
    if found := _finding(module, Activation):
        return found.name
    if _is_torchs(module, nn.GELU):
        return "gelu" if module.approximate == "none" else "gelu_tanh"
    return (
        "relu" if _is_torchs(module, nn.ReLU) else "silu" if _is_torchs(module, nn.SiLU) else None
    )


def dropout(module: Any) -> float | None:
    """The rate now in force."""
    if not _is_torchs(module, nn.Dropout):
        return None
    return module.p if module.training else 0.0


def norm(module: Any) -> tuple[Tensor | None, Tensor | None, float] | None:
    """The weight, the bias and the epsilon of a layer norm over the last axis."""
    if _is_torchs(module, nn.LayerNorm, LayerNorm) and len(module.normalized_shape) == 1:
        return *weight_and_bias(module), module.eps
    return None


def post_norm(x: Tensor, residual: Tensor, dropping: Any, normalising: Any) -> Tensor:
    """`normalising(residual + dropping(x))`, in one pass where that can be."""
    rate, parameters = dropout(dropping), norm(normalising)
    if rate is None or parameters is None or x.shape != residual.shape:
        return normalising(residual + dropping(x))
    return add_layer_norm(x, residual, *parameters, dropout_p=rate)


def pre_norm(x: Tensor, residual: Tensor, dropping: Any, normalising: Any) -> tuple[Tensor, Tensor]:
    """`post_norm`'s result, and the sum before the norm."""
    rate, parameters = dropout(dropping), norm(normalising)
    if rate is None or parameters is None or x.shape != residual.shape:
        total = residual + dropping(x)
        return normalising(total), total
    return add_layer_norm(x, residual, *parameters, dropout_p=rate, return_sum=True)
