"""The suites, and running them into one result."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fusedformer.benchmarks import (
    attention_cases,
    block_cases,
    drop_in_cases,
    layer_types,
    machine,
    model_cases,
    model_variations,
    random_shapes,
    row_cases,
    scaling,
    translation_cases,
)
from fusedformer.benchmarks.race import Case, run_case
from fusedformer.benchmarks.timing import Session, bounded_memory, describe_failure
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import write_bytes

FORMAT_VERSION = 1
RACES: dict[str, Callable[[Session], list[Case]]] = {
    "attention": attention_cases.cases,
    "softmax": row_cases.softmax_cases,
    "layer_norm": row_cases.norm_cases,
    "blocks": block_cases.cases,
    "model": model_cases.cases,
    "translation": translation_cases.cases,
    "drop_in": drop_in_cases.cases,
}
SWEEPS: dict[str, Callable[[Session], dict[str, Any]]] = {
    "random_shapes": random_shapes.run,
    "scaling": scaling.run,
    "table1": layer_types.run,
    "table3": model_variations.run,
}
NAMES = [*RACES, *SWEEPS]
# That one trains for hours.
DEFAULT_NAMES = [name for name in NAMES if name != "table3"]
Results = dict[str, Any]


def _sweep(name: str, session: Session) -> dict[str, Any]:
    try:
        return SWEEPS[name](session)
    except (MemoryError, RuntimeError) as error:
        return {"status": describe_failure(error)}


def run(plan: dict[str, Sequence[Case] | None], session: Session) -> Iterator[Results]:
    """Runs each suite's given cases, or its own. Yields the results so far after every case."""
    steps: list[tuple[str, str, Callable[[], dict[str, Any]]]] = []
    for suite, given in plan.items():
        if suite in SWEEPS:
            steps.append((suite, suite, partial(_sweep, suite, session)))
        else:
            cases = given or RACES[suite](session)
            steps += [
                (suite, f"{suite}: {case.name}", partial(run_case, case, session)) for case in cases
            ]
    suites: dict[str, Any] = {}
    results = {
        "format_version": FORMAT_VERSION,
        "machine": machine.describe(session.device),
        "quick": session.quick,
    }
    with bounded_memory(session), tqdm(steps, unit="case", disable=None, leave=False) as bar:
        for suite, label, step in bar:
            bar.set_description(label)
            suites[suite] = step() if suite in SWEEPS else [*suites.get(suite, []), step()]
            yield results | {"suites": suites}


def save(results: Results, path: Path) -> None:
    write_bytes(path, json.dumps(results, indent=1, ensure_ascii=False).encode() + b"\n")


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
        found = results["format_version"], results["suites"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a file of benchmark results: {error!r}") from None
    if found[0] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {found[0]}; this release reads {FORMAT_VERSION}"
        )
    return results
