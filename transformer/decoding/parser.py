"""Words in, trees out: the paper's section 6.3."""

import os
from collections.abc import Iterable
from typing import Self

import torch

from fusedformer.transformer.data.tree_tags import TOKENS_PER_WORD, source_text, tree_from_tags
from fusedformer.transformer.data.trees import Tree, split_words
from fusedformer.transformer.decoding.search import Search
from fusedformer.transformer.decoding.translator import Translator
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.storage.weights import load_model


class Parser:
    """A model that was trained on trees."""

    def __init__(self, tagger: Translator) -> None:
        self._tagger = tagger

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike,
        device: str | torch.device | None = None,
        *,
        weights: str | None = None,
    ) -> Self:
        model, tokenizer, alpha = load_model(folder, weights)
        if not tokenizer.for_trees:
            raise InputError(f"{folder} was not trained on trees; use translate")
        return cls(Translator(model.to(choose_device(device)), tokenizer, alpha=alpha))

    def parse(self, sentences: str | Iterable[str], *, beam: int = Search.beam) -> list[Tree]:
        """One tree for each sentence of words between spaces. A string is one sentence.

        A sentence longer than the model's `max_length` is parsed in parts, under one root.
        """
        lines = [split_words(x) for x in ([sentences] if isinstance(sentences, str) else sentences)]
        most = max((self._tagger.model.config.max_length - 1) // TOKENS_PER_WORD, 1)
        parts = [[words[i : i + most] for i in range(0, len(words), most)] for words in lines]
        sources = [source_text(part) for line in parts for part in line]
        found = iter(self._tagger.translate(sources, beam=beam, extra_length=0))
        trees = []
        for words, line in zip(lines, parts, strict=True):
            tags: list[str] = []
            for part in line:
                count = TOKENS_PER_WORD * len(part)
                tags += (next(found).split(" ") + [""] * count)[:count]
            trees.append(tree_from_tags(words, tags))
        return trees
