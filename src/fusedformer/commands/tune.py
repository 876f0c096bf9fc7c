"""Check and time the backends on this machine, and write the tables that choose the fastest."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusedformer.benchmarks.ranking import rank_backends
from fusedformer.benchmarks.timing import Session
from fusedformer.commands.options import add_device
from fusedformer.kernels.backends import table
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=float, default=8.0, metavar="M", help="the time limit (default: 8)"
    )
    for option, default, what in (
        ("--dispatch", "dispatch.json", "the rules that rank the backends"),
        ("--out", "tilings.json", "on a GPU, Triton's tilings"),
    ):
        parser.add_argument(
            option,
            type=Path,
            default=Path(default),
            metavar="F",
            help=f"{what} (default: {default})",
        )
    add_device(parser)


def run(arguments: Namespace) -> None:
    session = Session(choose_device(arguments.device), quick=True)
    if not arguments.minutes > 0:
        raise InputError(f"--minutes must be positive, not {arguments.minutes}")
    if not session.on_gpu and session.device.type != "cpu":
        raise InputError(f"there is nothing to tune on {session.device}, which has no kernels")
    if arguments.dispatch.exists():
        try:
            table.read_rules(arguments.dispatch)
        except ImportError as error:
            raise InputError(f"{error}; name another file with --dispatch") from None
    end, written = time.monotonic() + 60 * arguments.minutes, {}

    # Triton's tilings come first, so that it is ranked at its best.
    if session.on_gpu:
        from fusedformer.benchmarks.tune import tune  # Triton is slow to import

        for key, tiling in tune(session, 30 * arguments.minutes, arguments.out):
            print(f"{key}: {tiling}", flush=True)
            written["FUSEDFORMER_TILINGS"] = arguments.out
    for ranking in rank_backends(session, end - time.monotonic(), arguments.dispatch):
        print(ranking, flush=True)
        written[table.VARIABLE] = arguments.dispatch
    for variable, path in written.items():
        print(f"To use it, set {variable}={path.resolve()}")
