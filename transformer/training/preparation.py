"""Starts a run folder, or checks that a resumed one is given the same data and settings."""

import sys
from dataclasses import asdict, replace
from typing import Any

from fusedformer.transformer.config import Limits, Recipe, TransformerConfig
from fusedformer.transformer.data.corpus import Corpus, fate
from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import write_bytes
from fusedformer.transformer.run_folder import RunFolder

DEFAULT_PRESET = "tiny"


def prepare(
    run: RunFolder, texts: dict[str, ParallelText], settings: dict[str, Any], resume: bool
) -> None:
    """Leaves the config, the tokenizer and the corpora in place. Safe to repeat after a crash.

    `texts` has the split "train", and may have "valid". `settings` holds only what the user set.
    """
    started = run.config.exists()
    if started and not resume:
        raise InputError(f"{run.path} already holds a run; add --resume, or choose another folder")
    if not started and not run.is_empty():
        raise InputError(f"{run.path} is not empty and holds no run; choose another folder")
    preset = settings.get("preset", DEFAULT_PRESET)
    Limits(**Limits.own_part(settings))
    if started:
        config = run.read_config()
    else:
        model = TransformerConfig.preset(preset, **TransformerConfig.own_part(settings))
        recipe = Recipe.preset(preset, **Recipe.own_part(settings))
        config = {"preset": preset, "vocab_limit": model.vocab_size, "recipe": asdict(recipe)}

    surveys = {split: text.survey() for split, text in texts.items()}
    data = {split: {"pairs": pairs, "sha256": sums} for split, (pairs, sums) in surveys.items()}
    if started:
        _check_same(run, config, settings, texts, data)
    if run.tokenizer.exists():
        tokenizer = run.read_tokenizer()
    else:
        tokenizer = Tokenizer.learn(texts["train"], surveys["train"][0], config["vocab_limit"])
        if not started:
            config |= {"model": asdict(replace(model, vocab_size=len(tokenizer))), "data": data}
            _check_usable(texts, tokenizer, model.max_length)
            run.write_config(config)
        write_bytes(run.tokenizer, tokenizer.serialised)

    max_length = config["model"]["max_length"]
    for split, text in texts.items():
        if not Corpus.exists(run.corpus(split)):
            counts = Corpus.write(run.corpus(split), text, tokenizer, max_length)
            print(
                f"{split}: kept {counts['kept']} pairs; dropped {counts['empty']} with an empty "
                f"side and {counts['too long']} longer than {max_length} tokens",
                file=sys.stderr,
            )


def _check_usable(texts: dict[str, ParallelText], tokenizer: Tokenizer, max_length: int) -> None:
    for text in texts.values():
        if not any(
            fate(source, target, max_length) == "kept"
            for source, target in map(tokenizer.encode, text.pairs())
        ):
            raise InputError(
                f"every pair of {text.source} and {text.target} has an empty side or more than "
                f"max_length ({max_length}) tokens"
            )


def _check_same(
    run: RunFolder,
    config: dict[str, Any],
    settings: dict[str, Any],
    texts: dict[str, ParallelText],
    data: dict[str, Any],
) -> None:
    # A setting that the folder lacks has its default.
    stored = asdict(TransformerConfig(**config["model"])) | asdict(Recipe(**config["recipe"]))
    stored |= {"preset": config["preset"], "vocab_size": config["vocab_limit"]}
    differences = [
        f"{name} is {value}, but was {stored[name]}"
        for name, value in settings.items()
        if name in stored and value != stored[name]
    ]
    if "valid" in config["data"] and "valid" not in data:
        differences.append("the validation files are missing")
    for split, text in texts.items():
        if split not in config["data"]:
            differences.append("the run had no validation files")
            continue
        sides = zip(text, data[split]["sha256"], config["data"][split]["sha256"], strict=True)
        differences += [f"{path} holds other text" for path, new, old in sides if new != old]
    if differences:
        raise InputError(f"cannot resume {run.path}: {'; '.join(differences)}")
