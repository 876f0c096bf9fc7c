"""Lines from a file or standard input, and to standard output."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fusedformer.transformer.data.text import decode_blocks, read_blocks

STANDARD_INPUT = "standard input"


def input_blocks(path: Path | None) -> Iterator[list[str]]:
    return read_blocks(path) if path else decode_blocks(sys.stdin.buffer, STANDARD_INPUT)


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)
    sys.stdout.buffer.flush()
