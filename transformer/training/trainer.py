"""The training loop: the paper's section 5."""

import math
import os
import sys
import time
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from fusedformer.transformer.config import Limits, Recipe, TransformerConfig
from fusedformer.transformer.data.batches import Batch, in_pieces, next_pairs
from fusedformer.transformer.data.corpus import Corpus
from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.decoding.translator import Translator
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError, TrainingError
from fusedformer.transformer.model.transformer import Transformer
from fusedformer.transformer.plots import plot_run
from fusedformer.transformer.run_folder import RunFolder, load_tensors, save_tensors
from fusedformer.transformer.training import checkpoint
from fusedformer.transformer.training.preparation import prepare
from fusedformer.transformer.training.processes import Team, deferred_signals, joined
from fusedformer.transformer.training.validation import validate

PathPair = tuple[str | os.PathLike, str | os.PathLike]


class Outcome(NamedTuple):
    progress: checkpoint.Progress
    signal: int  # the one that stopped the run, or 0


def train(
    text: PathPair,
    out: str | os.PathLike,
    *,
    valid: PathPair | None = None,
    resume: bool = False,
    device: str | None = None,
    **settings: Any,
) -> Outcome:
    """Trains on a (source, target) pair of files, as `fusedformer train` does.

    `settings` takes `preset` and the fields of `TransformerConfig`, `Recipe` and `Limits`.
    """
    known = {"preset", *asdict(TransformerConfig()), *asdict(Recipe()), *asdict(Limits())}
    if unknown := settings.keys() - known:
        raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
    splits = {"train": text, "valid": valid}
    texts = {split: ParallelText(*map(Path, pair)) for split, pair in splits.items() if pair}
    run, place = RunFolder(out), choose_device(device)
    with joined(place) as team, ExitStack() as stack:
        if team.leads:
            stack.enter_context(run.locked())
            prepare(run, texts, settings, resume)
        team.largest(0)
        limits = Limits.own_part(settings)
        if not limits.keys() & {"max_steps", "max_minutes"}:
            limits["max_steps"] = Limits.preset(run.read_config()["preset"]).max_steps
        return Trainer(run, texts.get("valid"), Limits(**limits), place, team).train()


def learning_rate(step: int, recipe: Recipe, d_model: int) -> float:
    """Section 5.3: a linear rise, then decay with the inverse root of the step."""
    peak = recipe.learning_rate or (d_model * recipe.warmup_steps) ** -0.5
    return peak * min(step / recipe.warmup_steps, (recipe.warmup_steps / step) ** 0.5)


def make_optimiser(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)


class _Objective(nn.Module):
    """DistributedDataParallel only sees what goes through `forward`."""

    def __init__(self, model: Transformer, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss(*batch, self.recipe.label_smoothing, self.recipe.consistency)


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        valid: ParallelText | None,
        limits: Limits,
        device: torch.device,
        team: Team,
    ) -> None:
        self.run, self.valid, self.limits, self.device, self.team = run, valid, limits, device, team
        config = run.read_config()
        self.recipe = recipe = Recipe(**config["recipe"])
        self.corpus = Corpus(run.corpus("train"))
        torch.manual_seed(recipe.seed)
        self.model = Transformer(TransformerConfig(**config["model"])).to(device)
        self.optimiser = make_optimiser(self.model)
        self.progress = checkpoint.load_checkpoint(run, self.model, self.optimiser)
        self.objective: Any = _Objective(self.model, recipe)
        if team.size > 1:
            self.objective = nn.parallel.DistributedDataParallel(self.objective)
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = recipe.precision == "bf16" or (recipe.precision == "auto" and has_bf16)
        # Kept on the device, so that a step never waits for it.
        self.recent_loss = torch.zeros((), device=device)

    def train(self) -> Outcome:
        progress, recipe, team = self.progress, self.recipe, self.team
        total = self.limits.max_steps if self.limits.max_steps >= 0 else None
        bar = tqdm(
            total=total, initial=progress.step, unit="step", disable=None if team.leads else True
        )
        with deferred_signals() as signals, bar:
            if team.leads:
                self.run.cut_log(progress.step)
                if not self.run.checkpoint.exists():
                    self._record(bar, log=False, save=True, score=False)
            origin = time.monotonic() - progress.seconds
            stop = team.largest(self._limit_reached())
            while not stop:
                self._step()
                progress.seconds = time.monotonic() - origin
                bar.update()
                # 1 is a limit, and anything greater a signal.
                stop = team.largest(max([self._limit_reached(), *signals]))
                score = bool(self.valid) and (
                    stop == 1 or progress.step % recipe.validate_every == 0
                )
                save = bool(stop) or score or progress.step % recipe.checkpoint_every == 0
                log = bool(stop) or score or progress.step % recipe.log_every == 0
                if save or log:
                    self._collect_loss()
                    if team.leads:
                        self._record(bar, log, save, score)
                    stop = team.largest(stop or self._out_of_patience())
            if team.leads:
                # A run resumed at its limit may be at a checkpoint that wrote no line.
                if progress.unlogged_tokens:
                    self._record(bar, log=True, save=True, score=False)
                self._finish()
        return Outcome(progress, stop if stop > 1 else 0)

    def _step(self) -> None:
        progress, recipe, team = self.progress, self.recipe, self.team
        progress.step += 1
        # Data and dropout follow from the step alone, so a resumed run needs no generator's state.
        pairs = next_pairs(self.corpus, progress.pairs, recipe.batch_tokens, recipe.seed, team.size)
        torch.manual_seed(
            np.random.SeedSequence([recipe.seed, progress.step, team.rank]).generate_state(1)[0]
        )
        tokens = int(self.corpus.lengths(pairs)[:, 1].sum())

        pieces = list(
            in_pieces(self.corpus, pairs[team.rank :: team.size], recipe.micro_batch_tokens)
        )
        for piece in pieces:
            local = team.size > 1 and piece is not pieces[-1]
            with self.objective.no_sync() if local else nullcontext():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                    loss = self.objective(Batch.of(self.corpus, piece, self.device))
                # The processes' gradients are averaged; this makes that a mean over all tokens.
                (loss * (team.size / tokens)).backward()
            self.recent_loss += loss.detach()

        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip_norm, foreach=True)
        rate = learning_rate(progress.step, recipe, self.model.config.d_model)
        if recipe.weight_decay:
            matrices = [x.detach() for x in self.model.parameters() if x.dim() == 2]
            torch._foreach_mul_(matrices, 1 - rate * recipe.weight_decay)
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        progress.pairs += len(pairs)
        progress.target_tokens += tokens
        progress.unlogged_tokens += tokens

    def _limit_reached(self) -> int:
        progress, limits = self.progress, self.limits
        return int(
            0 <= limits.max_steps <= progress.step
            or 0 <= limits.max_minutes <= progress.seconds / 60
            or self._out_of_patience()
        )

    def _out_of_patience(self) -> int:
        return int(0 < self.limits.patience <= self.progress.stale_validations)

    def _collect_loss(self) -> None:
        self.progress.unlogged_loss += self.team.total(self.recent_loss)
        self.recent_loss.zero_()
        size = nn.utils.get_total_norm(self.model.state_dict().values())
        if not math.isfinite(self.progress.unlogged_loss + float(size)):
            raise TrainingError(
                f"the loss or the weights stopped being finite by step {self.progress.step}; "
                f"{self.run.checkpoint} is the last good state. Try a lower learning_rate"
            )

    def _record(self, bar: tqdm, log: bool, save: bool, score: bool) -> None:
        """The checkpoint comes last: a crash before it only repeats these writes."""
        run, progress, recipe, step = self.run, self.progress, self.recipe, self.progress.step
        scores = {}
        if save:
            weights = checkpoint.averaged(run, self.model, step, recipe.average)
            scores = self._score(weights) if score else {}
            if step and step % recipe.checkpoint_every == 0 and recipe.average > 1:
                save_tensors(run.snapshot(step), self.model.state_dict())
            save_tensors(run.model, weights)
        if log:
            self._log(bar, scores)
        if save:
            checkpoint.save_checkpoint(run, self.model, self.optimiser, progress)
            checkpoint.prune_snapshots(run, step, recipe.average)

    def _score(self, weights: dict[str, Tensor]) -> dict[str, float]:
        assert self.valid is not None
        run, progress, model = self.run, self.progress, deepcopy(self.model)
        model.load_state_dict(weights)
        translator, corpus = Translator(model, run.read_tokenizer()), Corpus(run.corpus("valid"))
        scores = validate(translator, corpus, self.valid, self.recipe.micro_batch_tokens)
        # A validation that only happens because the run stops here must not steer it.
        if progress.step % self.recipe.validate_every == 0:
            bleu, loss = scores["valid_bleu"], scores["valid_loss"]
            if (bleu, -loss) > (progress.best_bleu, -progress.best_loss):
                save_tensors(run.best, weights)
            gained = bleu > progress.best_bleu or loss < progress.best_loss
            progress.stale_validations = 0 if gained else progress.stale_validations + 1
            progress.best_bleu = max(bleu, progress.best_bleu)
            progress.best_loss = min(loss, progress.best_loss)
        return scores

    def _log(self, bar: tqdm, scores: dict[str, float]) -> None:
        progress = self.progress
        loss = progress.unlogged_loss / progress.unlogged_tokens
        progress.unlogged_loss, progress.unlogged_tokens = 0.0, 0
        record = {
            "step": progress.step,
            "loss": loss,
            "learning_rate": learning_rate(progress.step, self.recipe, self.model.config.d_model),
            "target_tokens": progress.target_tokens,
            "seconds": progress.seconds,
        }
        self.run.append_log(record | scores)
        status = (
            f"loss {loss:.3f}, {progress.target_tokens / progress.seconds:,.0f} target tokens/s"
        )
        bar.set_postfix_str(status, refresh=False)
        if scores:
            status += (
                f", validation loss {scores['valid_loss']:.3f} and BLEU {scores['valid_bleu']:.2f}"
            )
        if scores or bar.disable:
            bar.write(f"step {progress.step}: {status}", sys.stderr)

    def _finish(self) -> None:
        if self._out_of_patience():
            tqdm.write("Validation has stopped improving; keeping the best model.", sys.stderr)
            weights = load_tensors(self.run.best)[0]
        else:
            # After a crash, the model on disk may be ahead of the checkpoint.
            weights = checkpoint.averaged(
                self.run, self.model, self.progress.step, self.recipe.average
            )
        save_tensors(self.run.model, weights)
        plot_run(self.run.read_log(), self.run.curve)
