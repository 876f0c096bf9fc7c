"""Training, beside other programs with the same weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.race import OURS, Case, Race, Skipped
from fusedformer.benchmarks.stock import StockTransformer
from fusedformer.benchmarks.timing import Session, Work
from fusedformer.benchmarks.workload import relative_error
from fusedformer.transformer import Packed, Transformer, TransformerConfig
from fusedformer.transformer.model.special_tokens import BEGIN, END
from fusedformer.transformer.training.optimiser import make_adam

_VOCABULARY = 10000
_IGNORED = -100
_COMPILED, _ON_ONEDNN = "nn.Transformer, compiled", "nn.Transformer, on oneDNN"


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


def _linear_on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
    return torch.ops.aten.mkldnn_linear(rows, weight, bias).to_dense().unflatten(0, x.shape[:-1])


def _on_onednn(loss: Callable[[], Tensor]) -> Tensor:
    """torch itself takes oneDNN for fp32 only if it is handed tensors in oneDNN's layout."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", _linear_on_onednn, "AutogradCPU")
        return loss()


def _training(preset: str, tokens: int, session: Session) -> Race:
    start = Transformer(TransformerConfig.preset(preset, vocab_size=_VOCABULARY)).to(session.device)
    source, labels = _sorted_batch(tokens, session.device)
    target = labels.shifted(BEGIN)
    padded = (source.pad(source.tokens), ~source.exists(), target.pad(target.tokens))
    classes = labels.pad(labels.tokens).masked_fill(~labels.exists(), _IGNORED).flatten()

    def loss_of(model: Any) -> Tensor:
        with torch.autocast(session.device.type, torch.bfloat16, enabled=session.on_gpu):
            if isinstance(model, Transformer):
                return model.loss(source, target, labels.tokens, 0.1) / len(labels.tokens)
            return F.cross_entropy(model(*padded).flatten(0, 1), classes, label_smoothing=0.1)

    def without_dropout(model: Any, loss: Callable[[], Tensor]) -> list[Tensor]:
        model.eval()
        value = loss()
        model.train()
        # Every layer has a part in the embedding's gradient.
        return [value.detach(), *torch.autograd.grad(value, model.embedding)]

    def prepare(name: str) -> Work:
        if name == _COMPILED and session.quick:
            raise Skipped("not compiled under --quick")
        model: Any = deepcopy(start) if name == OURS else StockTransformer(start)
        loss = partial(loss_of, model)
        loss = partial(_on_onednn, loss) if name == _ON_ONEDNN else loss
        checked = without_dropout(model, loss)
        if name == _COMPILED:
            model.compile_layers()
        optimiser = make_adam(list(model.parameters()))
        optimiser.param_groups[0]["lr"] = 1e-6

        def step() -> list[Tensor]:
            loss().backward()
            optimiser.step()
            optimiser.zero_grad()
            return checked

        return step

    stock = StockTransformer(start)
    expected = without_dropout(stock, partial(loss_of, stock))
    names = [OURS, "nn.Transformer", _COMPILED] + [_ON_ONEDNN] * (not session.on_gpu)
    return Race(
        {name: partial(prepare, name) for name in names},
        len(labels.tokens),
        "tokens/s",
        error=lambda _, found: relative_error(found, expected),
    )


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
    expected = unfused()
    return Race(
        {OURS: lambda: fused, "linear, cross_entropy": lambda: unfused},
        tokens,
        "tokens/s",
        error=lambda _, found: relative_error(found, expected),
    )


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
