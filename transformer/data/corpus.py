"""A parallel corpus, tokenised once into memory-mapped files."""

from collections import Counter
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.files import atomic_write
from fusedformer.transformer.model.special_tokens import END

_PAIRS_AT_ONCE = 4096
_TOKEN, _OFFSET = np.dtype("<i4"), np.dtype("<i8")


def fate(source: list[int], target: list[int], max_length: int) -> str:
    if not source or not target:
        return "empty"
    return "too long" if max(len(source), len(target)) + 1 > max_length else "kept"


class Corpus:
    """Sources and targets alternate in one array of tokens. Each ends with the end token."""

    def __init__(self, stem: Path) -> None:
        self._tokens = np.asarray(np.memmap(stem.with_suffix(".tokens"), _TOKEN, "r"))
        self._offsets = np.asarray(np.memmap(stem.with_suffix(".offsets"), _OFFSET, "r"))

    @staticmethod
    def exists(stem: Path) -> bool:
        return stem.with_suffix(".offsets").exists() and stem.with_suffix(".tokens").exists()

    @staticmethod
    def write(
        stem: Path, text: ParallelText, tokenizer: Tokenizer, max_length: int
    ) -> Counter[str]:
        """Counts the pairs by their `fate`."""
        counts: Counter[str] = Counter()
        pairs, total = text.pairs(), 0
        with (
            atomic_write(stem.with_suffix(".offsets")) as offsets,
            atomic_write(stem.with_suffix(".tokens")) as tokens,
        ):
            offsets.write(np.zeros(1, _OFFSET).tobytes())
            while lines := list(chain.from_iterable(islice(pairs, _PAIRS_AT_ONCE))):
                encoded, kept = tokenizer.encode(lines), []
                for source, target in zip(encoded[::2], encoded[1::2], strict=True):
                    verdict = fate(source, target, max_length)
                    counts[verdict] += 1
                    if verdict == "kept":
                        kept += [[*source, END], [*target, END]]
                ends = total + np.cumsum([len(sentence) for sentence in kept], dtype=_OFFSET)
                total = ends[-1] if kept else total
                tokens.write(np.fromiter(chain.from_iterable(kept), _TOKEN).tobytes())
                offsets.write(ends.tobytes())
        return counts

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def lengths(self, pairs: np.ndarray) -> np.ndarray:
        """(pairs, 2): the tokens in each source and target."""
        return np.diff(self._offsets[2 * pairs[:, None] + np.arange(3)])

    def sentences(self, pairs: np.ndarray, side: int) -> list[np.ndarray]:
        begins, ends = self._offsets[2 * pairs + side], self._offsets[2 * pairs + side + 1]
        return [self._tokens[begin:end] for begin, end in zip(begins, ends, strict=True)]
