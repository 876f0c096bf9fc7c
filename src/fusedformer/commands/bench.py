"""Time the kernels and the model beside their peers, and write a report."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path

from fusedformer.benchmarks import model_variations, suites, tables
from fusedformer.benchmarks.attention_cases import case_for
from fusedformer.benchmarks.attention_shape import MASKS, Shape
from fusedformer.benchmarks.packed_cases import packed_case
from fusedformer.benchmarks.race import Case
from fusedformer.benchmarks.row_cases import norm_case, softmax_case
from fusedformer.benchmarks.timing import Session
from fusedformer.benchmarks.workload import DTYPES
from fusedformer.commands.options import add_device
from fusedformer.transformer.devices import choose_device
from fusedformer.transformer.errors import InputError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(suites.NAMES)} (default: all but table3)",
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds and no compiled peers")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )
    parser.add_argument(
        "--report",
        type=Path,
        nargs="+",
        metavar="F",
        help="only write the report for these results",
    )
    parser.add_argument(
        "--readme", type=Path, metavar="F", help="also rewrite the table of speeds in this page"
    )
    parser.add_argument(
        "--compare", type=Path, nargs=2, metavar="F", help="only compare two files of results"
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="F",
        help="sentences for drop_in and translation, one a line (default: Multi30k)",
    )
    parser.add_argument("--run", type=Path, metavar="DIR", help="a trained model for translation")
    parser.add_argument(
        "--steps",
        type=int,
        default=0,
        metavar="N",
        help=f"of each run of table3 (default: {model_variations.STEPS})",
    )
    add_device(parser)
    own = parser.add_argument_group("a shape of your own, for one kernel suite")
    own.add_argument(
        "--shape",
        action="append",
        metavar="SIZES",
        help="attention: B,H,L,S,D; softmax and layer_norm: ROWS,WIDTH. May be repeated",
    )
    own.add_argument("--dtype", choices=DTYPES, help="default: fp32 on the CPU and bf16 on a GPU")
    own.add_argument("--mask", choices=MASKS, default="none", help="for attention")
    own.add_argument(
        "--window", type=int, metavar="N", help="keys in a window or a document (default: 256)"
    )
    own.add_argument(
        "--lengths", metavar="SIZES", help="packed sequences of these lengths; the shape is H,D"
    )
    own.add_argument("--kv-heads", type=int, default=0, metavar="N", help="for attention")
    own.add_argument(
        "--dropout",
        type=float,
        default=0.0,
        metavar="P",
        help="for layer_norm, also adds a residual",
    )
    own.add_argument("--forward", action="store_true", help="leave out the backward pass")


def _sizes(text: str, option: str, wanted: str) -> list[int]:
    parts = text.split(",")
    sizes = [int(part) for part in parts if part.strip().isdecimal()]
    count = len(parts) if wanted.endswith("...") else wanted.count(",") + 1
    if not len(parts) == len(sizes) == count or 0 in sizes:
        raise InputError(f"{option} must be positive sizes {wanted}, not {text}")
    return sizes


def _own_case(suite: str, shape: str, arguments: Namespace, session: Session) -> Case:
    if not 0 <= arguments.dropout < 1:
        raise InputError(f"--dropout must be at least 0 and below 1, not {arguments.dropout}")
    dtype = arguments.dtype or ("bf16" if session.on_gpu else "fp32")
    mask, window, packed = arguments.mask, arguments.window, arguments.lengths is not None
    if window is not None and (window < 1 or mask not in ("window", "documents")):
        raise InputError("--window must be positive, and needs --mask window or documents")
    if suite != "attention":
        if mask != "none" or arguments.kv_heads or packed:
            raise InputError("--mask, --lengths and --kv-heads are for attention only")
        make = softmax_case if suite == "softmax" else norm_case
        sizes = tuple(_sizes(shape, f"--shape for {suite}", "ROWS,WIDTH"))
        return make("own shape", sizes, dtype, arguments.dropout, not arguments.forward)
    if packed:
        if mask not in ("none", "causal"):
            raise InputError("--lengths takes no --mask but causal")
        lengths = _sizes(arguments.lengths, "--lengths", "N,N,...")
        heads, dim = _sizes(shape, "--shape with --lengths", "H,D")
        batch, queries, keys = len(lengths), max(lengths), max(lengths)
    else:
        batch, heads, queries, keys, dim = _sizes(shape, "--shape for attention", "B,H,L,S,D")
    if arguments.kv_heads < 0 or heads % (arguments.kv_heads or 1):
        raise InputError(f"--kv-heads must divide the {heads} heads")
    options = (arguments.kv_heads, mask, arguments.dropout, dtype, not arguments.forward)
    whole, name = Shape(batch, heads, queries, keys, dim, *options), f"own shape, mask {mask}"
    if window:
        whole, name = replace(whole, window=window), f"{name} of {window}"
    return packed_case(name, whole, lengths) if packed else case_for(name, whole)


def _measure(arguments: Namespace) -> suites.Results:
    session = Session(
        choose_device(arguments.device),
        arguments.quick,
        arguments.text,
        arguments.run,
        arguments.out,
        arguments.steps,
    )
    if arguments.steps < 0 or (arguments.steps and "table3" not in arguments.suites):
        raise InputError("--steps must be positive, and is for table3 only")
    if unknown := [name for name in arguments.suites if name not in suites.NAMES]:
        raise InputError(f"unknown suite {unknown[0]!r}; choose from {', '.join(suites.NAMES)}")
    plan = dict.fromkeys(arguments.suites or suites.DEFAULT_NAMES)
    if arguments.shape:
        if arguments.suites not in (["attention"], ["softmax"], ["layer_norm"]):
            raise InputError("--shape needs one suite: attention, softmax or layer_norm")
        suite = arguments.suites[0]
        plan = {suite: [_own_case(suite, shape, arguments, session) for shape in arguments.shape]}
    elif (
        arguments.dtype
        or arguments.mask != "none"
        or arguments.kv_heads
        or arguments.dropout
        or arguments.forward
        or arguments.window is not None
        or arguments.lengths is not None
    ):
        raise InputError(
            "--dtype, --mask, --window, --lengths, --kv-heads, --dropout and --forward need --shape"
        )
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    if path.exists():
        names = (path.with_stem(f"results-{number}") for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        print(f"The earlier results are now {kept}", file=sys.stderr)
    for results in suites.run(plan, session):
        suites.save(results, path)
    for suite, found in results["suites"].items():
        print(f"\n{suite}\n\n{tables.summary(suite, found)}")
    return results


def run(arguments: Namespace) -> None:
    if arguments.compare:
        print(tables.comparison(*map(suites.load, arguments.compare)))
        return
    from fusedformer.benchmarks.report import write_report  # matplotlib is slow to import

    runs = [*map(suites.load, arguments.report)] if arguments.report else [_measure(arguments)]
    print(f"\nThe report is {write_report(runs, arguments.out, arguments.readme)}")
