"""The README's table of speeds: every row of every race counts, and every loss is named."""

import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from fusedformer.benchmarks.tables import Rows, table
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import write_bytes

_PLACE = re.compile(r"(<!-- speed -->\n).*?(<!-- /speed -->)", re.DOTALL)
_TITLES = {
    "drop_in": "Whole models, patched",
    "attention": "Attention",
    "softmax": "Masked softmax",
    "layer_norm": "Layer norm",
    "blocks": "RMS norm, rotary, SwiGLU, linear, paged caches",
    "model": "Training the Transformer",
    "translation": "Translating",
}


def _line(title: str, ratios: list[tuple[float, str]], losses: str = "") -> list[object]:
    mean, (best, name) = geometric_mean(ratio for ratio, _ in ratios), max(ratios)
    losses = losses or "; ".join(f"{name} {x:.2f}x" for x, name in sorted(ratios) if x < 0.995)
    return [title, len(ratios), f"{mean:.2f}x", f"{name} {best:.1f}x", losses or "none"]


def _random_line(name: str, rows: Rows) -> list[object]:
    ratios = [(row["torch"] / row["ours"], row["shape"]) for row in rows]
    losses = []
    for passes, forward in (("forward", True), ("with a backward pass", False)):
        lost = [x for x, shape in ratios if x < 1 and shape.endswith("forward") == forward]
        losses += [f"{len(lost)} {passes}, down to {min(lost):.2f}x"] if lost else []
    best = [(ratio, "up to") for ratio, _ in ratios]
    return _line(f"Random, mostly small shapes: {name}", best, "; ".join(losses))


def _about_mkl(rows: Rows) -> str:
    times = {row["case"]: row["contenders"] for row in rows}
    few, many = (
        times[case]["torch eager"]["seconds"] / times[case]["oneDNN, packed"]["seconds"]
        for case in ("linear, rows: 16", "linear, rows: 1024")
    )
    return (
        "Part of a lead over eager torch comes from MKL, through which it multiplies. Here a "
        f"product takes\nMKL {few:.2f} times as long as oneDNN on 16 rows, and {many:.2f} times "
        "on 1,024."
    )


def headline(suites: dict[str, Any]) -> str:
    lines = [
        _line(title, [(row["ratio"], row["case"]) for row in suites[name] if "ratio" in row])
        for name, title in _TITLES.items()
    ]
    lines += [_random_line(*item) for item in suites["random_shapes"].items()]
    header = ["Work", "Rows", "Geometric mean", "Best", "Losses"]
    return f"{table(header, lines)}\n\n{_about_mkl(suites['blocks'])}\n"


def rewrite(page: Path, suites: dict[str, Any]) -> None:
    text = page.read_text(encoding="utf-8")
    if missing := {*_TITLES, "random_shapes"} - suites.keys():
        raise InputError(f"the table for {page} needs the suite {min(missing)}")
    if not _PLACE.search(text):
        raise InputError(f"{page} has no lines <!-- speed --> and <!-- /speed -->")
    write_bytes(page, _PLACE.sub(lambda x: x[1] + headline(suites) + x[2], text).encode())
