"""One SentencePiece BPE vocabulary for both languages."""

import io
import re
from collections.abc import Sequence
from itertools import chain, islice
from typing import Self

import sentencepiece

from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN

# A larger corpus is sampled evenly, which bounds the memory that learning takes.
_MOST_PAIRS = 500_000


class Tokenizer:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialised)

    @classmethod
    def learn(cls, text: ParallelText, pairs: int, vocab_size: int) -> Self:
        """The vocabulary is smaller than `vocab_size` if the text has too few distinct pieces."""
        if not any(source.strip() and target.strip() for source, target in text.pairs()):
            raise InputError(f"{text.source} and {text.target} have no pair of lines with text")
        sample = islice(text.pairs(), 0, None, -(-pairs // _MOST_PAIRS))
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=chain.from_iterable(sample), model_writer=model, model_type="bpe",
                vocab_size=vocab_size, hard_vocab_limit=False, character_coverage=1.0,
                unk_id=UNKNOWN, bos_id=BEGIN, eos_id=END, minloglevel=2,
            )  # fmt: skip
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            reason = f"its characters alone need a vocab_size of {needed[1]}" if needed else error
            raise InputError(f"cannot learn a vocabulary from {text.source}: {reason}") from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(lines))

    def decode(self, tokens: list[int]) -> str:
        return self._processor.decode(tokens)

    def pieces(self, tokens: list[int]) -> list[str]:
        return self._processor.id_to_piece(tokens)
