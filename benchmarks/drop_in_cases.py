"""Existing models with one line changed. The weights are random, so nothing is downloaded."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.benchmarks.race import OURS, Case, Race
from fusedformer.benchmarks.timing import Session, Work
from fusedformer.benchmarks.workload import relative_error

_VOCABULARY = 8000
# The widths of bert-base, distilgpt2, t5-small and a small Llama, two layers deep.
_MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "bert": ("AutoModelForSequenceClassification", {"num_hidden_layers": 2}),
    "gpt2": ("AutoModelForCausalLM", {"n_layer": 2}),
    "t5": ("AutoModelForSeq2SeqLM", {"num_layers": 2, "decoder_start_token_id": 0}),
    "llama": (
        "AutoModelForCausalLM",
        {
            "num_hidden_layers": 2,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
        },
    ),
}
_NEW_TOKENS = 16
# Attention is a small share of these models, so the differences take many rounds to resolve.
_ROUNDS = 30


def _padded(batch: int, length: int, device: torch.device) -> Tensor:
    """True at real tokens. Lengths run from half to full."""
    return (
        torch.arange(length, device=device)
        < torch.linspace(length, length // 2, batch, device=device)[:, None]
    )


def _gradient_step(model: nn.Module, loss: Callable[[], Tensor]) -> Work:
    def step() -> None:
        loss().backward()
        model.zero_grad()

    return step


def _huggingface(kind: str, generate: bool, batch: int, length: int, session: Session) -> Race:
    # Both are slow to import.
    import transformers

    from fusedformer.integrations import huggingface

    huggingface.register()
    transformers.logging.set_verbosity_error()
    auto, sizes = _MODELS[kind]
    tokens = torch.randint(3, _VOCABULARY, (batch, length), device=session.device)
    mask = _padded(batch, length, session.device).long()
    # A decoder continues from the right end, so its prompts are padded on the left.
    inputs = {
        "input_ids": tokens,
        "attention_mask": mask.flip(1) if generate and kind != "t5" else mask,
    }
    labels = {"bert": tokens[:, 0] % 2, "t5": tokens[:, : length // 4].contiguous()}.get(
        kind, tokens
    )
    special = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

    def prepare(implementation: str) -> Work:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes, **special)
        dtype = torch.bfloat16 if session.on_gpu else torch.float32
        model: Any = getattr(transformers, auto).from_config(
            config, attn_implementation=implementation, dtype=dtype
        )
        model.to(session.device).train(not generate)
        if generate:
            return partial(
                model.generate,
                **inputs,
                min_new_tokens=_NEW_TOKENS,
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
            )
        return _gradient_step(model, lambda: model(**inputs, labels=labels).loss)

    amount = batch * _NEW_TOKENS if generate else int(mask.sum())
    return Race(
        {OURS: partial(prepare, huggingface.NAME), '"sdpa"': partial(prepare, "sdpa")},
        amount,
        "tokens/s",
        rounds=_ROUNDS,
    )


def _patched(training: bool, batch: int, length: int, session: Session) -> Race:
    stock = nn.Transformer(256, 4, 2, 2, 1024, batch_first=True, device=session.device).train(
        training
    )
    x = torch.randn(batch, length, 256, device=session.device)
    padding = ~_padded(batch, length, session.device)
    causal = stock.generate_square_subsequent_mask(length, session.device)

    def prepare(model: nn.Module) -> Work:
        forward = partial(
            model,
            x,
            x,
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        return (
            _gradient_step(model, lambda: forward().square().mean())
            if training
            else torch.no_grad()(forward)
        )

    expected: Any = None if training else prepare(stock)()
    return Race(
        {OURS: partial(prepare, ff.patch(deepcopy(stock))), "stock": partial(prepare, stock)},
        batch * length,
        "tokens/s",
        rounds=_ROUNDS,
        error=lambda name, out: None if training else relative_error([out], [expected]),
    )


def cases(session: Session) -> list[Case]:
    table: list[tuple[str, Callable[..., Race], int, int]] = [
        ("nn.Transformer, training", partial(_patched, True), 8, 128),
        ("nn.Transformer, eval", partial(_patched, False), 8, 128),
    ]
    if not session.quick:
        table += [
            ("BERT, fine-tuning", partial(_huggingface, "bert", False), 2, 256),
            ("T5, fine-tuning", partial(_huggingface, "t5", False), 2, 256),
            ("Llama, fine-tuning", partial(_huggingface, "llama", False), 2, 256),
            ("GPT-2, generation", partial(_huggingface, "gpt2", True), 4, 128),
            ("T5, generation", partial(_huggingface, "t5", True), 4, 128),
            ("Llama, generation", partial(_huggingface, "llama", True), 4, 128),
        ]
    scale = 16 if session.on_gpu else 1
    return [
        Case(name, f"{batch * scale} x {length}", partial(build, batch * scale, length))
        for name, build, batch, length in table
    ]
