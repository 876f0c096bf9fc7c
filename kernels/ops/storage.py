"""Makes sure that a tensor's memory holds its values, before a kernel gets a bare pointer to it."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.dispatch import PLAIN_TENSORS
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.torch_private import has_storage, is_lazy_zero


def signature(tensors: tuple, options: tuple) -> tuple | None:
    """All that checks and dispatch depend on, or None unless each tensor is plainly in memory."""
    key = [options]
    try:
        for x in tensors:
            if x is None:
                key.append(())
                continue
            if type(x) not in PLAIN_TENSORS:
                return None
            storage = x.untyped_storage()
            if x.is_neg() or not storage.data_ptr():
                return None
            key.append((x.shape, x.dtype, x.device, x.requires_grad, storage.nbytes()))
    except RuntimeError:  # a sparse, nested or wrapped tensor
        return None
    return tuple(key)


def check_storage(name: str, x: Any) -> None:
    if type(x) not in PLAIN_TENSORS or not has_storage(x) or is_lazy_zero(x) or not x.numel():
        return
    last = x.storage_offset()
    if x.is_contiguous():
        last += x.numel() - 1
    else:
        last += sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if (last + 1) * x.itemsize > x.untyped_storage().nbytes():
        raise ArgumentError(f"the storage of {name} has been freed, or is too small for it")


def materialised(x: Any) -> Any:
    """Carries out the zeroing and the negation that torch may have put off."""
    if not isinstance(x, Tensor):
        return x
    if is_lazy_zero(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg()
