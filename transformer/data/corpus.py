"""A parallel corpus, tokenised once into memory-mapped files."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from fusedformer.transformer.data.text import ParallelText, in_blocks
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.files import atomic_write
from fusedformer.transformer.model.special_tokens import END

_TOKEN, _OFFSET = np.dtype("<i4"), np.dtype("<i8")


def kept_sentences(
    text: ParallelText, tokenizer: Tokenizer, max_length: int, counts: Counter[str]
) -> Iterator[list[list[int]]]:
    """Blocks of alternating sources and targets. Counts pairs as "kept", "empty" or "too long"."""
    for block in in_blocks(text.pairs()):
        kept = []
        for source, target in tokenizer.encode_pairs(block):
            if not source or not target:
                counts["empty"] += 1
            elif max(len(source), len(target)) + 1 > max_length:
                counts["too long"] += 1
            else:
                counts["kept"] += 1
                kept += [[*source, END], [*target, END]]
        if kept:
            yield kept


def corpus_files(stem: Path) -> list[Path]:
    return [stem.with_suffix(".tokens"), stem.with_suffix(".offsets")]


class Corpus:
    """Sources and targets alternate in one array of tokens. Each ends with the end token."""

    def __init__(self, stem: Path) -> None:
        tokens, offsets = corpus_files(stem)
        self._tokens = np.asarray(np.memmap(tokens, _TOKEN, "r"))
        self._offsets = np.asarray(np.memmap(offsets, _OFFSET, "r"))

    @staticmethod
    def write(
        stem: Path, text: ParallelText, tokenizer: Tokenizer, max_length: int
    ) -> Counter[str]:
        """Gives the counts of `kept_sentences`."""
        counts: Counter[str] = Counter()
        tokens_path, offsets_path = corpus_files(stem)
        with atomic_write(offsets_path) as offsets, atomic_write(tokens_path) as tokens:
            ends = np.zeros(1, _OFFSET)
            offsets.write(ends.tobytes())
            for kept in kept_sentences(text, tokenizer, max_length, counts):
                ends = ends[-1] + np.cumsum([len(sentence) for sentence in kept], dtype=_OFFSET)
                tokens.write(np.fromiter(chain.from_iterable(kept), _TOKEN).tobytes())
                offsets.write(ends.tobytes())
        return counts

    def sha256(self) -> str:
        digest = hashlib.sha256(self._offsets.data)
        digest.update(self._tokens.data)
        return digest.hexdigest()

    def is_well_formed(self, vocab_size: int) -> bool:
        """Whether the offsets cut the tokens into whole pairs."""
        tokens, offsets = self._tokens, self._offsets
        return bool(
            len(offsets) % 2
            and (offsets[0], offsets[-1]) == (0, len(tokens))
            and (np.diff(offsets) > 1).all()
            and (tokens[offsets[1:] - 1] == END).all()
            and 0 <= tokens.min() <= tokens.max() < vocab_size
        )

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def lengths(self, pairs: np.ndarray) -> np.ndarray:
        """(pairs, 2): the tokens in each source and target."""
        return np.diff(self._offsets[2 * pairs[:, None] + np.arange(3)])

    def sentences(self, pairs: np.ndarray, side: int) -> list[np.ndarray]:
        begins, ends = self._offsets[2 * pairs + side], self._offsets[2 * pairs + side + 1]
        return [self._tokens[begin:end] for begin, end in zip(begins, ends, strict=True)]
