"""Translating, beside other programs with the same weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.benchmarks import pretrained
from fusedformer.benchmarks.race import OURS, Case, Race, Skipped
from fusedformer.benchmarks.stock import StockTransformer
from fusedformer.benchmarks.timing import Session, Work
from fusedformer.benchmarks.translation_peers import CTranslate2, Layout, in_transformers
from fusedformer.transformer import Packed, Transformer, TransformerConfig, Translator
from fusedformer.transformer.decoding.search import Search, Searcher
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN

_VOCABULARY, _LENGTH = 10000, 16
# Of the sentences in a batch, CTranslate2 is raced at these counts.
_PEER_BATCHES = (32, 128)


def _untrained(preset: str, count: int, session: Session) -> tuple[Transformer, list[list[int]]]:
    model = Transformer(TransformerConfig.preset(preset, vocab_size=_VOCABULARY))
    words = np.random.default_rng(0).integers(END + 1, _VOCABULARY, (count, _LENGTH - 1))
    return model.to(session.device).eval(), [[*row, END] for row in words.tolist()]


def _layouts(together: int, session: Session) -> dict[str, Layout]:
    """CTranslate2's threads may share each batch, or each take their own."""
    threads = 1 if session.on_gpu else torch.get_num_threads()
    return {
        f"CTranslate2, {workers} x {threads // workers} threads, batches of {batch}": Layout(
            workers, threads // workers, batch
        )
        for workers in sorted({1, threads})
        for batch in sorted({min(size, -(-together // workers)) for size in _PEER_BATCHES})
    }


def _greedy(preset: str, count: int, session: Session) -> Race:
    """Greedy, for as many tokens as the source has. `nn.Transformer` has no cache."""
    model, sources = _untrained(preset, count, session)
    searcher, source = Searcher(model), Packed.of(sources, session.device)

    def ours() -> Tensor:
        found = searcher(sources, Search(beam=1, extra_length=0))
        return torch.tensor([best[0].tokens for best in found])

    def theirs() -> Work:
        stock = StockTransformer(model).eval()
        padded, padding = source.pad(source.tokens), ~source.exists()

        @torch.inference_mode()
        def greedy() -> Tensor:
            memory, history = stock.encode(padded, padding), padded.new_full((count, 1), BEGIN)
            for _ in range(_LENGTH - 1):
                logits = F.linear(stock.decode(history, memory, padding)[:, -1], stock.embedding)
                logits[:, [UNKNOWN, BEGIN, END]] = -torch.inf
                history = torch.cat((history, logits.argmax(-1, keepdim=True)), 1)
            return history[:, 1:].cpu()

        return greedy

    expected = ours()
    return Race(
        {OURS: lambda: ours, "nn.Transformer": theirs},
        expected.numel(),
        "tokens/s",
        error=lambda name, tokens: float((tokens != expected).float().mean()),
    )


def _shortfall(model: Transformer, sources: list[list[int]]) -> Callable[[list[list[int]]], float]:
    """Programs break ties, round and stop in their own ways. So a result's error is how far its
    loss for each token, under the fp32 model, lies from that of the first result, as a share of
    the loss of guessing."""
    source, losses = Packed.of(sources, model.embedding.device), []

    @torch.inference_mode()
    def error(targets: list[list[int]]) -> float:
        labels = Packed.of([[*tokens, END] for tokens in targets], source.tokens.device)
        total = model.loss(source, labels.shifted(BEGIN), labels.tokens)
        losses.append(float(total) / len(labels.tokens))
        return abs(losses[-1] - losses[0]) / math.log(model.config.vocab_size)

    return error


def _fixed_length(preset: str, count: int, precision: str, session: Session) -> Race:
    """Beam 4 with untrained weights, for as many tokens as the source has."""
    model, sources = _untrained(preset, count, session)
    search, lengths = Search(extra_length=0), (_LENGTH - 1, _LENGTH - 1)

    def ours() -> Work:
        searcher = Searcher(model, precision)
        return lambda: [best[0].tokens for best in searcher(sources, search)]

    def theirs(layout: Layout) -> Work:
        peer = CTranslate2(model, None, precision, layout)
        return partial(peer.search, sources, search.beam, *lengths)

    contenders: dict[str, Callable[[], Work]] = {OURS: ours}
    contenders |= {name: partial(theirs, x) for name, x in _layouts(count, session).items()}
    if precision == "fp32":
        contenders["transformers"] = lambda: partial(
            in_transformers(model), sources, search.beam, *lengths
        )
    error = _shortfall(model, sources)
    return Race(contenders, count * (_LENGTH - 1), "tokens/s", error=lambda _, found: error(found))


def real_text(
    session: Session,
    count: int = 1000,
    precision: str = "fp32",
    alone: bool = False,
    joined: int = 1,
    **options: Any,
) -> Race:
    """Text to text with a trained model: `count` lines of `joined` sentences each."""
    if session.run is None:
        raise Skipped("needs a trained model; pass --run")
    sentences = pretrained.lines(session, count * joined, "test2016.en")
    lines = [" ".join(sentences[i : i + joined]) for i in range(0, len(sentences), joined)]
    calls = [[line] for line in lines] if alone else [lines]
    translator = Translator.load(session.run, session.device, precision=precision)
    model, tokenizer, search = translator.model, translator.tokenizer, Search(**options)

    def ours() -> list[str]:
        return [text for call in calls for text in translator.translate(call, **options)]

    def theirs(layout: Layout) -> Work:
        peer = CTranslate2(model, tokenizer, precision, layout)
        return partial(peer.translate, calls, search.beam, search.extra_length)

    contenders: dict[str, Callable[[], Work]] = {OURS: lambda: ours}
    together = min(len(calls[0]), search.batch_size * torch.get_num_threads())
    contenders |= {name: partial(theirs, x) for name, x in _layouts(together, session).items()}
    error = _shortfall(model, [[*tokens, END] for tokens in tokenizer.encode_sources(lines)])
    return Race(
        contenders,
        len(lines),
        "lines/s",
        error=lambda _, found: error(tokenizer.encode(found)),
        rounds=3,
    )


def cases(session: Session) -> list[Case]:
    scale = 4 if session.on_gpu else 1
    precisions = ["fp32"] if session.on_gpu else ["fp32", "int8"]

    def real(name: str, shape: str, **options: Any) -> Case:
        return Case(f"trained, {name}", shape, partial(real_text, **options))

    def fixed(preset: str, count: int, precision: str) -> Case:
        name, shape = f"translate {preset}, {precision}", f"{count} sentence{'s' * (count > 1)}"
        return Case(name, shape, partial(_fixed_length, preset, count, precision))

    count = 64 * scale
    quick = [Case("translate tiny, greedy", f"{count} sentences", partial(_greedy, "tiny", count))]
    if session.quick:
        return quick
    return [
        *(real(f"a file, {x}", "1,000 lines", precision=x) for x in precisions),
        *(
            real(f"one at a time, {x}", "100 lines", count=100, precision=x, alone=True)
            for x in precisions
        ),
        real("greedy", "1,000 lines", beam=1),
        real("beam 12", "100 lines", count=100, beam=12),
        real("batches of 8", "200 lines", count=200, batch_size=8),
        real("long lines", "50 lines of 6 sentences", count=50, joined=6),
        *(fixed("base", size, x) for size in (16 * scale, 1) for x in precisions),
        *quick,
    ]
