"""A run's files of weights: checking whose they are, averaging them, and choosing among them."""

import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fusedformer.transformer.config import PAPER_ALPHA, Recipe
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import write_bytes
from fusedformer.transformer.model.transformer import Transformer
from fusedformer.transformer.storage.run_config import RunConfig
from fusedformer.transformer.storage.run_folder import FORMAT_VERSION, RunFolder

Weights = dict[str, Tensor]
Notes = dict[str, Any]
WEIGHT_CHOICES = ("best", "last")
ADAM_STATE, MUON_STATE = ("step", "exp_avg", "exp_avg_sq"), ("exp_avg",)
# Older checkpoints than this share of the run are too much worse to help an average.
_AVERAGED_FROM = 0.8


@dataclass
class Progress:
    """The counters in a checkpoint."""

    step: int = 0
    pairs: int = 0  # how far the stream of shuffled pairs has been read
    target_tokens: int = 0
    seconds: float = 0.0
    snapshots: list[int] = field(default_factory=list)
    first_loss: float = 0.0  # tells this run's log from another's
    # Summed since the last line of the log.
    unlogged_loss: float = 0.0
    unlogged_tokens: int = 0
    # The rest is about the validation corpus with this digest.
    valid_sha256: str = ""
    best_step: int = -1
    best_bleu: float = -1.0
    best_loss: float = 1e30
    best_alpha: float = PAPER_ALPHA
    stale_validations: int = 0
    validated_step: int = -1
    behind_best: bool = False  # at `validated_step`
    alpha: float = PAPER_ALPHA  # chosen there

    def steps_to_average(self, count: int) -> list[int]:
        """The snapshots that join the current weights in an average of at most `count`."""
        recent = [old for old in self.snapshots if _AVERAGED_FROM * self.step <= old < self.step]
        return recent[max(len(recent) - count + 1, 0) :]


class Trained(NamedTuple):
    model: Transformer
    tokenizer: Tokenizer
    alpha: float


def optimiser_state(recipe: Recipe, name: str, parameter: Tensor) -> tuple[str, ...]:
    """What a checkpoint holds for a parameter beside its value."""
    in_layer = name.startswith(("encoder.", "decoder.")) and parameter.dim() == 2
    return MUON_STATE if in_layer and recipe.optimiser == "muon" else ADAM_STATE


def load_tensors(path: Path) -> tuple[Weights, Notes]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("fusedformer", "{}"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


class WeightFiles:
    """Reads and writes the files that fit `model`, which starts with the run's seeded weights."""

    def __init__(self, run: RunFolder, config: RunConfig) -> None:
        self.run, self.config = run, config
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.recipe.seed)
            self.model = Transformer(config.model)

    def write(self, path: Path, tensors: Weights, notes: Notes) -> None:
        stamp = {"format_version": FORMAT_VERSION, "run": self.config.id, "file": path.name}
        # One key, because safetensors writes several in an order that changes from run to run.
        header = {"fusedformer": json.dumps(stamp | notes)}
        write_bytes(path, safetensors.torch.save(tensors, header))

    def read(self, path: Path) -> tuple[Weights, Notes]:
        run, (tensors, notes) = self.run, load_tensors(path)
        # The model may be replaced on purpose: by the best, or by what another program saved.
        chosen = path == run.model and (not notes or notes.get("file") == run.best.name)
        if (notes or not chosen) and notes.get("run", "") != self.config.id:
            raise InputError(f"{path} and {run.config} belong to different runs")
        if not chosen and notes.get("file", path.name) != path.name:
            raise InputError(f"{path} is a copy of {notes['file']}")
        own = self.model.state_dict()
        shapes = {name: x.shape for name, x in own.items()}
        if path == run.checkpoint:
            shapes = {
                f"{kind}/{name}": torch.Size() if kind == "step" else x.shape
                for name, x in own.items()
                for kind in ("model", *optimiser_state(self.config.recipe, name, x))
                if kind == "model" or notes.get("step")
            }
        if misfits := shapes.items() ^ {(name, x.shape) for name, x in tensors.items()}:
            raise InputError(f"{path} does not fit {run.config}, at {min(misfits)[0]}")
        return tensors, notes

    def write_checkpoint(self, progress: Progress, state: Weights) -> None:
        weights = {f"model/{name}": x for name, x in self.model.state_dict().items()}
        self.write(self.run.checkpoint, weights | state, asdict(progress))

    def load_checkpoint(self) -> tuple[Progress, Weights]:
        """Puts its weights into `model`. Also gives the optimiser's state, by "KIND/PARAMETER"."""
        tensors, notes = self.read(self.run.checkpoint)
        if "step" not in notes:
            raise InputError(f"{self.run.checkpoint} is damaged: it has no counters")
        self.model.load_state_dict(
            {name: tensors.pop(f"model/{name}") for name in self.model.state_dict()}
        )
        progress = Progress(**{x.name: notes[x.name] for x in fields(Progress) if x.name in notes})
        if "snapshots" not in notes:  # written by release 0.1, whose best.safetensors has no step
            every = self.config.recipe.checkpoint_every
            progress.snapshots = list(range(every, progress.step, every))
            self.note_snapshot(progress)
            progress.best_step = 0 if progress.best_bleu >= 0 else -1
        return progress, tensors

    def note_snapshot(self, progress: Progress) -> None:
        """Lists the snapshots to keep as of this step, which may itself be one."""
        recipe = self.config.recipe
        due = progress.step and progress.step % recipe.checkpoint_every == 0 and recipe.average > 1
        progress.snapshots = progress.steps_to_average(recipe.average) + [progress.step] * bool(due)

    def averaged(self, progress: Progress) -> Weights:
        """Section 6.1: the mean of `model` and the last checkpoints."""
        steps = progress.steps_to_average(self.config.recipe.average)
        total = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}
        for old in steps:
            try:
                snapshot = self.read(self.run.snapshot(old))[0]
            except InputError as error:
                raise InputError(f"{error}; restore it, or resume with --average 1") from None
            for name, x in snapshot.items():
                total[name] += x
        return {name: x / (len(steps) + 1) for name, x in total.items()}


def load_model(folder: str | os.PathLike, weights: str | None = None) -> Trained:
    """By default with the weights of `model.safetensors`; `weights` may be "best" or "last"."""
    if weights not in (None, *WEIGHT_CHOICES):
        raise InputError(f"weights must be one of {', '.join(WEIGHT_CHOICES)}, not {weights!r}")
    run = RunFolder(folder)
    files = WeightFiles(run, run.read_config())
    if weights == "last":
        progress = files.load_checkpoint()[0]
        tensors, notes = files.averaged(progress), asdict(progress)
    else:
        try:
            tensors, notes = files.read(run.model)
        except InputError as error:
            advice = "; `train --resume` rebuilds the model" * run.checkpoint.exists()
            raise InputError(f"{error}{advice}") from None
        if weights == "best" and "best_step" not in notes:
            if "valid" not in files.config.data:
                raise InputError(f"{run.path} has no best weights: it has no validation text")
            tensors, notes = files.read(run.best)
    files.model.load_state_dict(tensors)
    return Trained(files.model, run.read_tokenizer(files.config), notes.get("alpha", PAPER_ALPHA))
