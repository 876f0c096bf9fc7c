"""Strided nested tensors, into which `nn.TransformerEncoder` packs a padded batch in eval."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rows_of(nested: Tensor) -> Tensor:
    """All tokens as one (tokens, width) matrix."""
    return nested.contiguous().values().view(-1, nested.size(-1))


def nested_like(rows: Tensor, nested: Tensor) -> Tensor:
    nested = nested.contiguous()
    return torch._nested_view_from_buffer(
        rows.flatten(),
        nested._nested_tensor_size(),
        nested._nested_tensor_strides(),
        nested._nested_tensor_storage_offsets(),
    )


def offsets_of(nested: Tensor) -> tuple[Tensor, int]:
    """The sequences' offsets, and the longest one's length."""
    lengths = nested._nested_tensor_size()[:, 0]
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return offsets.to(nested.device), int(lengths.max())
