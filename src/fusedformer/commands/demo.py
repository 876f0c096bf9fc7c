"""Time the three kernels beside PyTorch, then train a small Transformer. Needs no download."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fusedformer.benchmarks import suites, tables
from fusedformer.benchmarks.timing import Session
from fusedformer.commands.options import add_device
from fusedformer.transformer import Translator
from fusedformer.transformer.data import number_words
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.training import train

_CASES = {
    "attention": ("causal", "padding mask", "dropout", "window as a mask", "dense 64"),
    "softmax": ("mask", "mask, dropout"),
    "layer_norm": ("plain", "dropout and residual"),
}
_SETTINGS: dict[str, Any] = {
    "layers": 2,
    "dropout": 0.0,
    "batch_tokens": 1024,
    "warmup_steps": 150,
    "learning_rate": 0.002,
}
_HELD_OUT = 500


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=int, default=500, metavar="N", help="training steps (default: 500)"
    )
    add_device(parser)


def run(arguments: Namespace) -> int:
    session = Session(choose_device(arguments.device), quick=True)
    plan: dict = {
        suite: [case for case in suites.RACES[suite](session) if case.name in names]
        for suite, names in _CASES.items()
    }
    print("1. The kernels beside PyTorch, forward and backward", flush=True)
    *_, results = suites.run(plan, session)
    for suite, rows in results["suites"].items():
        print(f"\n{suite}\n\n{tables.summary(suite, rows)}")

    print("\n2. Training a Transformer to turn number words into digits\n", flush=True)
    numbers = number_words.distinct_numbers(20000)
    unseen = numbers[:_HELD_OUT]
    with tempfile.TemporaryDirectory() as name:
        text = number_words.write_pairs(Path(name, "numbers"), numbers[_HELD_OUT:])
        outcome = train(
            text,
            Path(name, "run"),
            device=arguments.device,
            max_steps=arguments.steps,
            max_minutes=3,
            **_SETTINGS,
        )
        if outcome.signal:
            return 128 + outcome.signal
        found = Translator.load(Path(name, "run"), arguments.device).translate(
            map(number_words.in_words, unseen)
        )
    print()
    for number, digits in zip(unseen[:8], found, strict=False):
        print(f"{number_words.in_words(number):>62}  ->  {digits}")
    right = sum(
        digits == number_words.in_digits(number)
        for number, digits in zip(unseen, found, strict=True)
    )
    print(f"\n{right} of {_HELD_OUT} unseen numbers are exactly right.")
    return 0
