"""`explain`: the record of dispatch for one call, with every backend's reason."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch

from fusedformer.kernels.backends.errors import ArgumentError, BackendError
from fusedformer.kernels.backends.record import Report, report
from fusedformer.kernels.functional import public


class Explanation(str):
    """Readable text, with the chosen `backend` and the reasons of those that `declined`.

    `backend` is None if the one named in `use_backend` declines. Where there are several calls,
    `calls` counts them all, and the other two describe the first attention, or else the first call.
    """

    backend: str | None
    declined: dict[str, str]
    calls: Counter[tuple[str, str | None]]

    def __new__(cls, found: Report) -> Self:
        choices = found.choices
        lines = []
        for choice, count in choices.items():
            served = f" ({choice.op}, {count} of {choices.total()} calls)" * (choices.total() > 1)
            lines.append(f"backend: {choice.backend or 'none'}{served}")
            lines += [f"  {name} declined: {reason}" for name, reason in choice.declined]
        text = super().__new__(cls, "\n".join(lines))
        main = min(choices, key=lambda x: (x.backend is not None, x.op != "attention"))
        text.backend, text.declined, text.calls = main.backend, dict(main.declined), found.calls
        return text


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `op(*args, **kwargs)`, and says which backend each call got and why the others did not.

    `op` is one of this package's functions, its name, or anything that calls them, such as a model.
    The random number generators are left as they were.
    """
    function = getattr(public, op, None) if isinstance(op, str) else op
    if not callable(function):
        raise ArgumentError(f"op must be a fusedformer function or its name, not {op!r}")
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus), report() as found, suppress(BackendError):
        function(*args, **kwargs)
    if not found.choices:
        raise ArgumentError(f"op {op!r} calls none of fusedformer's kernels")
    return Explanation(found)
