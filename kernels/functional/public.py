"""The functions that reach a kernel, under their public names."""

from fusedformer.kernels.functional.attention import attention, varlen_attention
from fusedformer.kernels.functional.cross_entropy import linear_cross_entropy
from fusedformer.kernels.functional.gating import geglu, swiglu
from fusedformer.kernels.functional.layer_norm import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
)
from fusedformer.kernels.functional.linear import linear
from fusedformer.kernels.functional.rotary import rotary
from fusedformer.kernels.functional.sdpa import scaled_dot_product_attention
from fusedformer.kernels.functional.softmax import masked_softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "geglu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "masked_softmax",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "swiglu",
    "varlen_attention",
]
