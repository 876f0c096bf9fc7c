"""Argument checks that the public functions share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Kernels count positions along a sequence or a row in 32 bits, and add two such counts.
MAX_LENGTH = (1 << 30) - 1


class ArgumentError(ValueError, RuntimeError):
    """An argument cannot be used. Also a RuntimeError, which torch raises in the same cases."""


def check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise ArgumentError(
            f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}"
        )
    if tensor.is_nested:
        raise ArgumentError(f"{name} is a nested tensor; pass its values() instead")


def check_device(name: str, tensor: Tensor, main_name: str, main: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != main.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but {main_name} is on {main.device}")


def check_alike(name: str, tensor: Tensor, main_name: str, main: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.device != main.device or tensor.dtype != main.dtype:
        check_device(name, tensor, main_name, main)
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, but {main_name} has {main.dtype}")


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    extra = len(shape) - tensor.dim()
    fits = extra >= 0
    for axis, size in enumerate(tensor.shape, extra):
        fits = fits and (size == 1 or size == shape[axis])
    if not fits:
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}"
        )


def check_length(name: str, length: int) -> None:
    # Under torch.export, a comparison would narrow the range that the user declared.
    if not torch.compiler.is_compiling() and length > MAX_LENGTH:
        raise ArgumentError(f"{name} has an axis of length {length}; the limit is {MAX_LENGTH}")


def check_offsets(call: AttentionCall) -> None:
    """Reads packed offsets where that is free. On a GPU it would stall, so kernels clamp them."""
    if call.query_offsets is None:
        return
    for name, offsets, tokens in (
        ("cu_seqlens_q", call.query_offsets, call.q),
        ("cu_seqlens_k", call.key_offsets, call.k),
    ):
        if offsets is None or not offsets.is_cpu:
            return
        values = [0, *offsets.tolist(), tokens.shape[0]]
        if values != sorted(values):
            raise ArgumentError(
                f"{name} must never decrease, and must lie between 0 and the {len(tokens)} tokens"
            )
