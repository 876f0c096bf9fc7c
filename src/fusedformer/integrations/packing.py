"""A padded batch as one row of its real tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing:
    """Moves tensors between (batch, length, ...) and (1, tokens, ...)."""

    def __init__(self, real: Tensor) -> None:
        """`real` is (batch, length), and False at padding."""
        self.real = real
        self.used = False  # by a layer
        self.batch, self.length = real.shape
        self.places = real.flatten().nonzero()[:, 0]
        self.offsets = F.pad(real.sum(1).cumsum(0, dtype=torch.int32), (1, 0))

    def pack(self, x: Tensor) -> Tensor:
        """`x` may have a batch of one, which then stands for every sequence."""
        places = self.places if x.shape[0] == self.batch else self.places % self.length
        return x.flatten(0, 1).index_select(0, places.to(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        """Padded positions get zeros."""
        padded = x.new_zeros(self.batch * self.length, *x.shape[2:])
        padded.index_copy_(0, self.places.to(x.device), x.squeeze(0))
        return padded.unflatten(0, (self.batch, self.length))
