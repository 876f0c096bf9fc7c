"""Gives inputs the dtypes that kernels take, and that torch's own ops get under autocast."""

from typing import Any

import torch
from torch import Tensor


def _eligible(x: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.dtype != torch.float64
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def for_matmul(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if _eligible(x) else x


def for_reduction(x: Tensor) -> Tensor:
    """Softmax and layer norm run in fp32 on accelerators, and are left alone on the CPU."""
    return x.float() if _eligible(x) and not x.is_cpu else x


def no_wider_than(x: Any, main: Tensor) -> Any:
    """Kernels read no float64, which only an input of that dtype has any use for."""
    if isinstance(x, Tensor) and x.dtype == torch.float64 and main.dtype != torch.float64:
        return x.float()
    return x
