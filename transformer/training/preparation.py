"""Brings a run folder to where training can go on, whether it is new, stopped or damaged.

Everything is checked before anything is written, and a crash at any point can be resumed.
"""

import sys
from collections import Counter

import numpy as np
import torch

from fusedformer.transformer.data.corpus import Corpus, corpus_files, kept_sentences
from fusedformer.transformer.data.text import ParallelText, Survey
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import set_aside, write_bytes
from fusedformer.transformer.storage.run_config import RunConfig, Split
from fusedformer.transformer.storage.run_folder import Record, RunFolder
from fusedformer.transformer.storage.weights import Progress, WeightFiles, Weights, load_model
from fusedformer.transformer.training import saving
from fusedformer.transformer.training.configuring import (
    Request,
    changed_config,
    new_config,
    other_text,
)
from fusedformer.transformer.training.validation import score_again


def prepare(run: RunFolder, request: Request, device: torch.device) -> None:
    started = run.config.exists()
    if started and not request.resume:
        raise InputError(f"{run.path} already holds a run; add --resume, or choose another folder")
    if not started and not run.is_empty():
        raise InputError(
            f"{run.path} is not empty, and has no {run.config.name} that would make it a run; "
            "restore that, or choose another folder"
        )
    stored, tokenizer = (run.read_config(), None) if started else new_config(request)
    files = WeightFiles(run, stored)
    fresh = not run.checkpoint.exists()
    progress, state = _start(files) if fresh else files.load_checkpoint()
    saving.check_not_behind(files, progress)
    log = _log_until(run, progress, stored.recipe.checkpoint_every)
    files.config = config = changed_config(run, stored, request)
    latest = files.averaged(progress)
    best = saving.find_best(files, progress, latest)
    tokenizer = tokenizer or _find_tokenizer(run, config)
    to_tokenise = _check_corpora(run, stored, config, tokenizer, request)

    if not started:
        run.write_config(config)
    if not run.tokenizer.is_file() or run.tokenizer.read_bytes() != tokenizer.serialised:
        set_aside(run.tokenizer)
        write_bytes(run.tokenizer, tokenizer.serialised)
    for name, split in config.data.items():
        if name in to_tokenise:
            _tokenise(run, name, split.text(), tokenizer, config.model.max_length)
        if name in to_tokenise or not split.corpus_sha256:
            split.corpus_sha256 = Corpus(run.corpus(name)).sha256()
    run.write_log(log)
    run.write_config(config)
    valid_sha256 = config.data["valid"].corpus_sha256 if "valid" in config.data else ""
    if fresh or valid_sha256 != progress.valid_sha256:
        if best:
            files.model.to(device)
            score_again(files, progress, latest, best)
        progress.valid_sha256 = valid_sha256
        files.write_checkpoint(progress, state)
    saving.repair(files, saving.derived_files(files, progress, latest, best), latest)


def _start(files: WeightFiles) -> tuple[Progress, Weights]:
    run = files.run
    if run.model.exists() or run.best.exists() or run.snapshot_steps() or run.read_log():
        raise InputError(
            f"{run.checkpoint} is missing, and starting again would overwrite the trained model; "
            f"restore it, or train on in a new folder with --init {run.path}"
        )
    if not files.config.init:
        return Progress(), {}
    parent = load_model(files.config.init)
    files.model.load_state_dict(parent.model.state_dict())
    return Progress(alpha=parent.alpha), {}


def _log_until(run: RunFolder, progress: Progress, checkpoint_every: int) -> list[Record]:
    """Without the steps after the checkpoint, which will be taken again."""
    log = run.read_log()
    kept = [record for record in log if record["step"] <= progress.step]
    foreign = kept and progress.first_loss not in (0, kept[0]["loss"])
    if foreign or (log and log[-1]["step"] > progress.step + checkpoint_every):
        raise InputError(
            f"{run.log} does not go with {run.checkpoint}; restore the one that was replaced, or "
            "move the log away to start a new one"
        )
    logged_tokens = kept[-1]["target_tokens"] if kept else 0
    if logged_tokens < progress.target_tokens - progress.unlogged_tokens:
        print(f"{run.log} has lost lines; it goes on from step {progress.step}", file=sys.stderr)
    return kept


def _stored_text(split: Split, needed_for: str) -> tuple[ParallelText, Survey]:
    text = split.text()
    try:
        survey = text.survey()
        reasons = other_text(text, survey.sha256, split) if split.files else ["no file is named"]
    except (InputError, OSError) as error:
        reasons = [str(error)]
    if reasons:
        raise InputError(
            f"{needed_for}, and rebuilding needs the run's text, but {'; '.join(reasons)}. "
            "Give the text files again"
        )
    return text, survey


def _find_tokenizer(run: RunFolder, config: RunConfig) -> Tokenizer:
    """A lost one is made again, but only a digest can prove that it is the same."""
    try:
        return run.read_tokenizer(config)
    except InputError as error:
        if not config.tokenizer_sha256:
            raise
        if not config.init:
            text, survey = _stored_text(config.data["train"], str(error))
            tokenizer = Tokenizer.learn(text, survey, config.vocab_limit)
        else:
            try:
                tokenizer = RunFolder(config.init).read_tokenizer(config)
            except InputError:
                raise error from None
        if tokenizer.sha256 != config.tokenizer_sha256:
            raise
        return tokenizer


def _check_corpora(
    run: RunFolder, stored: RunConfig, config: RunConfig, tokenizer: Tokenizer, request: Request
) -> set[str]:
    """Gives the splits that must be tokenised, having made sure that they can be."""
    to_tokenise = set()
    for name, split in config.data.items():
        if split.trees != tokenizer.for_trees:
            kind = "trees" if tokenizer.for_trees else "parallel text"
            raise InputError(f"the run's model is for {kind}, unlike {split.text()}")
        same_text = name in stored.data and stored.data[name].sha256 == split.sha256
        corpus = _sound_corpus(run, name, split, len(tokenizer)) if same_text else None
        if corpus and (split.corpus_sha256 or name not in request.texts):
            continue
        names = " or ".join(map(str, corpus_files(run.corpus(name))))
        text = request.texts.get(name) or _stored_text(split, f"{names} is missing or damaged")[0]
        first = next(kept_sentences(text, tokenizer, config.model.max_length, Counter()), None)
        if not first:
            raise InputError(
                f"every pair of {text} has an empty side or more than max_length "
                f"({config.model.max_length}) tokens"
            )
        if not corpus:
            to_tokenise.add(name)
            continue
        # Release 0.1 noted no digests, so its corpus and tokenizer must vouch for each other.
        sources = corpus.sentences(np.arange(min(len(first) // 2, len(corpus))), 0)
        if [source.tolist() for source in sources] != first[::2]:
            raise InputError(
                f"{run.tokenizer} does not go with {names}; restore the tokenizer, or delete the "
                "other two to have them rebuilt"
            )
    return to_tokenise


def _sound_corpus(run: RunFolder, name: str, split: Split, vocab_size: int) -> Corpus | None:
    try:
        corpus = Corpus(run.corpus(name))
    except (OSError, ValueError):
        return None
    if split.corpus_sha256:
        return corpus if corpus.sha256() == split.corpus_sha256 else None
    return corpus if len(corpus) <= split.pairs and corpus.is_well_formed(vocab_size) else None


def _tokenise(
    run: RunFolder, name: str, text: ParallelText, tokenizer: Tokenizer, max_length: int
) -> None:
    counts = Corpus.write(run.corpus(name), text, tokenizer, max_length)
    print(
        f"{name}: kept {counts['kept']} pairs; dropped {counts['empty']} with an empty side and "
        f"{counts['too long']} longer than {max_length} tokens",
        file=sys.stderr,
    )
