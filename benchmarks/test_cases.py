"""The same cases under pytest-benchmark: `pytest benchmarks -k "attention and causal"`."""

from typing import Any

import pytest
import torch

from fusedformer.benchmarks.race import OURS, WRONG
from fusedformer.benchmarks.suites import RACES
from fusedformer.benchmarks.timing import Session

SESSION = Session(torch.device("cuda" if torch.cuda.is_available() else "cpu"), quick=True)
CASES = {f"{suite}: {case.name}": case for suite, cases in RACES.items() for case in cases(SESSION)}


@pytest.mark.parametrize("side", ["ours", "torch"])
@pytest.mark.parametrize("name", CASES)
def test_case(benchmark: Any, name: str, side: str) -> None:
    race = CASES[name].build(SESSION)
    contender = next(each for each in race.contenders if each.startswith(OURS) == (side == "ours"))
    work = race.contenders[contender]()
    torch.manual_seed(0)
    assert (race.error(contender, work()) or 0) < WRONG
    benchmark.group = name
    benchmark(lambda: (work(), SESSION.wait()))
