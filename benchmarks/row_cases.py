"""Softmax and layer norm, which are bound by memory."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.race import OURS, Case, Race
from fusedformer.benchmarks.runtime_peers import export, in_runtimes
from fusedformer.benchmarks.timing import Session
from fusedformer.benchmarks.workload import (
    DTYPES,
    Forward,
    compiled,
    contenders,
    copy_ceiling,
    padding_mask,
    relative_error,
    with_backward,
)
from fusedformer.testing import plain
from fusedformer.testing.accuracy import kept_by_dropout

_CHECKED_ROWS = 64
_SCALE = 0.125


def _eager_softmax(x: Tensor, mask: Tensor, dropout_p: float) -> Tensor:
    return F.dropout((x * _SCALE).masked_fill(~mask, -torch.inf).softmax(-1), dropout_p)


def _eager_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, dropout_p: float
) -> Tensor:
    total = x if residual is None else residual + F.dropout(x, dropout_p)
    return F.layer_norm(total, weight.shape, weight, bias)


def _liger_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, dropout_p: float
) -> Forward:
    from liger_kernel.transformers.functional import liger_layer_norm

    return lambda: liger_layer_norm(
        x if residual is None else residual + F.dropout(x, dropout_p), weight, bias, 1e-5
    )


def first_rows(x: Tensor) -> Tensor:
    return x.detach().flatten(0, -2)[:_CHECKED_ROWS]


def row_race(
    ours: Forward,
    eager: partial[Tensor],
    exact: Callable[[Tensor, Tensor | None], Tensor],
    tensors_moved: tuple[int, int],
    session: Session,
    dropout_p: float = 0.0,
    more_peers: dict[str, Callable[[], Forward]] | None = None,
) -> Race:
    """`eager`'s arguments start with x. `exact` takes x's first rows.

    `tensors_moved` counts what the forward and the backward pass must read or write at the least.
    """
    x = eager.args[0]
    leaves = [leaf for leaf in eager.args if isinstance(leaf, Tensor) and leaf.requires_grad]
    d_out = torch.randn_like(x) if leaves else None
    wide = first_rows(x).double().requires_grad_()
    torch.manual_seed(0)
    keep = kept_by_dropout(wide.shape, dropout_p, x.device) if dropout_p else None
    truth = with_backward(
        lambda: exact(wide, keep), [wide], None if d_out is None else first_rows(d_out).double()
    )()

    def error(name: str, results: tuple[Tensor, ...]) -> float | None:
        if dropout_p and not name.startswith(OURS):
            return None  # a peer does not tell what it dropped
        return relative_error([first_rows(result) for result in results], truth)  # type: ignore[arg-type]

    peers: dict[str, Callable[[], Forward]] = {
        "torch eager": lambda: eager,
        "torch.compile": lambda: partial(compiled(eager.func, session), *eager.args),
    }
    gigabytes = x.nbytes * (sum(tensors_moved) if leaves else tensors_moved[0]) / 1e9
    runners = contenders(ours, peers | (more_peers or {}), leaves, d_out, session)
    if not (leaves or dropout_p):
        write = partial(export, lambda x: [eager.func(x, *eager.args[1:])], {"x": x})
        runners |= in_runtimes(write, {"x": x}, lambda out: (out,), session)
    return Race(runners, gigabytes, "GB/s", copy_ceiling(gigabytes, session), error)


def random_tensor(shape: tuple[int, ...], dtype: str, backward: bool, session: Session) -> Tensor:
    return torch.randn(shape, device=session.device).to(DTYPES[dtype]).requires_grad_(backward)


def softmax_case(
    name: str, shape: tuple[int, ...], dtype: str, dropout_p: float, backward: bool
) -> Case:
    def build(session: Session) -> Race:
        x = random_tensor(shape, dtype, backward, session)
        mask = padding_mask(shape[0], shape[-1], x.device).view(
            -1, *[1] * (len(shape) - 2), shape[-1]
        )
        first_masks = first_rows(mask.expand(shape))
        return row_race(
            partial(ff.masked_softmax, x, mask, scale=_SCALE, dropout_p=dropout_p),
            partial(_eager_softmax, x, mask, dropout_p),
            lambda x, keep: plain.masked_softmax(x, first_masks, scale=_SCALE, keep=keep),
            (2, 3),
            session,
            dropout_p,
        )

    return Case(name, label(shape, dtype, backward), build, counts=True)


def norm_case(
    name: str, shape: tuple[int, ...], dtype: str, dropout_p: float, backward: bool
) -> Case:
    """With dropout comes a residual."""

    def build(session: Session) -> Race:
        x, weight, bias = (
            random_tensor(size, dtype, backward, session)
            for size in (shape, shape[-1:], shape[-1:])
        )
        residual = random_tensor(shape, dtype, backward, session) if dropout_p else None
        arguments = (x, residual, weight, bias, dropout_p)
        ours: Forward = partial(ff.layer_norm, x, shape[-1:], weight, bias)
        if residual is not None:
            ours = partial(ff.add_layer_norm, x, residual, weight, bias, dropout_p=dropout_p)

        def exact(x: Tensor, keep: Tensor | None) -> Tensor:
            total = x if residual is None or keep is None else x * keep + first_rows(residual)
            return plain.layer_norm(total, shape[-1:], weight.detach(), bias.detach())

        liger: dict[str, Callable[[], Forward]] = {"Liger": partial(_liger_norm, *arguments)}
        moved = (3, 5) if dropout_p else (2, 3)
        return row_race(
            ours,
            partial(_eager_norm, *arguments),
            exact,
            moved,
            session,
            dropout_p,
            liger if session.on_gpu else {},
        )

    return Case(name, label(shape, dtype, backward), build, counts=True)


def label(shape: tuple[int, ...], dtype: str, backward: bool) -> str:
    return f"{' x '.join(map(str, shape))}, {dtype}{'' if backward else ', forward'}"


def _sized(make: Callable[..., Case], table: list[tuple], session: Session) -> list[Case]:
    if not session.on_gpu:
        return [make(*row) for row in table]
    swapped = {"fp32": "bf16", "bf16": "fp32"}
    return [
        make(name, (16 * shape[0], *shape[1:]), swapped[dtype], *rest)
        for name, shape, dtype, *rest in table
    ]


def softmax_cases(session: Session) -> list[Case]:
    table = [
        ("mask, forward", (4, 8, 512, 512), "fp32", 0.0, False),
        ("mask", (4, 8, 512, 512), "fp32", 0.0, True),
        ("mask, short rows", (256, 8, 32, 32), "fp32", 0.0, True),
        ("mask, dropout", (4, 8, 512, 512), "fp32", 0.1, True),
        ("mask, other precision", (4, 8, 512, 512), "bf16", 0.0, True),
    ]
    return _sized(softmax_case, table, session)


def norm_cases(session: Session) -> list[Case]:
    table = [
        ("plain, forward", (4096, 768), "fp32", 0.0, False),
        ("plain", (4096, 768), "fp32", 0.0, True),
        ("plain, narrow", (4096, 128), "fp32", 0.0, True),
        ("plain, other precision", (4096, 768), "bf16", 0.0, True),
        ("dropout and residual", (4096, 512), "fp32", 0.1, True),
        ("dropout and residual, other precision", (4096, 512), "bf16", 0.1, True),
    ]
    return _sized(norm_case, table, session)
