"""Lowers the arguments that are numbers."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.dropout import Dropout
from fusedformer.kernels.backends.errors import ArgumentError

NO_DROPOUT: Dropout = (None, 0, 1.0)


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise ArgumentError(f"{name} must be a number; as a tensor it would get no gradient")
    return float(value)


def lower_softcap(softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    if not softcap > 0:
        raise ArgumentError(f"softcap must be positive, or None, not {softcap}")
    return number("softcap", softcap)


def lower_dropout(p: float, like: Tensor) -> Dropout:
    """Draws the seed outside any op, where torch's machinery can see and replay it."""
    if p == 0:
        return NO_DROPOUT
    p = number("dropout_p", p)
    if not 0 < p <= 1:
        raise ArgumentError(f"dropout_p must be between 0 and 1, not {p}")
    seed = torch.randint(2**63 - 1, (1,), device=like.device)
    return seed, int(p * 65536 + 0.5), 1 / (1 - p) if p < 1 else 0.0
