"""The files of a training run, and reading those that hold no weights."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import PARTIAL, json_bytes, write_bytes
from fusedformer.transformer.storage.run_config import RunConfig

FORMAT_VERSION = 1
Record = dict[str, float]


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

    def write_config(self, config: RunConfig) -> None:
        write_bytes(self.config, json_bytes({"format_version": FORMAT_VERSION} | asdict(config)))

    def read_config(self) -> RunConfig:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        try:
            values = json.loads(self.config.read_bytes())
            version = values.pop("format_version")
            if version == FORMAT_VERSION:
                return RunConfig.parse(values)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            reason = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{self.config} is damaged or not fusedformer's: {reason}") from None
        raise InputError(
            f"{self.config} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade fusedformer"
        )

    def read_tokenizer(self, config: RunConfig) -> Tokenizer:
        if not self.tokenizer.is_file():
            raise InputError(f"{self.tokenizer} is missing")
        try:
            tokenizer = Tokenizer(self.tokenizer.read_bytes())
        except (RuntimeError, ValueError):
            raise InputError(f"{self.tokenizer} is damaged: it is no SentencePiece model") from None
        same = config.tokenizer_sha256 in ("", tokenizer.sha256)
        if not same or len(tokenizer) != config.model.vocab_size:
            raise InputError(f"{self.tokenizer} is not the one that {self.config} describes")
        return tokenizer

    def read_log(self) -> list[Record]:
        """A last line that a crash cut short is left out."""
        *lines, last = self.log.read_bytes().split(b"\n") if self.log.exists() else [b""]
        if last[:1] not in b"{\0":
            lines.append(last)
        return [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]

    def _parse(self, line: bytes, number: int) -> Record:
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if all(
                isinstance(record[key], int | float) for key in ("step", "loss", "target_tokens")
            ):
                return record
        raise InputError(f"{self.log}, line {number}, is damaged; delete that line to go on")

    def append_log(self, record: Record) -> None:
        with self.log.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def write_log(self, records: list[Record]) -> None:
        write_bytes(self.log, "".join(json.dumps(record) + "\n" for record in records).encode())
