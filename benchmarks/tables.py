"""Results as tables, which read well both in a terminal and as Markdown."""

import re
from collections.abc import Sequence
from statistics import geometric_mean, mean
from typing import Any

from fusedformer.benchmarks.race import NOISY, OURS

Rows = list[dict[str, Any]]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    # A peer's error message may hold anything, and must stay text.
    cells = [
        [re.sub(r"([|<>\[\]`*\\])", r"\\\1", str(cell)) for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _time(found: dict[str, Any]) -> str:
    seconds = found["seconds"]
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    )
    return f"{seconds * scale:.3g} {unit}" + (
        f" ±{found['spread'] / 2:.0%}" if found["samples"] > 1 else ""
    )


def _memory(size: int) -> str:
    return f"{size / 2**20:,.0f}"


def _error(found: dict[str, Any]) -> str:
    return "-" if found.get("error") is None else f"{found['error']:.0e}"


def mean_ratio(rows: Rows) -> float | None:
    ratios = [row["ratio"] for row in rows if row["counts"] and "ratio" in row]
    return geometric_mean(ratios) if len(ratios) > 1 else None


def race_summary(rows: Rows) -> str:
    lines = []
    for row in rows:
        if "status" in row:
            lines.append([row["case"], row["shape"], row["status"], *[""] * 6])
            continue
        ours, peer = row["contenders"][row["ours"]], row["contenders"].get(row.get("peer"))
        rate = f"{row['rate']:,.0f} {row['unit']}" + (
            f" ({row['share']:.0%})" if "share" in row else ""
        )
        against = ["none ran", "", ""]
        if peer:
            noisy = max(ours["spread"], peer["spread"]) > NOISY
            against = [row["peer"], _time(peer), f"{row['ratio']:.2f}x" + " (noisy)" * noisy]
        memory = " / ".join(_memory(found["peak_bytes"]) for found in (ours, peer) if found)
        errors = " / ".join(_error(found) for found in (ours, peer) if found)
        lines.append([row["case"], row["shape"], _time(ours), *against, rate, memory, errors])
    header = [
        "case",
        "shape",
        OURS,
        "fastest peer",
        "its time",
        "ratio",
        "rate",
        "peak MiB",
        "error",
    ]
    text = table(header, lines)
    if average := mean_ratio(rows):
        counted = sum(row["counts"] for row in rows)
        text += f"\n\nGeometric mean of the first {counted} ratios: **{average:.2f}x**."
    return text


def race_details(rows: Rows) -> str:
    """Every contender's time, or why it has none."""
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    reasons: dict[str, int] = {}

    def cell(found: dict[str, Any] | None) -> str:
        if found is None or "status" not in found:
            return _time(found) if found else ""
        return f"({reasons.setdefault(found['status'], len(reasons) + 1)})"

    text = table(
        ["case", *names],
        [[row["case"], *(cell(row["contenders"].get(name)) for name in names)] for row in rows],
    )
    notes = table(
        ["note", "why there is no time"],
        [[f"({number})", reason] for reason, number in reasons.items()],
    )
    return f"{text}\n\n{notes}" if reasons else text


def _exponent(fit: dict[str, Any], name: str) -> str:
    return "{exponent:.2f} ({low:.2f} to {high:.2f})".format(**fit[name]) if name in fit else ""


def scaling_summary(results: dict[str, Any]) -> str:
    predicted = {"time": "n²d", "window time": "n", "memory": "n", "unfused memory": "n²"}
    predicted["torch SDPA memory"] = "n"
    lines = []
    for name, sweep in results.items():
        last = sweep["points"][-1]
        value = last.get("status") or (
            f"{_memory(last['bytes'])} MiB" if "bytes" in last else f"{last['seconds']:.3g} s"
        )
        largest = f"{value} at n = {last['n']:,}, d = {last['d']}"
        lines.append(
            [
                name,
                predicted[name],
                _exponent(sweep["fit"], "n"),
                _exponent(sweep["fit"], "d"),
                largest,
            ]
        )
    return table(
        ["quantity", "predicted", "exponent of n", "exponent of d", "largest point"], lines
    )


def layers_summary(results: dict[str, Any]) -> str:
    lengths = ", ".join(str(point["n"]) for point in results["recurrent"]["sequential"])
    costs = [
        [
            name, layer["predicted"], _exponent(layer["fit"], "n"), _exponent(layer["fit"], "d"),
            ", ".join(str(point["operations"]) for point in layer["sequential"]),
        ]
        for name, layer in results.items()
    ]  # fmt: skip
    crossings = [
        [
            name,
            found["d"],
            f"{found['predicted']:.0f}",
            f"{found['measured']:.0f}" if found["measured"] else "outside the sweep",
        ]
        for name, layer in results.items()
        for found in layer.get("crossings", ())
    ]
    header = [
        "layer",
        "predicted",
        "exponent of n",
        "exponent of d",
        f"sequential operations at n = {lengths}",
    ]
    return f"{table(header, costs)}\n\n" + table(
        ["attention is cheaper than", "d", "predicted, below n =", "measured"], crossings
    )


def random_summary(results: dict[str, Rows]) -> str:
    lines = []
    for name, shapes in results.items():
        for passes, forward in (("forward", True), ("both", False)):
            rows = [row for row in shapes if row["shape"].endswith("forward") == forward]
            ratios = [row["torch"] / row["ours"] for row in rows]
            worst = rows[ratios.index(min(ratios))]["shape"].removesuffix(", forward")
            lost = [row["torch"] for row in rows if row["torch"] < row["ours"]]
            figures = (
                f"{geometric_mean(ratios):.2f}x",
                f"{min(ratios):.2f}x at {worst}",
                len(lost),
            )
            lines.append(
                [name, passes, len(rows), *figures, f"{max(lost) * 1e6:.0f} µs" if lost else ""]
            )
    header = ["op", "passes", "shapes", "geometric mean", "worst", "losses", "longest loss"]
    return table(header, lines)


def variations_summary(results: dict[str, Rows]) -> str:
    seeds = [run for run in results["runs"] if "seed" in run["changes"]]
    base, scores = seeds[0], [run["bleu"] for run in seeds]
    spread = max(scores) - min(scores)

    def across_seeds(key: str) -> str:
        values = [run[key] for run in seeds]
        return f"{mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    lines = [
        [
            f"tiny, {len(seeds)} seeds", f"{base['parameters'] / 1e6:.2f}",
            across_seeds("perplexity"), across_seeds("bleu"),
            base["paper_row"], base["paper_perplexity"], base["paper_bleu"], "",
        ]
    ]  # fmt: skip
    for run in results["runs"][len(seeds) :]:
        ours, theirs = run["bleu"] - mean(scores), run["paper_bleu"] - base["paper_bleu"]
        verdict = "within the spread" if abs(ours) <= spread else ("no", "yes")[ours * theirs > 0]
        lines.append(
            [
                ", ".join(f"{name} {value}" for name, value in run["changes"].items()),
                f"{run['parameters'] / 1e6:.2f}", f"{run['perplexity']:.2f}", f"{ours:+.2f}",
                run["paper_row"], run["paper_perplexity"], f"{theirs:+.1f}", verdict,
            ]
        )  # fmt: skip
    header = ["change", "million parameters", "perplexity", "BLEU"]
    header += ["the paper's row", "its perplexity", "its BLEU", "same direction"]
    return (
        f"{table(header, lines)}\n\nEach run saw {base['target_tokens']:,} target tokens: "
        f"`fusedformer bench table3 --steps {base['steps']}`."
    )


def summary(suite: str, results: Any) -> str:
    if isinstance(results, list):
        return race_summary(results)
    if "status" in results:
        return table(["not measured"], [[results["status"]]])
    sweeps = {"random_shapes": random_summary, "scaling": scaling_summary, "table1": layers_summary}
    return (sweeps | {"table3": variations_summary})[suite](results)


def comparison(before: dict[str, Any], after: dict[str, Any]) -> str:
    """The ratio to the peer is the steadier figure across machines and days."""

    def timed(results: dict[str, Any]) -> dict[tuple[str, ...], dict[str, Any]]:
        races = {suite: rows for suite, rows in results["suites"].items() if isinstance(rows, list)}
        return {
            (suite, row["case"], row["shape"]): row
            for suite, rows in races.items()
            for row in rows
            if "ours" in row
        }

    old, new = timed(before), timed(after)
    lines = []
    for key in old | new:
        rows = [side.get(key, {}) for side in (old, new)]
        found = [row["contenders"][row["ours"]] if row else None for row in rows]
        speedup = (
            f"{found[0]['seconds'] / found[1]['seconds']:.2f}x" if found[0] and found[1] else ""
        )
        ratios = [f"{row['ratio']:.2f}x" if "ratio" in row else "" for row in rows]
        lines.append(
            [*key, *(_time(each) if each else "not run" for each in found), speedup, *ratios]
        )
    return table(
        ["suite", "case", "shape", "before", "after", "speed-up", "ratio before", "ratio after"],
        lines,
    )
