"""Fused attention, masked softmax and layer norm for PyTorch."""

from fusedformer.integrations.modules import LayerNorm, Linear, MultiheadAttention
from fusedformer.integrations.patching import patch, route_functional
from fusedformer.kernels.backends.dispatch import BackendError, explain, use_backend
from fusedformer.kernels.functional.attention import attention, varlen_attention
from fusedformer.kernels.functional.cross_entropy import linear_cross_entropy
from fusedformer.kernels.functional.layer_norm import add_layer_norm, layer_norm
from fusedformer.kernels.functional.linear import linear
from fusedformer.kernels.functional.sdpa import scaled_dot_product_attention
from fusedformer.kernels.functional.softmax import masked_softmax
from fusedformer.kernels.ops.checks import ArgumentError

__all__ = [
    "ArgumentError",
    "BackendError",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "add_layer_norm",
    "attention",
    "explain",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "masked_softmax",
    "patch",
    "route_functional",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]
