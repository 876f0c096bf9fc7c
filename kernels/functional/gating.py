"""The gated activations of Shazeer (2020)."""

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import ACTIVATIONS, ActivationCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops.activation import ACTIVATION
from fusedformer.kernels.ops.checks import check_float


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for tensors of one shape. Only the two inputs are kept for the gradients."""
    return _gated(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate) * up. `approximate` is "none" or "tanh", as in torch's GELU."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _gated(gate, up, "gelu" if approximate == "none" else "gelu_tanh")


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if type(gate) is not Tensor or type(up) is not Tensor or gate.dtype != up.dtype:
        check_float("gate", gate)
        check_float("up", up)
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    if gate.dim() == up.dim() == 0:
        return _gated(gate[None], up[None], activation)[0]
    return ACTIVATION(ActivationCall(gate, up, ACTIVATIONS.index(activation)))
