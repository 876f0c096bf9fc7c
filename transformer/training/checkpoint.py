"""Saving and restoring all that the next step depends on, and averaging checkpoints."""

from dataclasses import asdict, dataclass, fields

import torch

from fusedformer.transformer.model.transformer import Transformer
from fusedformer.transformer.run_folder import RunFolder, Weights, load_tensors, save_tensors

# Older checkpoints than this share of the run are too much worse to help an average.
_AVERAGED_FROM = 0.8


@dataclass
class Progress:
    step: int = 0
    pairs: int = 0  # how far the stream of shuffled pairs has been read
    target_tokens: int = 0
    seconds: float = 0.0
    # Summed since the last line of the log.
    unlogged_loss: float = 0.0
    unlogged_tokens: int = 0
    best_bleu: float = -1.0
    best_loss: float = 1e30
    stale_validations: int = 0


def save_checkpoint(
    run: RunFolder, model: Transformer, optimiser: torch.optim.Optimizer, progress: Progress
) -> None:
    tensors = {f"model/{name}": x for name, x in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        state = optimiser.state.get(parameter, {})
        tensors |= {f"{kind}/{name}": x for kind, x in state.items()}
    save_tensors(run.checkpoint, tensors, asdict(progress))


def load_checkpoint(
    run: RunFolder, model: Transformer, optimiser: torch.optim.Optimizer
) -> Progress:
    if not run.checkpoint.exists():
        return Progress()
    tensors, notes = load_tensors(run.checkpoint)
    model.load_state_dict({name: tensors[f"model/{name}"] for name in model.state_dict()})
    if notes["step"]:
        state = {
            index: {
                kind: tensors[f"{kind}/{name}"].clone()
                for kind in ("step", "exp_avg", "exp_avg_sq")
            }
            for index, (name, _) in enumerate(model.named_parameters())
        }
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return Progress(**{item.name: notes[item.name] for item in fields(Progress)})


def steps_to_average(run: RunFolder, step: int, count: int) -> list[int]:
    """The snapshots that join the weights of `step` in an average of at most `count`."""
    recent = [old for old in run.snapshot_steps() if _AVERAGED_FROM * step <= old < step]
    return recent[max(len(recent) - count + 1, 0) :]


def averaged(run: RunFolder, model: Transformer, step: int, count: int) -> Weights:
    """Section 6.1: the mean of the last checkpoints."""
    steps = steps_to_average(run, step, count)
    total = {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}
    for old in steps:
        for name, x in load_tensors(run.snapshot(old))[0].items():
            total[name] += x
    return {name: x / (len(steps) + 1) for name, x in total.items()}


def prune_snapshots(run: RunFolder, step: int, count: int) -> None:
    for old in set(run.snapshot_steps()) - {*steps_to_average(run, step, count), step}:
        run.snapshot(old).unlink()
