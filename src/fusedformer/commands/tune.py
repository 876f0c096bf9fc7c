"""Search for the fastest Triton tilings on this GPU."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusedformer.benchmarks.timing import Session
from fusedformer.commands.options import add_device
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=float, default=8.0, metavar="M", help="the time limit (default: 8)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("tilings.json"), metavar="F", help="default: tilings.json"
    )
    add_device(parser)


def run(arguments: Namespace) -> None:
    session = Session(choose_device(arguments.device), quick=True)
    if not session.on_gpu:
        raise InputError("tuning needs a GPU")
    from fusedformer.benchmarks.tune import tune  # Triton is slow to import

    for key, tiling in tune(session, 60 * arguments.minutes, arguments.out):
        print(f"{key}: {tiling}", flush=True)
    print(f"To use the table, set FUSEDFORMER_TILINGS={arguments.out.resolve()}")
