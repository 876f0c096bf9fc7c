"""Text in, text out."""

import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import torch

import fusedformer as ff
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.decoding.decoder import Hypothesis
from fusedformer.transformer.decoding.search import Search, Searcher, similar_lengths
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.model.transformer import Transformer
from fusedformer.transformer.plots import plot_heads
from fusedformer.transformer.storage.weights import load_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Byte tokens can spell these, and a translation is one line.
_LINE_ENDS = str.maketrans("\n\r", "  ")


class Translation(NamedTuple):
    text: str
    score: float


class Likelihood(NamedTuple):
    log_probability: float
    tokens: int  # in the target, with the end token


class Translator:
    """A trained model with its tokenizer. Options are the fields of `Search`.

    `precision` is that of the search's weights: "fp32", "bf16" or "int8". Threads may share one.
    `alpha` is the length penalty of a call that gives none.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        precision: str = "fp32",
        alpha: float = Search.alpha,
    ) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.precision, self.alpha = precision, alpha
        self._searcher = Searcher(model, precision)

    def __reduce__(self) -> tuple:
        return type(self), (self.model, self.tokenizer, self.precision, self.alpha)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike,
        device: str | torch.device | None = None,
        *,
        weights: str | None = None,
        precision: str = "fp32",
    ) -> Self:
        """`weights` may be "best" or "last", in place of the run's own choice."""
        model, tokenizer, alpha = load_model(folder, weights)
        if tokenizer.for_trees:
            raise InputError(f"{folder} was trained on trees; use parse")
        return cls(model.to(choose_device(device)), tokenizer, precision, alpha)

    @overload
    def translate(self, text: str, **options: Any) -> str: ...
    @overload
    def translate(self, text: Iterable[str], **options: Any) -> list[str]: ...
    def translate(self, text: str | Iterable[str], **options: Any) -> str | list[str]:
        """Translates one sentence, or each of several. A blank one gives an empty string."""
        best = [found[0].text for found in self.n_best(text, **options)]
        return best[0] if isinstance(text, str) else best

    def n_best(self, lines: str | Iterable[str], **options: Any) -> list[list[Translation]]:
        """Up to `n_best` translations of each line, best first. A string is one line.

        A line longer than the model's `max_length` is translated in parts, whose scores add up.
        """
        search = self._settings(options)
        parts = [self._cut(tokens) for tokens in self.tokenizer.encode_sources(_as_list(lines))]
        found = iter(self._search([part for line in parts for part in line], search))
        results = []
        for line in parts:
            ranks = zip(*(next(found) for _ in line), strict=False)
            results.append([self._join(rank) for rank in ranks] or [Translation("", 0.0)])
        return results

    @torch.inference_mode()
    def log_probabilities(
        self,
        sources: str | Iterable[str],
        targets: str | Iterable[str],
        *,
        batch_size: int = Search.batch_size,
    ) -> list[Likelihood]:
        """The natural log of each target's probability given its source, with no length penalty.

        It is -inf for a pair that is longer than the model's learned positions.
        """
        sources, targets, model = _as_list(sources), _as_list(targets), self.model
        if len(sources) != len(targets):
            raise InputError(f"there are {len(sources)} sources but {len(targets)} targets")
        encoded = self.tokenizer.encode_pairs(list(zip(sources, targets, strict=True)))
        pairs = [([*source, END], [*target, END]) for source, target in encoded]
        found = [Likelihood(-math.inf, len(target)) for _, target in pairs]
        most = math.inf if model.learned_positions is None else model.config.max_length
        lengths = [max(map(len, pair)) for pair in pairs]
        for batch in similar_lengths(lengths, Search(batch_size=batch_size).batch_size):
            if not (batch := [index for index in batch if lengths[index] <= most]):
                continue
            source, labels = (
                Packed.of([pairs[index][side] for index in batch], model.embedding.device)
                for side in (0, 1)
            )
            features = model.features(source, labels.shifted(BEGIN))
            losses = ff.linear_cross_entropy(
                features, model.embedding, labels.tokens, reduction="none"
            )
            for index, loss in zip(batch, labels.pad(losses).sum(1).tolist(), strict=True):
                found[index] = found[index]._replace(log_probability=-loss)
        return found

    @torch.inference_mode()
    def plot_attention(self, sentence: str, kind: str = "cross", **options: Any) -> "Figure":
        """Every layer's and head's "encoder", "decoder" or "cross" weights for one translation."""
        parts = self._cut(self.tokenizer.encode_sources([sentence])[0])
        if len(parts) != 1:
            raise InputError(
                f"the sentence must have 1 to {self.model.config.max_length - 1} tokens"
            )
        search = self._settings(options)
        source, target = parts[0], [*self._search(parts, search)[0][0].tokens, END]
        read = [BEGIN, *target[:-1]]
        axes = {"encoder": (source, source), "decoder": (target, read), "cross": (target, source)}
        if kind not in axes:
            raise InputError(f"kind must be one of {', '.join(axes)}, not {kind!r}")
        packed = (Packed.of([tokens], self.model.embedding.device) for tokens in (source, read))
        weights = torch.cat(getattr(self.model(*packed, return_attention=True)[1], kind))
        return plot_heads(weights.float().cpu().numpy(), *map(self.tokenizer.pieces, axes[kind]))

    def _settings(self, options: dict[str, Any]) -> Search:
        return Search(**options) if "alpha" in options else Search(**options, alpha=self.alpha)

    def _cut(self, tokens: list[int]) -> list[list[int]]:
        count = -(-len(tokens) // (self.model.config.max_length - 1))
        edges = [len(tokens) * part // max(count, 1) for part in range(count + 1)]
        return [[*tokens[edges[part] : edges[part + 1]], END] for part in range(count)]

    def _search(self, sources: list[list[int]], search: Search) -> list[list[Hypothesis]]:
        if not self._searcher.is_current(self.model, self.precision):
            self._searcher = Searcher(self.model, self.precision)
        found = self._searcher(sources, search)
        if not all(found):
            raise InputError("the model's scores are not finite; its weights are damaged")
        return found

    def _join(self, parts: tuple[Hypothesis, ...]) -> Translation:
        text = " ".join(self.tokenizer.decode(part.tokens) for part in parts)
        return Translation(text.translate(_LINE_ENDS), sum(part.score for part in parts))


def _as_list(lines: str | Iterable[str]) -> list[str]:
    return [lines] if isinstance(lines, str) else list(lines)
