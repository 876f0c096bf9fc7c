"""One SentencePiece vocabulary for both sides: BPE for text, and whole words for trees."""

import hashlib
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Self

import sentencepiece

from fusedformer.transformer.data.text import Pair, ParallelText, Survey, has_text
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN

# A larger corpus is sampled, which bounds the memory that learning takes.
_MOST_PAIRS, _MOST_CHARACTERS = 500_000, 150_000_000
# SentencePiece skips lines over 4,192 bytes, so they are cut, at a space if there is one.
_SHORT_RUN = re.compile(r"(.{1,1000})(?: |$)|(.{1000})")
# It writes a space as the first of these, and skips lines that hold the second.
_SPACE_MARK, _UNKNOWN_MARK = "\u2581", "\u2585"
_BYTE_TOKENS = 256
_OPTIONS = {
    "model_type": "bpe",
    "hard_vocab_limit": False,
    "character_coverage": 1.0,
    # Text is kept as it was written, and a character without a token is spelled in bytes.
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "unk_id": UNKNOWN,
    "bos_id": BEGIN,
    "eos_id": END,
    "minloglevel": 2,
}
# A parser's tags line up with its words, so each is one token. This token marks such a vocabulary.
_TREES = "<trees>"
_TREE_OPTIONS = {"model_type": "word", "byte_fallback": False, "control_symbols": _TREES}


def _sample(text: ParallelText, survey: Survey) -> Iterator[str]:
    """Drawn at random, because a fixed stride can fall in step with a pattern in the file."""
    share = min(_MOST_PAIRS / survey.usable_pairs, _MOST_CHARACTERS / survey.usable_characters)
    generator = random.Random(0)
    for pair in filter(has_text, text.pairs()):
        if generator.random() < share:
            for line in pair:
                yield from map("".join, _SHORT_RUN.findall(line.replace(_UNKNOWN_MARK, " ")))


def _learn_pieces(
    sample: IO[bytes], vocab_size: int, trees: bool
) -> subprocess.CompletedProcess[bytes]:
    sample.seek(0)
    script = Path(__file__).with_name("learn_pieces.py")
    options = json.dumps(_OPTIONS | (_TREE_OPTIONS if trees else {}) | {"vocab_size": vocab_size})
    return subprocess.run(
        [sys.executable, "-P", script, options], stdin=sample, capture_output=True
    )


class Tokenizer:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self.sha256 = hashlib.sha256(serialised).hexdigest()
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(serialised)
        # The vocabularies of release 0.1 normalise text, and have no byte tokens.
        self._keeps_text = self._processor.piece_to_id("<0x00>") != UNKNOWN
        self.for_trees = self._processor.is_control(self._processor.piece_to_id(_TREES))

    @classmethod
    def learn(cls, text: ParallelText, survey: Survey, vocab_size: int) -> Self:
        """The vocabulary is smaller than `vocab_size` if the text has too few distinct pieces.

        The byte tokens count towards it, unless that would leave no room for the characters.
        """
        with tempfile.TemporaryFile() as sample:
            sample.writelines(f"{line}\n".encode() for line in _sample(text, survey))
            for size in (vocab_size, vocab_size + _BYTE_TOKENS):
                result = _learn_pieces(sample, size, text.trees)
                if not result.returncode:
                    return cls(result.stdout)
        reason = result.stderr.decode(errors="replace").strip() or "it was killed; is memory short?"
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", reason):
            reason = f"its characters alone need a vocab_size of {int(needed[1]) - _BYTE_TOKENS}"
        raise InputError(f"cannot learn a vocabulary from {text}: {reason}")

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """A blank line has no tokens."""
        texts = [line if line.strip() else "" for line in lines]
        if self.for_trees:  # SentencePiece would make one token of several unknown words
            words = ([_SPACE_MARK + word for word in text.split(" ") if word] for text in texts)
            return list(map(self._processor.piece_to_id, words))
        # Given a list, SentencePiece starts threads, which takes as long as dozens of lines.
        encoded = (
            self._processor.encode(texts) if len(texts) > 32 else map(self._processor.encode, texts)
        )
        return [
            self._encode_marks(line) if self._keeps_text and _SPACE_MARK in line else tokens
            for line, tokens in zip(lines, encoded, strict=True)
        ]

    def encode_sources(self, lines: Sequence[str]) -> list[list[int]]:
        """Space around a sentence must not change its translation."""
        return self.encode([line.strip(" \t") for line in lines])

    def encode_pairs(self, pairs: Sequence[Pair]) -> Iterator[tuple[list[int], list[int]]]:
        sources, targets = ([pair[side] for pair in pairs] for side in (0, 1))
        return zip(self.encode_sources(sources), self.encode(targets), strict=True)

    def decode(self, tokens: list[int]) -> str:
        return self._processor.decode(tokens)

    def pieces(self, tokens: list[int]) -> list[str]:
        return self._processor.id_to_piece(tokens)

    def _encode_marks(self, line: str) -> list[int]:
        """Spells the space mark in bytes, so that it does not come back as a space."""
        mark = self._processor.piece_to_id([f"<0x{byte:X}>" for byte in _SPACE_MARK.encode()])
        first, *others = line.split(_SPACE_MARK)
        tokens = self._processor.encode(first)
        for part in others:
            # No piece holds a newline, so one keeps the added first space apart, and both go.
            tokens += mark + self._processor.encode(f"\n{part}")[2:]
        return tokens
