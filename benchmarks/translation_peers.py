"""A model's weights in other translation programs.

Each function takes the model and gives one that beam-searches lists of tokens.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedformer.transformer import Transformer
from fusedformer.transformer.export import ctranslate2_format, transformers_format
from fusedformer.transformer.files import write_files
from fusedformer.transformer.model.special_tokens import BEGIN, END

# search(sources, beam, fewest tokens, most tokens)
Searcher = Callable[[list[list[int]], int, int, int], list[list[int]]]


def in_transformers(model: Transformer) -> Searcher:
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


@cache
def _ctranslate2_translator(folder: str, device: str, workers: int, threads: int) -> Any:
    import ctranslate2

    return ctranslate2.Translator(
        folder, device, compute_type="float32", inter_threads=workers, intra_threads=threads
    )


def _ctranslate2_search(
    setup: tuple, sources: list[list[int]], beam: int, fewest: int, most: int
) -> list[list[int]]:
    translator = _ctranslate2_translator(*setup)
    found = translator.translate_batch(
        # The exported model adds the end token itself.
        [list(map(str, tokens[:-1])) for tokens in sources], beam_size=beam,
        min_decoding_length=fewest, max_decoding_length=most,
        max_batch_size=-(-len(sources) // translator.num_translators),
    )  # fmt: skip
    return [list(map(int, result.hypotheses[0])) for result in found]


def in_ctranslate2(model: Transformer, split: bool = False) -> Searcher:
    """With `split`, each thread takes its own share of the sentences.

    It runs in a process of its own: beside a second team of OpenMP threads, torch's and its own
    stop spinning between calls, and both programs slow down several-fold.
    """
    folder = tempfile.TemporaryDirectory()
    vocabulary = ctranslate2_format.vocabulary_files(list(map(str, range(model.config.vocab_size))))
    write_files(Path(folder.name), ctranslate2_format.model_files(model) | vocabulary)
    threads = torch.get_num_threads()
    layout = (threads, 1) if split else (1, threads)
    process = ProcessPoolExecutor(1, get_context("spawn"))

    def search(*arguments: Any) -> list[list[int]]:
        setup = (folder.name, model.embedding.device.type, *layout)
        return process.submit(_ctranslate2_search, setup, *arguments).result()

    return search
