"""Beam search, as in the paper's section 6.1."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.transformer.config import Settings, setting
from fusedformer.transformer.decoding.cache import CachedDecoder
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.model.transformer import Transformer


@dataclass(frozen=True)
class Search(Settings):
    beam: int = setting(4, "beam size; 1 is greedy", 1, 1024)
    alpha: float = setting(0.6, "a score is log p / ((5 + length) / 6)^alpha", 0, 10)
    extra_length: int = setting(
        50, "the output has at most this many tokens more than the input", 0, 10_000
    )
    n_best: int = setting(1, "translations per line; above 1, printed with line number and score")
    batch_size: int = setting(256, "sentences decoded together")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_best > self.beam:
            raise InputError(f"n_best ({self.n_best}) cannot exceed beam ({self.beam})")

    def penalty(self, length: Tensor | int) -> Tensor | float:
        """`length` counts the end token."""
        return ((5 + length) / 6) ** self.alpha


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]  # without the end token


def _largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of the last axis. It can only lie in the groups with the largest maxima."""
    group = 64
    groups = x.shape[-1] // group
    if groups <= count:
        return x.topk(min(count, x.shape[-1]))
    chosen = x[..., : groups * group].unflatten(-1, (groups, group)).amax(-1).topk(count).indices
    columns = (chosen[..., None] * group + torch.arange(group, device=x.device)).flatten(-2)
    ragged = torch.arange(groups * group, x.shape[-1], device=x.device)
    columns = torch.cat((columns, ragged.expand(*x.shape[:-1], -1)), -1)
    values, places = x.gather(-1, columns).topk(count)
    return values, columns.gather(-1, places)


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The log probabilities and ids of the end token, and then of the `count` likeliest words."""
    logits = logits.float()
    # The end token is the last of the special ones.
    words = _largest(logits[..., END + 1 :], count)[1] + (END + 1)
    special = torch.arange(END + 1, device=words.device).expand(*words.shape[:-1], -1)
    tokens = torch.cat((special, words), -1)
    chosen, probabilities = logits.gather(-1, tokens), ff.masked_softmax(logits).gather(-1, tokens)
    # The others' probabilities may underflow, but the largest cannot.
    log_p = chosen - chosen.amax(-1, True) + probabilities.amax(-1, True).log()
    return log_p[..., END:], tokens[..., END:]


@torch.inference_mode()
def beam_search(model: Transformer, source: Packed, search: Search) -> list[list[Hypothesis]]:
    """The best hypotheses for each sentence, best first. Each has a token at least."""
    beam = search.beam
    decoder = CachedDecoder(model, source, beam)
    count = len(decoder.active)
    limits = (source.offsets.diff() - 1 + search.extra_length).clamp(min=1)
    if model.learned_positions is not None:
        limits = limits.clamp(max=len(model.learned_positions) - 1)
    history = source.tokens.new_full((count, beam, 1), BEGIN)
    log_p = torch.full((count, beam), -torch.inf, device=history.device)
    log_p[:, 0] = 0
    finished: list[list[Hypothesis]] = [[] for _ in range(count)]
    endings = torch.zeros_like(limits)

    while len(history):
        length = history.shape[2] - 1
        candidates, choices = _likeliest(decoder.step(history[..., -1]), beam)
        candidates[..., 1:].masked_fill_((limits == length)[:, None, None], -torch.inf)
        if not length:
            candidates[..., 0] = -torch.inf
        # At most `beam` candidates end here, so twice that many leave enough to go on with.
        scores, places = candidates.add_(log_p[..., None]).flatten(1).topk(2 * beam)
        parents, tokens = places // choices.shape[2], choices.flatten(1).gather(1, places)

        active = decoder.active.tolist()
        rows, ranks = (tokens[:, :beam] == END).nonzero(as_tuple=True)
        if len(rows):
            endings.index_add_(0, rows, scores[rows, ranks].isfinite().to(endings.dtype))
            ended = history[rows, parents[rows, ranks], 1:].tolist()
            finals = (scores[rows, ranks] / search.penalty(length + 1)).tolist()
            for row, score, ids in zip(rows.tolist(), finals, ended, strict=True):
                found = finished[active[row]]
                if score > -torch.inf:
                    found[:] = sorted([*found, Hypothesis(score, ids)], reverse=True)[
                        : search.n_best
                    ]

        log_p, ranks = scores.masked_fill(tokens == END, -torch.inf).topk(beam)
        parents, tokens = parents.gather(1, ranks), tokens.gather(1, ranks)
        history = torch.cat((history.take_along_dim(parents[..., None], 1), tokens[..., None]), 2)
        decoder.follow(parents)

        # No continuation can score more than its log p so far at the greatest length. Once a whole
        # beam has ended, a late winner is rare, and only one that could end at once is waited for.
        horizons = limits.masked_fill(endings >= beam, length + 1)
        hopes = (log_p[:, 0] / search.penalty(horizons + 1)).tolist()
        going = [
            row
            for row, (index, hope) in enumerate(zip(active, hopes, strict=True))
            if hope > _score_to_beat(finished[index], search)
        ]
        if len(going) < len(active):
            rows = history.new_tensor(going)
            history, log_p, limits, endings = (x[rows] for x in (history, log_p, limits, endings))
            decoder.keep(rows)
    return finished


def _score_to_beat(found: list[Hypothesis], search: Search) -> float:
    if len(found) < search.n_best:
        return -torch.inf
    return torch.inf if search.beam == 1 else found[-1].score
