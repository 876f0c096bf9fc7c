"""Which pairs make each step. Packed batches waste nothing on mixed lengths, so none are sorted."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fusedformer.transformer.data.corpus import Corpus
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.special_tokens import BEGIN


class Batch(NamedTuple):
    source: Packed
    target: Packed
    labels: Tensor

    @classmethod
    def of(cls, corpus: Corpus, pairs: np.ndarray, device: torch.device) -> Self:
        source, labels = (Packed.of(corpus.sentences(pairs, side), device) for side in (0, 1))
        return cls(source, labels.shifted(BEGIN), labels.tokens)


def shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The pair at each place of an endless stream that holds every pair once an epoch.

    A Feistel network permutes the indices, so the order needs neither memory nor saved state.
    """
    epochs, indices = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = (epochs + np.uint64(1)) * np.uint64(0xD1342543DE82EF95) + np.uint64(seed)
    half = np.uint64((size.bit_length() + 1) // 2)
    pending = np.ones(len(indices), bool)
    while pending.any():
        left, right = np.divmod(indices[pending], np.uint64(1) << half)
        for round_key in np.arange(6, dtype=np.uint64) << np.uint64(40):
            mixed = (right + round_key ^ keys[pending]) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xDA942042E4DD58B5)
            left, right = right, left ^ mixed >> np.uint64(64) - half
        indices[pending] = left << half | right
        # An index past the end is permuted again until it lands inside.
        pending = indices >= size
    return indices.astype(np.int64)


def _fitting(corpus: Corpus, pairs: np.ndarray, tokens: int) -> int:
    """How many of the first pairs have at most `tokens` on either side."""
    return int((corpus.lengths(pairs).cumsum(0).max(1) <= tokens).sum())


def next_pairs(corpus: Corpus, cursor: int, tokens: int, seed: int, at_least: int) -> np.ndarray:
    """The pairs of the step that starts `cursor` pairs into the stream."""
    # A sentence has two tokens or more.
    most = max(min(tokens // 2, len(corpus)), at_least)
    pairs = shuffled(cursor + np.arange(most), len(corpus), seed)
    return pairs[: max(_fitting(corpus, pairs, tokens), at_least)]


def in_pieces(corpus: Corpus, pairs: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
    while len(pairs):
        count = max(_fitting(corpus, pairs[:tokens], tokens), 1)
        yield pairs[:count]
        pairs = pairs[count:]
