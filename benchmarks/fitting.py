"""Exponents of power laws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_RESAMPLES = 2000


def fit_exponents(points: Sequence[dict[str, Any]], value: str, *variables: str) -> dict[str, Any]:
    """Least squares of log(value) on the variables' logs, with 95% bootstrap intervals."""
    design = np.log([[np.e, *(point[name] for name in variables)] for point in points])
    logs = np.log([point[value] for point in points])
    solve = np.linalg.pinv(design)
    best = solve @ logs
    # Residuals understate the noise by the freedom that the fit has used up.
    residuals = (logs - design @ best) * np.sqrt(len(logs) / max(len(logs) - len(best), 1))
    resampled = np.random.default_rng(0).choice(residuals, (len(logs), _RESAMPLES))
    low, high = np.percentile(best[:, None] + solve @ resampled, (2.5, 97.5), axis=1)
    return {
        name: {"exponent": best[index], "low": low[index], "high": high[index]}
        for index, name in enumerate(variables, 1)
    }
