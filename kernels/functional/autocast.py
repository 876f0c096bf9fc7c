"""Gives inputs the dtypes that torch's own operations get under autocast."""

import torch
from torch import Tensor


def _eligible(x: Tensor) -> bool:
    return (
        x.is_floating_point()
        and x.dtype != torch.float64
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def for_matmul(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if _eligible(x) else x


def for_reduction(x: Tensor) -> Tensor:
    """Softmax and layer norm run in fp32 on accelerators, and are left alone on the CPU."""
    return x.float() if not x.is_cpu and _eligible(x) else x
