"""Checked and lowered calls: all that a backend is told.

The order of the fields is the order of the ops' schemas and of csrc/common/bindings.cpp.
Every call but `LinearCall` ends with the three fields of `dropout.Dropout`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionCall(NamedTuple):
    """Tensors are (batch, head, row, column), or (token, head, column) if offsets are given."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    max_queries: int
    max_keys: int
    left: int
    right: int
    align_end: bool
    scale: float
    softcap: float  # 0 turns it off
    with_lse: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class SoftmaxCall(NamedTuple):
    """`x` has one to four axes."""

    x: Tensor
    mask: Tensor | None
    left: int
    right: int
    align_end: bool
    scale: float
    keep_undropped: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class SoftmaxBackwardCall(NamedTuple):
    probabilities: Tensor
    d_out: Tensor
    scale: float
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class LayerNormCall(NamedTuple):
    """Normalises the last axis. The residual has the dtype of `x`, or a wider one."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    keep_sum: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class LayerNormBackwardCall(NamedTuple):
    sum: Tensor
    weight: Tensor | None
    moments: Tensor
    d_out: Tensor
    d_sum_out: Tensor | None
    d_x_dtype: int  # indexes KERNEL_DTYPES; -1 where the gradient of x is that of the sum
    parameter_gradients: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class LinearCall(NamedTuple):
    """`x` and `weight` are matrices with any strides. Only the CPU backend takes this call."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    relu: bool


ForwardCall = AttentionCall | SoftmaxCall | LayerNormCall

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
