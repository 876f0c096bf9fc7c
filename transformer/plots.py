"""Pictures of a run and of attention. Matplotlib is slow to import, so it loads on use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedformer.transformer.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_run(log: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {"loss per token": {"loss": "training, smoothed labels", "valid_loss": "validation"}}
    if any("valid_bleu" in record for record in log):
        panels["BLEU"] = {"valid_bleu": "validation, greedy"}
    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1, xlabel="step", ylabel=title)
        for key, label in curves.items():
            points = np.array([(record["step"], record[key]) for record in log if key in record])
            if len(points):
                style = "C0-" if key == "loss" and len(points) > 1 else "C1o-"
                axes.plot(*points.T, style, label=label, markersize=4)
                axes.legend()
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)


def plot_heads(weights: np.ndarray, queries: list[str], keys: list[str]) -> "Figure":
    """`weights` is (layers, heads, queries, keys)."""
    from matplotlib.figure import Figure

    layers, heads = weights.shape[:2]
    size = (heads * (0.16 * len(keys) + 0.4) + 1, layers * (0.16 * len(queries) + 0.4) + 1)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(layers, heads, squeeze=False)
    for (layer, head), axes in np.ndenumerate(grid):
        axes.imshow(weights[layer, head], vmin=0, vmax=1, cmap="Blues")
        axes.set_title(f"layer {layer + 1}, head {head + 1}", fontsize=8)
        # The pieces are the user's text, in which a dollar sign must not start a formula.
        style = {"fontsize": 7, "parse_math": False}
        axes.set_xticks(range(len(keys)), keys, rotation=90, **style)
        axes.set_yticks(range(len(queries)), queries, **style)
        axes.label_outer(remove_inner_ticks=True)
    return figure
