"""A model's weights in other translation programs."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
import torch
from torch import nn

from fusedformer.transformer import Transformer
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.export import ctranslate2_format, transformers_format
from fusedformer.transformer.files import write_files
from fusedformer.transformer.model.special_tokens import BEGIN, END

# search(sources, beam, fewest tokens, most tokens)
PeerSearch = Callable[[list[list[int]], int, int, int], list[list[int]]]


def in_transformers(model: Transformer) -> PeerSearch:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), transformers_format.model_files(model))
        peer: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    peer.to(model.embedding.device)

    def search(sources: list[list[int]], beam: int, fewest: int, most: int) -> list[list[int]]:
        rows = [torch.tensor(tokens) for tokens in sources]
        padded = nn.utils.rnn.pad_sequence(rows, True, BEGIN).to(peer.device)
        found = peer.generate(
            padded, attention_mask=padded != BEGIN, num_beams=beam, min_new_tokens=fewest,
            max_new_tokens=most, early_stopping=True,
        )  # fmt: skip
        return [[token for token in row if token > END] for row in found.tolist()]

    return search


class Layout(NamedTuple):
    """How CTranslate2 uses the processor."""

    workers: int  # each takes batches of its own
    threads: int  # of each worker
    batch: int  # the most sentences in a batch


class _Setup(NamedTuple):
    folder: str
    device: str
    precision: str
    layout: Layout


@cache
def _translator(setup: _Setup) -> Any:
    import ctranslate2

    return ctranslate2.Translator(
        setup.folder,
        setup.device,
        compute_type={"fp32": "float32", "int8": "int8"}[setup.precision],
        inter_threads=setup.layout.workers,
        intra_threads=setup.layout.threads,
    )


@cache
def _pieces(folder: str) -> Any:
    return sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")


def _search_pieces(
    setup: _Setup, sources: list[list[str]], beam: int, fewest: int, most: int
) -> list[list[str]]:
    found = _translator(setup).translate_batch(
        sources,
        beam_size=beam,
        min_decoding_length=fewest,
        max_decoding_length=most,
        max_batch_size=setup.layout.batch,
    )
    return [result.hypotheses[0] for result in found]


def _translate(setup: _Setup, calls: list[list[str]], beam: int, extra_length: int) -> list[str]:
    pieces = _pieces(setup.folder)
    found: list[str] = []
    for lines in calls:
        sources = [pieces.encode(line, out_type=str) for line in lines]
        most = max(map(len, sources)) + extra_length
        found += map(pieces.decode, _search_pieces(setup, sources, beam, 1, most))
    return found


class CTranslate2:
    """The exported model. Without a tokenizer, its pieces are the tokens' numbers.

    It runs in a process of its own: beside a second team of OpenMP threads, torch's and its own
    stop spinning between calls, and both programs slow down several-fold.
    """

    def __init__(
        self, model: Transformer, tokenizer: Tokenizer | None, precision: str, layout: Layout
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        files = ctranslate2_format.model_files(model)
        if tokenizer is None:
            numbers = list(map(str, range(model.config.vocab_size)))
            files |= ctranslate2_format.vocabulary_files(numbers)
        else:
            files |= ctranslate2_format.tokenizer_files(tokenizer, model.config)
        write_files(Path(self._folder.name), files)
        self._setup = _Setup(self._folder.name, model.embedding.device.type, precision, layout)
        context = get_context("forkserver")
        context.set_forkserver_preload([__name__, "ctranslate2"])
        self._process = ProcessPoolExecutor(1, context)

    def search(
        self, sources: list[list[int]], beam: int, fewest: int, most: int
    ) -> list[list[int]]:
        # The exported model adds the end token itself.
        pieces = [list(map(str, tokens[:-1])) for tokens in sources]
        found = self._process.submit(_search_pieces, self._setup, pieces, beam, fewest, most)
        return [list(map(int, row)) for row in found.result()]

    def translate(self, calls: list[list[str]], beam: int, extra_length: int) -> list[str]:
        """The whole loop over the calls runs in its process."""
        return self._process.submit(_translate, self._setup, calls, beam, extra_length).result()
