"""Dropout as a function of a seed and an element's position, the same on every backend.

Rows are numbered across all leading axes. One Philox4x32-7 draw, keyed by the seed, at the counter
(c, row's low word, row's high word, 0) gives eight 16-bit numbers. Word w of draw c serves columns
32 * (c // 4) + 8 * w + 2 * (c % 4) and, with its high half, the next one: the columns that one
GPU thread holds of a tensor-core tile, and also one shuffle away from a CPU vector.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ROUNDS = 7
_WORD = 0xFFFFFFFF

# (seed, drop_threshold, keep_gain): an element whose draw is below the threshold is dropped, and
# the others are multiplied by the gain.
Dropout = tuple[Tensor | None, int, float]


def dropout_of(call: Any) -> Dropout:
    return call.seed, call.drop_threshold, call.keep_gain


def philox(seed: Tensor, counter: Sequence[Tensor]) -> list[Tensor]:
    """Four 32-bit words, held in int64."""
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    a, b, c, d = counter
    for _ in range(ROUNDS):
        # The products may wrap around, which leaves their 64 bits intact.
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ key0) & _WORD, second & _WORD
        c, d = ((first >> 32) ^ d ^ key1) & _WORD, first & _WORD
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def number_rows(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), device=device).reshape(shape)


def apply_dropout(x: Tensor, dropout: Dropout, row_ids: Tensor | None = None) -> Tensor:
    seed, threshold, gain = dropout
    if seed is None:
        return x
    if row_ids is None:
        row_ids = number_rows(x.shape[:-1], x.device)
    groups = (x.shape[-1] + 31) // 32
    rows = row_ids[..., None, None]
    counters = number_rows((groups, 4), x.device)
    words = torch.stack(philox(seed, (counters, rows & _WORD, rows >> 32, rows * 0)), dim=-2)
    draws = torch.stack((words & 0xFFFF, words >> 16), dim=-1).flatten(-4)
    return x * (draws[..., : x.shape[-1]] >= threshold) * gain
