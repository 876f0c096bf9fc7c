"""Beam search, as in the paper's section 6.1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fusedformer.kernels.backends import steering
from fusedformer.kernels.backends.torch_private import parameter_tables, version_of
from fusedformer.transformer.config import PAPER_ALPHA, Settings, setting
from fusedformer.transformer.decoding.decoder import Decoder, Hypothesis, Room
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.transformer import Transformer

# Batches of long sentences hold fewer, to bound the cache.
_TOKENS_PER_SENTENCE = 32
# More beams than this make a CPU's products no faster, and push the rest out of its caches.
_BEAMS_PER_THREAD = 192
# A batch first gets this many steps beyond its source's length. Whatever needs more starts again.
_FIRST_EXTRA_STEPS = 64


@dataclass(frozen=True)
class Search(Settings):
    beam: int = setting(4, "beam size; 1 is greedy", 1, 1024)
    alpha: float = setting(PAPER_ALPHA, "a score is log p / ((5 + length) / 6)^alpha", 0, 10)
    extra_length: int = setting(
        50, "the output has at most this many tokens more than the input", 0, 10_000
    )
    n_best: int = setting(1, "translations per line; above 1, printed with line number and score")
    batch_size: int = setting(256, "the most sentences decoded together")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_best > self.beam:
            raise InputError(f"n_best ({self.n_best}) cannot exceed beam ({self.beam})")


class Searcher:
    """Searches with a model's weights as they are now. Threads may share one."""

    def __init__(self, model: Transformer, precision: str = "fp32") -> None:
        self._model = model.for_inference(precision)
        # Walking the modules again for each sentence would take as long as several steps.
        self._holders = parameter_tables(model)
        self._origin = self._describe(model, precision)
        # Decoders that no thread is using, each with the settings that it was recorded for.
        self._idle: list[tuple[tuple, Decoder]] = []

    def is_current(self, model: Transformer, precision: str) -> bool:
        """Whether this was made from that model, whose weights have not moved or changed since."""
        return self._origin == self._describe(model, precision)

    def _describe(self, model: Transformer, precision: str) -> tuple:
        weights = [x for holder in self._holders for x in holder.values() if x is not None]
        return model, precision, [(x.data_ptr(), version_of(x)) for x in weights]

    @torch.inference_mode()
    def __call__(self, sources: Sequence[list[int]], search: Search) -> list[list[Hypothesis]]:
        """The best hypotheses for each sentence, best first. Each has a token at least."""
        most, device = search.batch_size, self._model.embedding.device
        if device.type == "cpu":
            most = min(most, -(-_BEAMS_PER_THREAD * torch.get_num_threads() // search.beam))
        found: list[list[Hypothesis]] = [[] for _ in sources]
        with torch.autocast(device.type, enabled=False):
            for batch in similar_lengths(list(map(len, sources)), search.batch_size, most):
                results = self._search([sources[i] for i in batch], search, _FIRST_EXTRA_STEPS)
                for index, hypotheses in zip(batch, results, strict=True):
                    found[index] = hypotheses
        return found

    def _search(
        self, sources: list[list[int]], search: Search, extra_steps: int
    ) -> list[list[Hypothesis]]:
        model = self._model
        source = Packed.of(sources, model.embedding.device)
        longest = max(1 << (source.longest - 1).bit_length(), _TOKENS_PER_SENTENCE)
        steps = longest + min(search.extra_length, extra_steps)
        limits = [max(len(tokens) - 1 + search.extra_length, 1) for tokens in sources]
        if model.learned_positions is not None:
            steps = min(steps, model.config.max_length)
            limits = [min(limit, model.config.max_length - 1) for limit in limits]

        settings = (search.beam, search.n_best, search.alpha)
        key, room = (*settings, steering.thread.forced), Room(len(sources), longest, steps)
        decoder = self._take_idle(key, room) or Decoder(model, room, *settings)
        found = decoder.search(source, limits)
        self._idle.append((key, decoder))

        unfinished = [tokens for tokens, x in zip(sources, found, strict=True) if x is None]
        again = iter(self._search(unfinished, search, 4 * extra_steps) if unfinished else ())
        return [next(again) if x is None else x for x in found]

    def _take_idle(self, key: tuple, room: Room) -> Decoder | None:
        """One that does not suit is dropped, so there are never more than threads at once."""
        try:
            own_key, decoder = self._idle.pop()
        except IndexError:
            return None
        fits = all(has >= needs for has, needs in zip(decoder.room, room, strict=True))
        return decoder if fits and own_key == key else None


def similar_lengths(lengths: list[int], size: int, most: int | None = None) -> Iterator[list[int]]:
    """Sentences of one length tend to finish together. `most` is a further limit on a batch."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(min(most or size, size * _TOKENS_PER_SENTENCE // lengths[order[start]]), 1)
        yield order[start : start + count]
        start += count
