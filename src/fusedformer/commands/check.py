"""Test every backend on this machine against float64."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain, product

import torch

from fusedformer.benchmarks import machine
from fusedformer.benchmarks.tables import table
from fusedformer.benchmarks.workload import DTYPES
from fusedformer.testing.check import CASES, available_backends, run_check
from fusedformer.transformer.errors import InputError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=["cpu", "triton", "cuda"], help="default: all that can run"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="default: all")


def _print_row(cells: Iterable[str], widths: list[int]) -> list[str]:
    """Shows each cell as it comes, so that a kernel which hangs or crashes is the last in sight."""
    shown = []
    for cell, width in zip(cells, widths, strict=True):
        print(f"| {cell.replace('|', '/').ljust(width)} ", end="", flush=True)
        shown.append(cell)
    print("|", flush=True)
    return shown


def run(arguments: Namespace) -> int:
    backends, missing = available_backends()
    if arguments.backend in missing:
        raise InputError(f"{arguments.backend} cannot run here: {missing[arguments.backend]}")
    if arguments.backend:
        backends, missing = {arguments.backend: backends[arguments.backend]}, {}
    dtypes = [arguments.dtype] if arguments.dtype else list(DTYPES)
    facts = machine.describe(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(table(["checked on", ""], list(facts.items())), end="\n\n", flush=True)

    labels = {
        name: f"{name} (interpreted)" if name == "triton" and device.type == "cpu" else name
        for name, device in backends.items()
    }
    widths = [max(map(len, column)) for column in (["backend", *labels.values()], CASES)]
    widths += [len("declined")] * len(dtypes)
    _print_row(["backend", "case", *dtypes], widths)
    _print_row(["-" * width for width in widths], widths)
    failures = 0
    for (name, device), case in product(backends.items(), CASES):
        verdicts = (run_check(case, name, device, DTYPES[dtype]) for dtype in dtypes)
        cells = _print_row(chain([labels[name], case], verdicts), widths)
        failures += sum(cell.startswith("FAIL") for cell in cells)
    print()
    print("A number is the share of the tolerance that the worst output or gradient used.")
    for name, reason in missing.items():
        print(f"{name} was not checked: {reason}.")
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return int(failures > 0)
