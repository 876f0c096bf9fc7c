"""The one place where kernels meet a device."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Chip(NamedTuple):
    name: str  # such as "sm_90" or "gfx942"
    multiprocessors: int


# The interpreter takes the paths that an H100 would.
_INTERPRETED = Chip("sm_90", 132)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return _INTERPRETED
    found = torch.cuda.get_device_properties(device)
    name = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return Chip(name, found.multi_processor_count)


def _on_device(like: Tensor) -> AbstractContextManager:
    return torch.cuda.device(like.device) if like.is_cuda else nullcontext()


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], like: Tensor, *arguments: Any, **options: Any
) -> None:
    """Runs on the current stream of the device that holds `like`."""
    with _on_device(like):
        # A fused scale * score - maximum keeps the product's rounding error, and for a huge score
        # exp overflows on that error.
        kernel[grid](*arguments, enable_fp_fusion=False, **options)


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def power_of_two_above(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
