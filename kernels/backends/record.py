"""The record of which backend served which call, and why the others did not."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusedformer.kernels.backends import BACKENDS


class Choice(NamedTuple):
    op: str
    backend: str | None  # None if the one named in `use_backend` declined
    declined: tuple[tuple[str, str], ...]  # backends, each with its reason
    why_no_kernel: str


class Report:
    """The forward calls that were made. `print` shows them as a table."""

    def __init__(self) -> None:
        self.choices: Counter[Choice] = Counter()

    @property
    def calls(self) -> Counter[tuple[str, str | None]]:
        """How many calls each (op, backend) had."""
        return Counter((choice.op, choice.backend) for choice in self.choices.elements())

    def __str__(self) -> str:
        if not self.choices:
            return "No call reached fusedformer; see fusedformer.patch and fusedformer.enable."
        counts = Counter(
            (x.op, x.backend or "none", x.why_no_kernel * (x.backend not in BACKENDS))
            for x in self.choices.elements()
        )
        rows = [(op, name, str(count), why) for (op, name, why), count in sorted(counts.items())]
        rows.insert(0, ("op", "backend", "calls", "why not a kernel"))
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{a:{width}}  {b:9}  {c:>5}  {d}".rstrip() for a, b, c, d in rows)


open_reports: list[Report] = []
_lock = threading.Lock()


def add(choice: Choice) -> None:
    with _lock:
        for found in open_reports:
            found.choices[choice] += 1


@contextmanager
def report() -> Iterator[Report]:
    """Records each op that runs in this scope, in any thread: its backend, and why not a kernel."""
    found = Report()
    with _lock:
        open_reports.append(found)
    try:
        yield found
    finally:
        with _lock:
            open_reports.remove(found)
