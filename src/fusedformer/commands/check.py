"""Test every backend on this machine against float64."""

from argparse import ArgumentParser, Namespace

import torch
from tqdm import tqdm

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


def run(arguments: Namespace) -> int:
    backends, missing = available_backends()
    if arguments.backend in missing:
        raise InputError(f"{arguments.backend} cannot run here: {missing[arguments.backend]}")
    if arguments.backend:
        backends, missing = {arguments.backend: backends[arguments.backend]}, {}
    dtypes = [arguments.dtype] if arguments.dtype else list(DTYPES)
    facts = machine.describe(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(table(["checked on", ""], list(facts.items())), end="\n\n", flush=True)

    rows = []
    for name, case in tqdm(
        [(name, case) for name in backends for case in CASES], disable=None, leave=False
    ):
        label = (
            f"{name} (interpreted)" if name == "triton" and backends[name].type == "cpu" else name
        )
        rows.append(
            [
                label,
                case,
                *(run_check(case, name, backends[name], DTYPES[dtype]) for dtype in dtypes),
            ]
        )
    print(table(["backend", "case", *dtypes], rows), end="\n\n")
    print("A number is the share of the tolerance that the worst output or gradient used.")
    for name, reason in missing.items():
        print(f"{name} was not checked: {reason}.")
    failures = sum(cell.startswith("FAIL") for row in rows for cell in row)
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return int(failures > 0)
