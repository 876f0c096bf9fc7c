"""What the user asked for, as the config of a new run or as changes to a stored one."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fusedformer.transformer.config import Limits, Recipe, TransformerConfig
from fusedformer.transformer.data.text import ParallelText, Survey
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.storage.run_config import RunConfig, Split
from fusedformer.transformer.storage.run_folder import RunFolder
from fusedformer.transformer.storage.weights import load_model

# These change how steps are computed, watched or saved, but not what is learned.
_FREE_ON_RESUME = {
    "micro_batch_tokens",
    "precision",
    "checkpoint_every",
    "average",
    "validate_every",
    "log_every",
}
_FREE_ON_INIT = {"dropout", "attention_dropout", "word_dropout", *asdict(Recipe())}
# Trained weights need little warming up, and a short run would otherwise never leave it.
_FINE_TUNING_WARMUP = 1 / 16


@dataclass
class Request:
    texts: dict[str, ParallelText]  # of "train" and "valid", those that were given
    settings: dict[str, Any]  # only those that were given
    init: Path | None
    resume: bool

    @cached_property
    def surveys(self) -> dict[str, Survey]:
        return {split: text.survey() for split, text in self.texts.items()}

    def splits(self) -> dict[str, Split]:
        return {split: Split.of(text, self.surveys[split]) for split, text in self.texts.items()}

    def limits(self, otherwise: Limits) -> Limits:
        """A limit in steps or minutes replaces both."""
        given = Limits.own_part(self.settings)
        if given.keys() & {"max_steps", "max_minutes"}:
            otherwise = Limits(patience=otherwise.patience)
        return replace(otherwise, **given)

    def differences(self, config: RunConfig, free: set[str]) -> list[str]:
        stored = config.settings()
        return [
            f"{name} is {value}, but was {stored[name]}"
            for name, value in self.settings.items()
            if name in stored.keys() - free and value != stored[name]
        ]


def new_config(request: Request) -> tuple[RunConfig, Tokenizer]:
    inherited = _inherited_settings(request, request.init) if request.init else {}
    settings = inherited | request.settings
    preset = settings.get("preset", "parser" if request.texts["train"].trees else "tiny")
    model = TransformerConfig.preset(preset, **TransformerConfig.own_part(settings))
    recipe = Recipe.preset(preset, **Recipe.own_part(settings))
    limits = request.limits(Limits.preset(preset))
    config = RunConfig(preset, model.vocab_size, recipe, model, request.splits(), limits)
    digest = hashlib.sha256()
    if request.init:
        parent, tokenizer, _ = load_model(request.init)
        config.init = str(request.init.resolve())
        digest.update(parent.embedding.detach().numpy().data)
    else:
        tokenizer = Tokenizer.learn(
            request.texts["train"], request.surveys["train"], config.vocab_limit
        )
    config.model = replace(model, vocab_size=len(tokenizer))
    config.tokenizer_sha256 = tokenizer.sha256
    # Not random, so that two runs that learn the same write the same bytes.
    learned = {name: x for name, x in config.settings().items() if name not in _FREE_ON_RESUME}
    digest.update(json.dumps([learned, config.data["train"].sha256, tokenizer.sha256]).encode())
    config.id = digest.hexdigest()[:16]
    return config, tokenizer


def _inherited_settings(request: Request, init: Path) -> dict[str, Any]:
    parent = RunFolder(init).read_config()
    free = _FREE_ON_INIT | ({"max_length"} if parent.model.positions == "sinusoidal" else set())
    if differences := request.differences(parent, free):
        raise InputError(f"cannot start from {init}: {'; '.join(differences)}")
    peak, warmup = parent.recipe.peak_rate(parent.model.d_model), parent.recipe.warmup_steps
    if not parent.init:
        warmup = math.ceil(warmup * _FINE_TUNING_WARMUP)
    return parent.settings() | {"learning_rate": peak, "warmup_steps": warmup}


def changed_config(run: RunFolder, stored: RunConfig, request: Request) -> RunConfig:
    """Refuses any change to what is learned, by name."""
    differences, data = request.differences(stored, _FREE_ON_RESUME), dict(stored.data)
    if request.init and str(request.init.resolve()) != stored.init:
        differences.append(f"init is {request.init}, but was {stored.init or 'not given'}")
    for name, split in request.splits().items():
        old = stored.data.get(name)
        if old and old.sha256 == split.sha256:
            split.corpus_sha256 = old.corpus_sha256
        elif old and name == "train":
            differences += other_text(request.texts[name], split.sha256, old)
        data[name] = split
    if differences:
        raise InputError(f"cannot resume the run of {run.config}: {'; '.join(differences)}")
    recipe = replace(stored.recipe, **Recipe.own_part(request.settings))
    return replace(stored, recipe=recipe, data=data, limits=request.limits(stored.limits))


def other_text(text: ParallelText, sha256: list[str], stored: Split) -> list[str]:
    sides = [side for side, digest in enumerate(sha256) if digest not in stored.sha256[side:][:1]]
    return [f"{name} holds other text" for name in dict.fromkeys(map(text.side_name, sides))]
