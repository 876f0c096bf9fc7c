"""Reading text files. Only a newline ends a line."""

import gzip
import hashlib
import select
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from fusedformer.transformer.data.tree_tags import source_text, target_text
from fusedformer.transformer.data.trees import read_trees
from fusedformer.transformer.errors import InputError

MAX_LINE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20
# Long enough for a busy writer to refill a pipe, and too short for a person to notice.
_REFILL_SECONDS = 0.002
_GZIP_MAGIC = b"\x1f\x8b"

Pair = tuple[str, str]
# A source file and a target file, or one file: tab-separated, or of trees.
CorpusFiles = tuple[Path, ...]


def _read_available(stream: Any) -> bytes:
    """A block of a file, or what a pipe holds so far. Empty at the end."""
    if stream.seekable():
        return stream.read(_BLOCK_BYTES)
    block = more = stream.read1(_BLOCK_BYTES)
    while more and len(block) < _BLOCK_BYTES:
        waiting = select.select([stream], [], [], _REFILL_SECONDS)[0]
        block += (more := stream.read1(_BLOCK_BYTES) if waiting else b"")
    return block


def _decode(raw: bytes, name: object, number: int) -> str:
    if len(raw) > MAX_LINE_BYTES:
        cause = "; a bare CR does not end a line" if b"\r" in raw[:-1] else ""
        raise InputError(
            f"{name}, line {number}: over the limit of {MAX_LINE_BYTES:,} bytes{cause}"
        )
    try:
        line = raw.decode()
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name}, line {number}, byte {error.start + 1}: not UTF-8; "
            "save the text as UTF-8, plain or in a gzip file"
        ) from None
    # UTF-16 can pass for UTF-8, but always has a zero byte beside a newline.
    if "\0" in (line[:1], line[-1:]):
        raise InputError(f"{name}, line {number}: zero bytes, as in UTF-16; save the text as UTF-8")
    return line.removeprefix("\ufeff").rstrip("\r")


def decode_blocks(stream: Any, name: object) -> Iterator[list[str]]:
    """The lines of a binary stream, in blocks of bounded size. No line waits for a later one."""
    count, unended, ended = 0, b"", False
    while not ended:
        block = _read_available(stream)
        ended = not block
        *raws, unended = (unended + block).split(b"\n")
        if unended and (ended or len(unended) > MAX_LINE_BYTES):
            raws.append(unended)
        lines = [_decode(raw, name, number) for number, raw in enumerate(raws, count + 1)]
        if not count and lines and "\r" in lines[0] and not any(lines[1:]):
            raise InputError(f"{name} ends its lines with a bare CR; save it with LF or CRLF")
        count += len(lines)
        if lines:
            yield lines


def read_blocks(path: Path) -> Iterator[list[str]]:
    """`decode_blocks` of a file, which may be gzipped."""
    try:
        with path.open("rb") as file:
            zipped = file.peek().startswith(_GZIP_MAGIC)
            yield from decode_blocks(gzip.open(file) if zipped else file, path)  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    return chain.from_iterable(read_blocks(path))


def side_by_side(names: Sequence[object], texts: Sequence[Iterable[str]]) -> Iterator[Any]:
    """Each text's first line as a tuple, and so on. Surplus blank lines at the end are ignored."""
    rows = zip_longest(*texts)
    for matched, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        short = row.index(None)
        surplus: dict[int, int] = {}  # each longer text's last line that is not blank
        for number, later in enumerate(chain([row], rows), matched + 1):
            surplus |= {index: number for index, line in enumerate(later) if line and line.strip()}
        if surplus:
            long, count = surplus.popitem()
            raise InputError(
                f"{names[long]} has {count} lines but {names[short]} has {matched}; "
                "they must match line for line"
            )


def split_at_tab(line: str, name: object, number: int) -> Pair:
    source, *others = line.split("\t")
    if line.strip() and (not others or any(column.strip() for column in others[1:])):
        raise InputError(
            f"{name}, line {number}: {len(others)} tabs; a line must be a source, one tab and a "
            "target"
        )
    return source, others[0] if others else ""


def in_blocks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Enough pairs to tokenise at speed, in bounded memory."""
    block, size = [], 0
    for pair in pairs:
        block.append(pair)
        size += len(pair[0]) + len(pair[1]) + 2
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def has_text(pair: Pair) -> bool:
    return all(line.strip() for line in pair)


class Survey(NamedTuple):
    pairs: int
    sha256: list[str]  # of each side's lines
    # Of the pairs with text on both sides.
    usable_pairs: int
    usable_characters: int


class ParallelText:
    """One corpus or several, read as one."""

    def __init__(self, corpora: Iterable[CorpusFiles], trees: bool = False) -> None:
        self.corpora, self.trees = list(corpora), trees

    def __str__(self) -> str:
        return " and ".join(map(str, chain.from_iterable(self.corpora)))

    def side_name(self, side: int) -> str:
        return " or ".join(str(files[side % len(files)]) for files in self.corpora)

    def pairs(self) -> Iterator[Pair]:
        for files in self.corpora:
            if self.trees:
                for tree in read_trees(read_lines(files[0]), files[0]):
                    yield source_text(tree.words), target_text(tree)
            elif len(files) == 2:
                yield from side_by_side(files, [read_lines(path) for path in files])
            else:
                for number, line in enumerate(read_lines(files[0]), 1):
                    yield split_at_tab(line, files[0], number)

    def survey(self) -> Survey:
        """Reads every file whole, so a fault in one shows before anything is written."""
        for path in chain.from_iterable(self.corpora):
            if path.exists() and not path.is_file():
                raise InputError(f"{path} must be a regular file, because it is read several times")
        digests, count, usable, characters = (hashlib.sha256(), hashlib.sha256()), 0, 0, 0
        for files in self.corpora:
            usable_before, corpus = usable, ParallelText([files], self.trees)
            for pair in corpus.pairs():
                count += 1
                for digest, line in zip(digests, pair, strict=True):
                    digest.update(line.encode() + b"\n")
                if has_text(pair):
                    usable, characters = usable + 1, characters + len(pair[0]) + len(pair[1])
            if usable == usable_before:
                wanted = "tree" if self.trees else "pair of lines with text"
                raise InputError(f"there is no {wanted} in {corpus}")
        return Survey(count, [digest.hexdigest() for digest in digests], usable, characters)
