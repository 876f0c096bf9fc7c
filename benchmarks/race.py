"""One case, run by fusedformer and by its peers in turn."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedformer.benchmarks.timing import (
    Session,
    Work,
    describe_failure,
    interleaved,
    peak_bytes,
    spread,
)

OURS = "fusedformer"
_CEILING = "ceiling"
# A relative error above this is a wrong answer rather than rounding, and is not timed.
WRONG = 0.05
# With a wider spread a case is timed for as long again, and marked if that does not help.
NOISY = 0.25


class Skipped(Exception):
    """A contender sits this case out, for the reason given."""


class Ceiling(NamedTuple):
    """The machine's own best at this kind of work: a large matrix product, or a copy."""

    work: Work
    amount: float


@dataclass
class Race:
    # Each prepares a contender and returns its work. Ours are named OURS or "OURS, backend",
    # and the first of them that runs is what users get.
    contenders: dict[str, Callable[[], Work]]
    amount: float = 0.0  # of useful work in one call
    unit: str = ""  # of the rate: the amount per second
    ceiling: Ceiling | None = None
    # Gives a contender's error from its name and its result, or None where it cannot be known.
    error: Callable[[str, Any], float | None] = field(default=lambda name, result: None)
    rounds: int = 9  # at the least, without --quick


class Case(NamedTuple):
    name: str
    shape: str
    build: Callable[[Session], Race]
    counts: bool = False  # towards the suite's geometric mean


def run_case(case: Case, session: Session) -> dict[str, Any]:
    row: dict[str, Any] = {"case": case.name, "shape": case.shape, "counts": case.counts}
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            return row | _run(case.build(session), session)
    except (Skipped, ImportError, MemoryError, RuntimeError) as error:
        return row | {"status": _status(error), "contenders": {}}


def _status(error: Exception) -> str:
    return str(error) if isinstance(error, Skipped) else describe_failure(error)


def _run(race: Race, session: Session) -> dict[str, Any]:
    works: dict[str, Work] = {}
    found: dict[str, dict[str, Any]] = {}
    for name, prepare in race.contenders.items():
        # A peer may fail in any way, and the others must still run.
        try:
            work = prepare()
            torch.manual_seed(0)
            error = race.error(name, work())
            if error is not None and not error < WRONG:
                raise Skipped(f"wrong result: error {error:.1e}")
            found[name] = {"error": error, "peak_bytes": peak_bytes(work, session)}
            works[name] = work
        except Exception as error:
            found[name] = {"status": _status(error)}
    ours = [name for name in works if name.startswith(OURS)]
    peers = [name for name in works if name not in ours]
    if not ours:
        return {"status": next(iter(found.values()))["status"], "contenders": found}

    # One round warms the allocator again, and the next spares the long run the peers far behind.
    samples = {name: x[1:] for name, x in interleaved(works, session, 0, 2).items()}
    best = min((samples[name][0] for name in peers), default=0)
    close = {
        name: works[name]
        for name in works
        if name in ours or samples[name][0] < max(3 * best, 0.02)
    }
    if race.ceiling:
        race.ceiling.work()
        close[_CEILING] = race.ceiling.work
    samples |= interleaved(close, session, *((0.3, 3) if session.quick else (2.0, race.rounds)))
    if not session.quick and max(spread(samples[name]) for name in close) > NOISY:
        more = interleaved(close, session, 2.0, race.rounds)
        samples |= {name: np.concatenate((samples[name], more[name])) for name in close}
    for name in works:
        times = samples[name]
        found[name] |= {
            "seconds": float(np.median(times)),
            "spread": spread(times),
            "samples": len(times),
        }

    own = samples[ours[0]]
    row: dict[str, Any] = {"contenders": found, "ours": ours[0], "unit": race.unit}
    row["rate"] = race.amount / float(np.median(own))
    if race.ceiling:
        row["share"] = float(np.median(samples[_CEILING] / own)) * race.amount / race.ceiling.amount
    if peers:
        row["peer"] = min(
            (name for name in peers if name in close), key=lambda name: found[name]["seconds"]
        )
        row["ratio"] = found[row["peer"]]["seconds"] / found[ours[0]]["seconds"]
    return row
