"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_files(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        write_bytes(folder / name, content)


def json_bytes(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def set_aside(path: Path) -> None:
    """Frees the name of a file that is about to be rebuilt, and may be of use to someone."""
    if path.exists() and path.stat().st_size:
        names = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        print(f"{path} is damaged or not this run's; it is kept as {kept.name}", file=sys.stderr)
