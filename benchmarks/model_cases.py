"""Training, beside other programs with the same weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.benchmarks.race import OURS, Case, Race, Skipped
from fusedformer.benchmarks.stock import StockTransformer
from fusedformer.benchmarks.timing import Session, Work
from fusedformer.transformer import Packed, Transformer, TransformerConfig
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.training.trainer import make_optimiser

_VOCABULARY = 10000
_IGNORED = -100


def _sentences(lengths: np.ndarray, device: torch.device) -> Packed:
    generator = np.random.default_rng(0)
    return Packed.of(
        [[*generator.integers(END + 1, _VOCABULARY, n - 1), END] for n in lengths], device
    )


def _sorted_batch(tokens: int, device: torch.device) -> tuple[Packed, Packed]:
    """A batch from a corpus sorted by length, which suits padding best: sources of one length, and
    targets up to three tokens shorter or longer."""
    count = tokens // 16
    return _sentences(np.full(count, 16), device), _sentences(np.arange(count) % 7 + 13, device)


def _stock(model: Transformer, compile: bool, session: Session) -> StockTransformer:
    if compile and session.quick:
        raise Skipped("not compiled under --quick")
    stock = StockTransformer(model)
    if compile:
        stock.compile_layers()
    return stock


def _training_step(model: nn.Module, loss: Callable[[], Tensor], session: Session) -> Work:
    optimiser = make_optimiser(model)
    optimiser.param_groups[0]["lr"] = 1e-6

    def step() -> None:
        with torch.autocast(session.device.type, torch.bfloat16, enabled=session.on_gpu):
            value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def _training(preset: str, tokens: int, session: Session) -> Race:
    model = Transformer(TransformerConfig.preset(preset, vocab_size=_VOCABULARY)).to(session.device)
    source, labels = _sorted_batch(tokens, session.device)
    target = labels.shifted(BEGIN)

    def ours() -> Work:
        return _training_step(
            model, lambda: model.loss(source, target, labels.tokens, 0.1) / tokens, session
        )

    def theirs(compile: bool) -> Work:
        stock = _stock(model, compile, session)
        inputs = (source.pad(source.tokens), ~source.exists(), target.pad(target.tokens))
        classes = labels.pad(labels.tokens).masked_fill(~labels.exists(), _IGNORED).flatten()
        return _training_step(
            stock,
            lambda: F.cross_entropy(stock(*inputs).flatten(0, 1), classes, label_smoothing=0.1),
            session,
        )

    runners = {
        OURS: ours,
        "nn.Transformer": partial(theirs, False),
        "nn.Transformer, compiled": partial(theirs, True),
    }
    return Race(runners, len(labels.tokens), "tokens/s")  # type: ignore[arg-type]


def _loss(tokens: int, session: Session) -> Race:
    """`linear_cross_entropy` at the size of the paper's base model."""
    config = TransformerConfig()
    hidden, weight = (
        torch.randn(rows, config.d_model, device=session.device).mul_(0.2).requires_grad_()
        for rows in (tokens, config.vocab_size)
    )
    target = torch.randint(config.vocab_size, (tokens,), device=session.device)

    def work(loss: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        with torch.autocast(session.device.type, torch.bfloat16, enabled=session.on_gpu):
            value = loss(target, label_smoothing=0.1)
        return torch.autograd.grad(value, (hidden, weight))

    fused = partial(work, partial(ff.linear_cross_entropy, hidden, weight))
    unfused = partial(
        work, lambda *rest, **options: F.cross_entropy(hidden @ weight.T, *rest, **options)
    )
    return Race({OURS: lambda: fused, "linear, cross_entropy": lambda: unfused}, tokens, "tokens/s")


def cases(session: Session) -> list[Case]:
    scale = 4 if session.on_gpu else 1

    def training(preset: str, tokens: int) -> Case:
        return Case(f"train {preset}", f"{tokens} tokens", partial(_training, preset, tokens))

    quick = [training("tiny", 4096 * scale)]
    if session.quick:
        return quick
    return [
        *quick,
        training("base", 16384 if session.on_gpu else 1024),
        Case("loss of base", f"{2048 * scale} x 37,000", partial(_loss, 2048 * scale)),
    ]
