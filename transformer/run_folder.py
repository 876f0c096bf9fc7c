"""The files of a training run. docs/run-folder.md describes the format."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import PARTIAL, write_bytes

FORMAT_VERSION = 1
Weights = dict[str, Tensor]


def save_tensors(path: Path, tensors: Weights, notes: dict[str, Any] | None = None) -> None:
    # One key, because safetensors writes several in an order that changes from run to run.
    header = json.dumps({"format_version": FORMAT_VERSION} | (notes or {}))
    write_bytes(path, safetensors.torch.save(tensors, {"fusedformer": header}))


def load_tensors(path: Path) -> tuple[Weights, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("fusedformer", "{}"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.tokenizer = self.path / "tokenizer.model"
        self.model = self.path / "model.safetensors"
        self.best = self.path / "best.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.log = self.path / "log.jsonl"
        self.curve = self.path / "curve.png"

    def corpus(self, split: str) -> Path:
        return self.path / "data" / split

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"{step}.safetensors"

    def snapshot_steps(self) -> list[int]:
        stems = (path.stem for path in self.path.glob("snapshots/*.safetensors"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def is_empty(self) -> bool:
        return all(path.name == self.config.name + PARTIAL for path in self.path.iterdir())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other training processes out. The lock goes when this process does."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is training in {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def write_config(self, config: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | config, indent=2)
        write_bytes(self.config, f"{text}\n".encode())

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            config = json.loads(self.config.read_bytes())
            version = config["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.config} is damaged or not fusedformer's: {error!r}") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade fusedformer"
            )
        return config

    def read_tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self.tokenizer.read_bytes())
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self.tokenizer} is damaged: {error}") from None

    def read_log(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        lines = self.log.read_bytes().split(b"\n")[:-1] if self.log.exists() else []
        return [json.loads(line) for line in lines if line.strip()]

    def append_log(self, record: dict[str, Any]) -> None:
        with self.log.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def cut_log(self, last_step: int) -> None:
        """Forgets the steps after the checkpoint, which will be taken again."""
        kept = [record for record in self.read_log() if record["step"] <= last_step]
        write_bytes(self.log, "".join(json.dumps(record) + "\n" for record in kept).encode())
