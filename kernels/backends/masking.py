"""What causality, windows and masks mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import MAX_LENGTH
from fusedformer.kernels.backends.errors import ArgumentError

UNBOUNDED = MAX_LENGTH

# (left, right, align_end): query i sees keys i - left to i + right. With align_end, i is shifted
# so that the last query meets the last key.
Band = tuple[int, int, bool]
Window = tuple[int | None, int | None]

EVERYTHING: Band = (UNBOUNDED, UNBOUNDED, True)
CAUSAL_FROM_START: Band = (UNBOUNDED, 0, False)
CAUSAL_FROM_END: Band = (UNBOUNDED, 0, True)


def lower_band(causal: bool, window: Window | None) -> Band:
    if window is None:
        return CAUSAL_FROM_END if causal else EVERYTHING
    if (
        not isinstance(window, tuple | list)
        or len(window) != 2
        or any(side is not None and (side < 0 or side % 1) for side in window)
    ):
        raise ArgumentError(
            f"window must be (left, right), each a count of keys or None for no limit, not {window}"
        )
    left, right = (UNBOUNDED if side is None else int(min(side, UNBOUNDED)) for side in window)
    return left, 0 if causal else right, True


def distances(align_end: bool, queries: int, keys: int, device: torch.device) -> Tensor:
    """How far each key lies to the right of each query's diagonal."""
    diagonal = torch.arange(queries, device=device) + (keys - queries if align_end else 0)
    return torch.arange(keys, device=device) - diagonal[:, None]


def band_mask(band: Band, queries: int, keys: int, device: torch.device) -> Tensor | None:
    """The band as a bool matrix, or None if it hides nothing."""
    left, right, align_end = band
    if left == UNBOUNDED and right == UNBOUNDED:
        return None
    distance = distances(align_end, queries, keys, device)
    return (distance >= -left) & (distance <= right)


def merge_batch_axes(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives a mask for `shape` the four axes that `shape` has once all but three are merged."""
    if mask.dim() <= 3:
        return mask
    kept = mask.shape[-3:]
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.reshape(kept)
    return mask.expand(*shape[:-3], *kept).flatten(0, -4)
