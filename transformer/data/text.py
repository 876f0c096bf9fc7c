"""Reading text files. Only a newline ends a line."""

import gzip
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from fusedformer.transformer.errors import InputError


def decode_lines(stream: Iterable[bytes], name: object) -> Iterator[str]:
    for number, raw in enumerate(stream, 1):
        if number == 1 and raw.endswith(b"\r") and b"\r" in raw.rstrip(b"\r"):
            raise InputError(f"{name} ends its lines with a bare CR; save it with LF or CRLF")
        try:
            yield raw.decode().removeprefix("\ufeff").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InputError(
                f"{name}, line {number}, byte {error.start + 1}: not UTF-8; save the text as UTF-8"
            ) from None


def read_lines(path: Path) -> Iterator[str]:
    """A name that ends in .gz is read through gzip."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            yield from decode_lines(stream, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


class ParallelText(NamedTuple):
    source: Path
    target: Path

    def pairs(self) -> Iterator[tuple[str, str]]:
        lines = zip_longest(read_lines(self.source), read_lines(self.target))
        for matched, (source, target) in enumerate(lines):
            if source is None or target is None:
                longer = matched + 1 + sum(1 for _ in lines)
                counts = (matched, longer) if source is None else (longer, matched)
                raise InputError(
                    f"{self.source} has {counts[0]} lines but {self.target} has {counts[1]}; "
                    "they must match line for line"
                )
            yield source, target

    def survey(self) -> tuple[int, list[str]]:
        """Reads both files whole. Gives the number of pairs and a digest of each side's lines."""
        for path in self:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} must be a regular file, because it is read several times")
        digests, count = (hashlib.sha256(), hashlib.sha256()), 0
        for pair in self.pairs():
            count += 1
            for digest, line in zip(digests, pair, strict=True):
                digest.update(line.encode() + b"\n")
        if not count:
            raise InputError(f"{self.source} and {self.target} are empty")
        return count, [digest.hexdigest() for digest in digests]
