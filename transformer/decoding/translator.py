"""Text in, text out."""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import torch

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.decoding.search import Hypothesis, Search, beam_search
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.model.transformer import Transformer
from fusedformer.transformer.plots import plot_heads
from fusedformer.transformer.run_folder import RunFolder, load_tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Batches of long sentences hold fewer, to bound the cache.
_TOKENS_PER_SENTENCE = 32


class Translation(NamedTuple):
    text: str
    score: float


class Translator:
    """A trained model with its tokenizer. Options are the fields of `Search`."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer

    @classmethod
    def load(cls, folder: str | os.PathLike, device: str | torch.device | None = None) -> Self:
        run = RunFolder(folder)
        config = TransformerConfig(**run.read_config()["model"])
        if not run.model.exists():
            raise InputError(f"{run.path} has no {run.model.name}")
        # The random start is about to be replaced, and must not use up the caller's draws.
        with torch.random.fork_rng([]):
            model = Transformer(config)
        try:
            model.load_state_dict(load_tensors(run.model)[0])
        except RuntimeError as error:
            raise InputError(f"{run.model} does not fit {run.config}: {error}") from None
        tokenizer = run.read_tokenizer()
        if len(tokenizer) != config.vocab_size:
            raise InputError(f"{run.tokenizer} does not fit {run.config}")
        return cls(model.to(choose_device(device)), tokenizer)

    @overload
    def translate(self, text: str, **options: Any) -> str: ...
    @overload
    def translate(self, text: Iterable[str], **options: Any) -> list[str]: ...
    def translate(self, text: str | Iterable[str], **options: Any) -> str | list[str]:
        """Translates one sentence, or each of several. A blank one gives an empty string."""
        lines = [text] if isinstance(text, str) else text
        best = [found[0].text for found in self.n_best(lines, **options)]
        return best[0] if isinstance(text, str) else best

    def n_best(self, lines: Iterable[str], **options: Any) -> list[list[Translation]]:
        """Up to `n_best` translations of each line, best first.

        A line longer than the model's `max_length` is translated in parts, whose scores add up.
        """
        search = Search(**options)
        parts = [self._cut(tokens) for tokens in self.tokenizer.encode(list(lines))]
        found = iter(self._search([part for line in parts for part in line], search))
        results = []
        for line in parts:
            ranks = zip(*(next(found) for _ in line), strict=False)
            results.append([self._join(rank) for rank in ranks] or [Translation("", 0.0)])
        return results

    @torch.inference_mode()
    def plot_attention(self, sentence: str, kind: str = "cross", **options: Any) -> "Figure":
        """Every layer's and head's "encoder", "decoder" or "cross" weights for one translation."""
        parts = self._cut(self.tokenizer.encode([sentence])[0])
        if len(parts) != 1:
            raise InputError(
                f"the sentence must have 1 to {self.model.config.max_length - 1} tokens"
            )
        source, target = parts[0], [*self._search(parts, Search(**options))[0][0].tokens, END]
        read = [BEGIN, *target[:-1]]
        axes = {"encoder": (source, source), "decoder": (target, read), "cross": (target, source)}
        if kind not in axes:
            raise InputError(f"kind must be one of {', '.join(axes)}, not {kind!r}")
        packed = (Packed.of([tokens], self.model.embedding.device) for tokens in (source, read))
        weights = torch.cat(getattr(self.model(*packed, return_attention=True)[1], kind))
        return plot_heads(weights.float().cpu().numpy(), *map(self.tokenizer.pieces, axes[kind]))

    def _cut(self, tokens: list[int]) -> list[list[int]]:
        count = -(-len(tokens) // (self.model.config.max_length - 1))
        edges = [len(tokens) * part // max(count, 1) for part in range(count + 1)]
        return [[*tokens[edges[part] : edges[part + 1]], END] for part in range(count)]

    def _search(self, sources: list[list[int]], search: Search) -> list[list[Hypothesis]]:
        found: list[list[Hypothesis]] = [[] for _ in sources]
        for batch in _similar_lengths(sources, search.batch_size):
            packed = Packed.of([sources[index] for index in batch], self.model.embedding.device)
            for index, hypotheses in zip(
                batch, beam_search(self.model, packed, search), strict=True
            ):
                if not hypotheses:
                    raise InputError("the model's scores are not finite; its weights are damaged")
                found[index] = hypotheses
        return found

    def _join(self, parts: tuple[Hypothesis, ...]) -> Translation:
        text = " ".join(self.tokenizer.decode(part.tokens) for part in parts)
        return Translation(text, sum(part.score for part in parts))


def _similar_lengths(sources: list[list[int]], size: int) -> Iterator[list[int]]:
    """Sentences of one length tend to finish together."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    start = 0
    while start < len(order):
        count = max(min(size, size * _TOKENS_PER_SENTENCE // len(sources[order[start]])), 1)
        yield order[start : start + count]
        start += count
