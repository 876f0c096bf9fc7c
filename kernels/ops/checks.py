"""The checks that several ops share. They read shapes, dtypes and devices, never values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import KERNEL_DTYPES, MAX_LENGTH
from fusedformer.kernels.backends.errors import ArgumentError

FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)
# Kernels fold constants into a scale or a softcap and take its inverse, all in fp32.
_LARGEST_FACTOR = 2.0**60


def check_tensor(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested:
        raise ArgumentError(f"{name} is a nested tensor; pass its values() instead")
    if x.layout != torch.strided:
        raise ArgumentError(f"{name} must be dense, but its layout is {x.layout}")


def check_float(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.dtype not in FLOAT_DTYPES:
        raise ArgumentError(f"{name} must be float32, bfloat16, float16 or float64, not {x.dtype}")


def check_beside(name: str, x: Tensor, main_name: str, main: Tensor) -> None:
    check_tensor(name, x)
    if x.device != main.device:
        raise ArgumentError(f"{name} is on {x.device}, but {main_name} is on {main.device}")


def check_alike(name: str, x: Tensor, main_name: str, main: Tensor) -> None:
    check_beside(name, x, main_name, main)
    if x.dtype != main.dtype:
        raise ArgumentError(f"{name} has dtype {x.dtype}, but {main_name} has {main.dtype}")


def check_exactly(
    name: str,
    x: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    main_name: str,
    main: Tensor,
) -> None:
    if x is None:
        return
    check_beside(name, x, main_name, main)
    if x.shape != tuple(shape):
        raise ArgumentError(f"{name} must have shape {tuple(shape)}, not {tuple(x.shape)}")
    if x.dtype != dtype:
        raise ArgumentError(f"{name} has dtype {x.dtype}, but must have {dtype}")


def check_broadcasts(name: str, x: Tensor, shape: Sequence[int]) -> None:
    extra = len(shape) - x.dim()
    fits = extra >= 0
    for axis, size in enumerate(x.shape, extra):
        fits = fits and (size == 1 or size == shape[axis])
    if not fits:
        raise ArgumentError(
            f"{name} has shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}"
        )


def check_operand(name: str, x: Tensor, shape: Sequence[int], main_name: str, main: Tensor) -> None:
    """A tensor of any float dtype that broadcasts to `shape`."""
    check_float(name, x)
    check_beside(name, x, main_name, main)
    check_broadcasts(name, x, shape)
    if x.dtype == torch.float64 and main.dtype != torch.float64:
        raise ArgumentError(f"{name} has dtype {x.dtype}, but {main_name} has {main.dtype}")


def check_rows(name: str, x: Tensor, most_axes: int = 64) -> None:
    """The main input of a kernel that works along the last axis."""
    check_float(name, x)
    if not 1 <= x.dim() <= most_axes:
        raise ArgumentError(f"{name} must have 1 to {most_axes} axes, not {x.dim()}")
    check_length(name, x.shape[-1])


def check_length(name: str, length: int) -> None:
    # Under torch.export, a comparison would narrow the range that the user declared.
    if not torch.compiler.is_compiling() and length > MAX_LENGTH:
        raise ArgumentError(f"{name} has an axis of length {length}; the limit is {MAX_LENGTH}")


def check_band(call: Any) -> None:
    if not (0 <= call.left <= MAX_LENGTH and 0 <= call.right <= MAX_LENGTH):
        raise ArgumentError(f"left and right must lie between 0 and {MAX_LENGTH}")


def check_scale(scale: float) -> None:
    if not abs(scale) <= _LARGEST_FACTOR:
        raise ArgumentError(f"scale must lie between -2^60 and 2^60, not be {scale}")


def check_softcap(softcap: float) -> None:
    if softcap and not 1 / _LARGEST_FACTOR <= softcap <= _LARGEST_FACTOR:
        raise ArgumentError(f"softcap must be None, or between 2^-60 and 2^60, not {softcap}")


def check_dropout(call: Any, main_name: str, main: Tensor) -> None:
    check_exactly("seed", call.seed, (1,), torch.int64, main_name, main)
    if not 0 <= call.drop_threshold <= 1 << 16:
        raise ArgumentError(f"drop_threshold must be 0 to 65536, not {call.drop_threshold}")
