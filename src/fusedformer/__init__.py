"""Fused attention, masked softmax and layer norm for PyTorch."""

from fusedformer.integrations.enable import disable, enable
from fusedformer.integrations.modules import LayerNorm, Linear, MultiheadAttention, RMSNorm
from fusedformer.integrations.patching import patch, unpatch
from fusedformer.kernels.backends.dispatch import use_backend
from fusedformer.kernels.backends.errors import ArgumentError, BackendError
from fusedformer.kernels.backends.record import report
from fusedformer.kernels.functional.explain import explain
from fusedformer.kernels.functional.public import (
    add_layer_norm,
    add_rms_norm,
    attention,
    geglu,
    layer_norm,
    linear,
    linear_cross_entropy,
    masked_softmax,
    rms_norm,
    rotary,
    scaled_dot_product_attention,
    swiglu,
    varlen_attention,
)

__all__ = [
    "ArgumentError",
    "BackendError",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "disable",
    "enable",
    "explain",
    "geglu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "masked_softmax",
    "patch",
    "report",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "swiglu",
    "unpatch",
    "use_backend",
    "varlen_attention",
]
