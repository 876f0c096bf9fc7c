"""A beam search's step on fixed buffers, which is recorded once and serves batch after batch.

The cache's pages hold one token each, and a block table lists a beam's ancestors. So nothing but
small tables moves when beams are reordered or a sentence finishes.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.kernels.backends.step_calls import Beams
from fusedformer.kernels.functional import replay
from fusedformer.kernels.functional.step import advance_beams, store_tokens
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.model.transformer import Memory, Transformer

_STRETCH = 8  # steps


class _Rows(NamedTuple):
    """What the model reads of `Beams`."""

    tokens: Tensor
    positions: Tensor
    lengths: Tensor
    block_table: Tensor


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]  # without the end token


class Room(NamedTuple):
    """What a decoder's buffers can hold."""

    sentences: int
    source_length: int
    steps: int


class Decoder:
    """It serves one thread at a time."""

    def __init__(
        self, model: Transformer, room: Room, beam: int, n_best: int, alpha: float
    ) -> None:
        self.room, self._model = room, model
        config, like, count = model.config, model.embedding, room.sentences

        def full(value: float, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return like.new_full((count, *shape), value, dtype=dtype)

        def pages(tokens: int) -> Memory:
            sizes = (config.key_size, config.value_size)
            return [[like.new_empty(tokens, config.heads, n) for n in sizes] for _ in model.decoder]

        # A sentence's pages lie together for a few steps, which suits a processor's caches. The
        # memory of steps that never come is never touched.
        stretches = -(-room.steps // _STRETCH)
        numbers = torch.arange(stretches * count * _STRETCH * beam, device=like.device).int()
        table = numbers.view(stretches, count, _STRETCH, beam).permute(1, 3, 0, 2).flatten(2)
        self._start = Beams(
            going=full(0),
            limits=full(0),
            endings=full(0),
            log_p=full(-torch.inf, beam, dtype=torch.float32),
            tokens=full(BEGIN, beam, dtype=torch.int64),
            positions=full(0, beam, dtype=torch.int64),
            lengths=full(1, beam),
            block_table=table[..., : room.steps].contiguous(),
            history=full(END, beam, room.steps),
            best_scores=full(-torch.inf, n_best, dtype=torch.float32),
            best_tokens=full(END, n_best, room.steps),
        )
        self._start.log_p[:, 0] = 0
        self._beams = Beams(*(x.clone() for x in self._start))
        self._columns = torch.arange(room.source_length, dtype=torch.int32, device=like.device)
        self._source_table, self._source_lengths = full(0, room.source_length), full(0)
        self._memory = pages(count * room.source_length)
        places, caches = model.position_table(room.steps), pages(len(numbers))
        step = partial(_step, model, places, caches, self._memory, alpha)
        state = [*self._beams, self._source_table, self._source_lengths]
        # At first all beams are alike, so only one runs. No sentence finishes, so none moves.
        first = _Rows(*(getattr(self._start, name)[:, :1].contiguous() for name in _Rows._fields))
        self._first_step = replay.record(partial(step, first), state, 1, like)
        self._later_steps = replay.record(partial(step, None), state, beam, like)

    def search(self, source: Packed, limits: list[int]) -> list[list[Hypothesis] | None]:
        """Each sentence's hypotheses, best first, or None if it needs more steps than there are."""
        count, beams = len(limits), self._beams
        for pages, encoded in zip(self._memory, self._model.encode(source), strict=True):
            for target, rows in zip(pages, encoded, strict=True):
                target[: rows.shape[0]] = rows
        for now, start in zip(beams, self._start, strict=True):
            now.copy_(start)
        beams.going[:count] = 1
        beams.limits[:count] = beams.limits.new_tensor(limits)
        torch.add(source.offsets[:-1, None], self._columns, out=self._source_table[:count])
        self._source_lengths[:count] = source.offsets.diff()

        if self._first_step.run(count, 1) < count:
            return [[] for _ in limits]  # some scores are not finite
        self._later_steps.run(count, self.room.steps - 1)

        # The sentences have changed places, but their sources have not.
        starts = self._source_table[:count, 0]
        ends = (beams.going, beams.best_scores, beams.best_tokens[..., : max(limits) + 1])
        results = zip(*(x[:count].tolist() for x in (starts, *ends)), strict=True)
        return [None if going else _ranked(*best) for _, going, *best in sorted(results)]


def _ranked(scores: list[float], rows: list[list[int]]) -> list[Hypothesis]:
    found = (Hypothesis(x, row[: row.index(END)]) for x, row in zip(scores, rows, strict=True))
    return sorted((x for x in found if x.score > -torch.inf), reverse=True)


def _step(
    model: Transformer,
    places: Tensor,
    caches: Memory,
    memory: Memory,
    alpha: float,
    first: _Rows | None,
    state: Sequence[Tensor],
) -> None:
    *fields, source_table, source_lengths = state
    beams = Beams(*fields)
    rows = first or _Rows(beams.tokens, beams.positions, beams.lengths, beams.block_table)
    tokens, positions, lengths, table = (x[: len(source_table)].flatten(0, 1) for x in rows)

    def attend_cache(cache: list[Tensor], q: Tensor, *fresh: Tensor) -> Tensor:
        for x, pages in zip(fresh, cache, strict=True):
            store_tokens(x.flatten(1), pages.flatten(1), table, lengths)
        return _attend(q, *cache, table=table, lengths=lengths)

    x = model.look_up(tokens, positions, places)
    attends = [partial(attend_cache, cache) for cache in caches]
    attend_source = partial(_attend, table=source_table, lengths=source_lengths)
    advance_beams(model.logits(model.decode(x, attends, memory, attend_source)), beams, END, alpha)


def _attend(q: Tensor, k: Tensor, v: Tensor, *, table: Tensor, lengths: Tensor) -> Tensor:
    """The queries are divided evenly among the table's rows."""
    queries = q.unflatten(0, (len(table), -1)).transpose(1, 2)
    out = ff.attention(
        queries, k.unsqueeze(2), v.unsqueeze(2), key_lengths=lengths, block_table=table
    )
    return out.transpose(1, 2).flatten(0, 1)
