"""Sentences laid end to end, with no padding."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

Tokens = Sequence[int] | np.ndarray


class Packed(NamedTuple):
    tokens: Tensor  # (T,)
    positions: Tensor  # (T,), counted from each sentence's start
    offsets: Tensor  # (sentences + 1,), int32
    longest: int

    @classmethod
    def of(cls, sentences: Sequence[Tokens], device: torch.device | str = "cpu") -> Self:
        lengths = np.array([len(sentence) for sentence in sentences])
        offsets = np.concatenate(([0], lengths.cumsum()))
        positions = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
        arrays = (np.concatenate(sentences).astype(np.int64), positions, offsets.astype(np.int32))
        tokens, places, starts = (torch.from_numpy(x).to(device, non_blocking=True) for x in arrays)
        return cls(tokens, places, starts, int(lengths.max()))

    def exists(self) -> Tensor:
        """(sentences, longest): True where a padded batch would hold a token."""
        return torch.arange(self.longest, device=self.tokens.device) < self.offsets.diff()[:, None]

    def pad(self, rows: Tensor) -> Tensor:
        """(T, ...) to (sentences, longest, ...), filled with zeros."""
        exists = self.exists()
        return rows.new_zeros((*exists.shape, *rows.shape[1:])).index_put((exists,), rows)

    def twice(self) -> Self:
        offsets = torch.cat((self.offsets, self.offsets[1:] + len(self.tokens)))
        return type(self)(self.tokens.repeat(2), self.positions.repeat(2), offsets, self.longest)

    def shifted(self, first: int) -> Self:
        """The decoder's input for these targets: each sentence moved right behind `first`."""
        return self._replace(tokens=self.tokens.roll(1).masked_fill(self.positions == 0, first))
