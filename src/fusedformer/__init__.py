"""Fused attention, masked softmax and layer norm for PyTorch."""

from fusedformer.kernels.attention import attention, varlen_attention
from fusedformer.kernels.checks import ArgumentError
from fusedformer.kernels.dispatch import BackendError, explain, use_backend
from fusedformer.kernels.layer_norm import add_layer_norm, layer_norm
from fusedformer.kernels.sdpa import scaled_dot_product_attention
from fusedformer.kernels.softmax import masked_softmax

__all__ = [
    "ArgumentError",
    "BackendError",
    "add_layer_norm",
    "attention",
    "explain",
    "layer_norm",
    "masked_softmax",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]
