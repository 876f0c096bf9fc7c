"""The report's figures."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def _log_axes(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y, xscale="log", yscale="log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 20 * low else (1, 2, 5)))
    # Room for the legend above the lines.
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom, top * (top / bottom) ** 0.3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left")


def _line(
    axes: Axes, points: list[dict[str, Any]], x: str, y: str, scale: float, label: str
) -> None:
    points = [point for point in points if y in point]
    axes.plot(
        [point[x] for point in points],
        [point[y] * scale for point in points],
        "o-",
        label=label,
        markersize=4,
    )


def _slope(sweep: dict[str, Any], name: str) -> str:
    return f"slope {sweep['fit'][name]['exponent']:.2f}" if sweep["fit"] else "not fitted"


def scaling(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    by_length, by_size, memory = figure.subplots(1, 3)
    time, window = results["time"], results["window time"]
    for axes, x, other in ((by_length, "n", "d"), (by_size, "d", "n")):
        for value in sorted({point[other] for point in time["points"]})[::2]:
            _line(
                axes,
                [point for point in time["points"] if point[other] == value],
                x,
                "seconds",
                1e3,
                f"{other} = {value}",
            )
    _line(by_length, window["points"], "n", "seconds", 1e3, f"fixed window, {_slope(window, 'n')}")
    memories = {
        "unfused memory": "unfused",
        "torch SDPA memory": "torch SDPA",
        "memory": "fusedformer",
    }
    for name, label in memories.items():
        if name not in results:  # an older file
            continue
        _line(
            memory,
            results[name]["points"],
            "n",
            "bytes",
            2**-20,
            f"{label}, {_slope(results[name], 'n')}",
        )
    _log_axes(by_length, f"Time against length: {_slope(time, 'n')}", "length n", "forward, ms")
    _log_axes(by_size, f"Time against head size: {_slope(time, 'd')}", "head size d", "forward, ms")
    _log_axes(memory, "Peak memory", "length n", "forward and backward, MiB")
    return figure


def layers(results: dict[str, Any]) -> Figure:
    widths = sorted({point["d"] for point in results["recurrent"]["points"]})
    figure = Figure(figsize=(3.4 * len(widths) + 3.4, 3.6), layout="constrained")
    *timed, steps = figure.subplots(1, len(widths) + 1)
    for axes, d in zip(timed, widths, strict=True):
        for name, layer in results.items():
            points = [point for point in layer["points"] if point["d"] == d]
            _line(axes, points, "n", "seconds", 1e3, f"{name}, {layer['predicted']}")
        _log_axes(axes, f"d = {d}", "length n", "forward, ms")
    for name, layer in results.items():
        _line(steps, layer["sequential"], "n", "operations", 1, name)
    _log_axes(steps, "Sequential operations", "length n", "longest chain in the graph")
    return figure


def ratios(races: dict[str, list[dict[str, Any]]]) -> Figure:
    rows = [(suite, row) for suite, found in races.items() for row in found if "ratio" in row]
    figure = Figure(figsize=(9, 1 + 0.23 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = [row["ratio"] for _, row in rows]
    colours = ["C0" if value >= 1 else "C3" for value in values]
    axes.barh(range(len(rows)), [value - 1 for value in values], left=1, color=colours)
    for place, (_, row) in enumerate(rows):
        label = f" {row['ratio']:.2f}x {row['peer']}"
        axes.text(max(row["ratio"], 1), place, label, va="center", fontsize=7)
    axes.set_yticks(
        range(len(rows)), [f"{suite}: {row['case']}" for suite, row in rows], fontsize=8
    )
    axes.set(
        xscale="log",
        xlim=(min(*values, 1) / 1.2, max(*values, 1) * 2.5),
        ylim=(len(rows) - 0.4, -0.6),
    )
    axes.set_xlabel("fusedformer's speed over the fastest peer's")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    return figure
