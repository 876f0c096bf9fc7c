"""Fused attention, masked softmax and layer norm for PyTorch."""

from fusedformer.kernels.attention import attention, varlen_attention
from fusedformer.kernels.checks import ArgumentError
from fusedformer.kernels.cross_entropy import linear_cross_entropy
from fusedformer.kernels.dispatch import BackendError, explain, use_backend
from fusedformer.kernels.layer_norm import add_layer_norm, layer_norm
from fusedformer.kernels.linear import linear
from fusedformer.kernels.modules import LayerNorm, Linear, MultiheadAttention
from fusedformer.kernels.patching import patch, route_functional
from fusedformer.kernels.sdpa import scaled_dot_product_attention
from fusedformer.kernels.softmax import masked_softmax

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
