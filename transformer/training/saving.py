"""The files that follow from a checkpoint: its snapshot, the best weights and the model.

They are written after it, so a crash loses nothing that resuming cannot write again.
"""

from pathlib import Path

import torch

from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import set_aside
from fusedformer.transformer.storage.weights import Notes, Progress, WeightFiles, Weights

Contents = dict[Path, tuple[Weights, Notes]]


def derived_files(
    files: WeightFiles, progress: Progress, latest: Weights, best: Weights | None = None
) -> Contents:
    """`latest` is the average at this step. `best` is read from its file unless it is given."""
    run, step = files.run, progress.step
    contents: Contents = {}
    if step in progress.snapshots:
        contents[run.snapshot(step)] = files.model.state_dict(), {"step": step}
    if best is None and progress.best_step == step:
        best = latest
    if best is not None:
        contents[run.best] = best, {"step": progress.best_step, "alpha": progress.best_alpha}
    if progress.behind_best:
        notes = {"step": step, "best_step": progress.best_step, "alpha": progress.best_alpha}
        contents[run.model] = best or files.read(run.best)[0], notes
    else:
        validated = {"best_step": step} if progress.validated_step == step else {}
        contents[run.model] = latest, {"step": step, "alpha": progress.alpha} | validated
    return contents


def save(files: WeightFiles, progress: Progress, state: Weights, latest: Weights) -> None:
    files.note_snapshot(progress)
    files.write_checkpoint(progress, state)
    for path, content in derived_files(files, progress, latest).items():
        files.write(path, *content)
    for old in set(files.run.snapshot_steps()) - set(progress.snapshots):
        files.run.snapshot(old).unlink()


def check_not_behind(files: WeightFiles, progress: Progress) -> None:
    """An older checkpoint, put back by mistake, must not replace what came after it."""
    for path in (files.run.model, files.run.best):
        step = _read_if_sound(files, path)[1].get("step", 0)
        if step > progress.step:
            raise InputError(
                f"{files.run.checkpoint} is from step {progress.step}, but {path} is from step "
                f"{step}; restore the newer checkpoint, or start a new run from this with --init"
            )


def find_best(files: WeightFiles, progress: Progress, latest: Weights) -> Weights | None:
    """The weights of the best validation, from wherever a copy survives."""
    run, step = files.run, progress.best_step
    if step < 0:
        return None
    for path, key, absent in ((run.best, "step", 0), (run.model, "best_step", None)):
        weights, notes = _read_if_sound(files, path)
        if weights and notes.get(key, absent) == step:
            return weights
    if step == progress.step:
        return latest
    raise InputError(
        f"{run.best} is missing, damaged or not this run's best; restore it, or start a new run "
        "from this one with --init"
    )


def repair(files: WeightFiles, contents: Contents, latest: Weights) -> None:
    """Writes the files again, and keeps whatever stood there that this run cannot make again."""
    known = [latest, *(weights for weights, _ in contents.values())]
    for path, content in contents.items():
        old, notes = _read_if_sound(files, path)
        if "file" not in notes and not any(_equal(old, weights) for weights in known):
            set_aside(path)
        files.write(path, *content)


def _read_if_sound(files: WeightFiles, path: Path) -> tuple[Weights, Notes]:
    try:
        return files.read(path)
    except InputError:
        return {}, {}


def _equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(x, second[name].cpu()) for name, x in first.items()
    )
