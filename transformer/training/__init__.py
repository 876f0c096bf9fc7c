"""From parallel text to a run folder."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusedformer.transformer.config import Limits, Recipe, TransformerConfig
from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.storage.run_folder import RunFolder
from fusedformer.transformer.training.configuring import Request
from fusedformer.transformer.training.preparation import prepare
from fusedformer.transformer.training.processes import joined
from fusedformer.transformer.training.trainer import Outcome, Trainer

__all__ = ["Outcome", "train"]

PathLike = str | os.PathLike
Text = PathLike | Sequence[PathLike] | Sequence[Sequence[PathLike]]


def train(
    text: Text | None,
    out: PathLike,
    *,
    valid: Text | None = None,
    init: PathLike | None = None,
    trees: bool = False,
    resume: bool = False,
    device: str | None = None,
    **settings: Any,
) -> Outcome:
    """Trains as `fusedformer train` does.

    `text` and `valid` are each a (source, target) pair of files, a tab-separated file, or a list
    of corpora, each (source, target) or (file,). A resumed run needs neither. With
    `trees`, each is a file of constituency trees, or a list of (file,).
    `settings` takes `preset` and the fields of `TransformerConfig`, `Recipe` and `Limits`.
    """
    known = {"preset", *asdict(TransformerConfig()), *asdict(Recipe()), *asdict(Limits())}
    if unknown := settings.keys() - known:
        raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
    splits = {"train": text, "valid": valid}
    texts = {split: _parallel_text(given, trees) for split, given in splits.items() if given}
    run, place = RunFolder(out), choose_device(device)
    if not text and not (resume and run.config.exists()):
        raise InputError(
            f"there is no run to resume: {run.config} is missing"
            if resume
            else "train needs --src and --tgt, --tsv, --trees or --dataset, or else --resume"
        )
    with joined(place) as team, ExitStack() as stack:
        if team.leads:
            stack.enter_context(run.locked())
            prepare(run, Request(texts, settings, Path(init) if init else None, resume), place)
        team.largest(0)
        return Trainer(run, place, team).train()


def _parallel_text(text: Any, trees: bool) -> ParallelText:
    if isinstance(text, PathLike):
        text = [text]
    corpora = [text] if all(isinstance(item, PathLike) for item in text) else text
    if any(isinstance(files, PathLike) or len(files) not in (1, 2) for files in corpora):
        raise InputError(f"each corpus must be (source, target) or (file,), unlike in {text}")
    if trees and any(len(files) != 1 for files in corpora):
        raise InputError(f"each corpus of trees must be (file,), unlike in {text}")
    return ParallelText((tuple(map(Path, files)) for files in corpora), trees)
