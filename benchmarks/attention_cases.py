"""The kinds of attention work. Inputs are stored (batch, length, heads, size), as in models."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.attention_peers import Problem, peers_for, runtime_peers
from fusedformer.benchmarks.attention_shape import Shape
from fusedformer.benchmarks.packed_cases import packed_case
from fusedformer.benchmarks.race import OURS, Case, Race
from fusedformer.benchmarks.timing import Session
from fusedformer.benchmarks.workload import (
    DTYPES,
    contenders,
    matmul_ceiling,
    padding_mask,
    relative_error,
    with_backward,
)
from fusedformer.testing import plain
from fusedformer.testing.accuracy import kept_by_dropout

# Errors are measured on this many last queries of one head, which float64 can always afford.
_CHECKED_QUERIES = 256


# The ten kinds of the geometric mean, and then dense attention.
_KINDS = {
    "causal": Shape(2, 8, 1024, 1024, 64, mask="causal"),
    "short": Shape(128, 8, 32, 32, 64),
    "short, dropout": Shape(128, 8, 32, 32, 64, dropout_p=0.1),
    "padding mask": Shape(8, 8, 512, 512, 64, mask="padding"),
    "dropout": Shape(4, 8, 512, 512, 64, dropout_p=0.1),
    "bias gradient": Shape(4, 8, 512, 512, 64, mask="bias"),
    "window as a mask": Shape(1, 8, 2048, 2048, 64, mask="window"),
    "other precision": Shape(2, 8, 1024, 1024, 64, dtype="bf16"),
    "decoding": Shape(1, 32, 1, 4096, 128, kv_heads=8, backward=False),
    "beam step": Shape(128, 8, 1, 32, 64, backward=False),
}
_OTHERS = {
    "dense 64": Shape(2, 8, 1024, 1024, 64),
    "dense 128": Shape(1, 4, 2048, 2048, 128),
    "dense forward": Shape(2, 8, 1024, 1024, 64, backward=False),
    "dense forward 128": Shape(1, 4, 2048, 2048, 128, backward=False),
    "tiny call": Shape(1, 2, 8, 8, 16, backward=False),
}


def cases(session: Session) -> list[Case]:
    shapes = _KINDS | _OTHERS
    if session.on_gpu:
        swapped = {"fp32": "bf16", "bf16": "fp32"}
        shapes = {
            name: replace(
                shape,
                batch=shape.batch * (1 if name == "tiny call" else 16),
                dtype=swapped[shape.dtype],
            )
            for name, shape in shapes.items()
        }
        shapes["dense 16k"] = Shape(1, 16, 16384, 16384, 128, dtype="bf16")
        shapes["causal 16k"] = replace(shapes["dense 16k"], mask="causal")
    found = [case_for(name, shape, name in _KINDS) for name, shape in shapes.items()]
    lengths = [*range(8, 264, 8)] * (16 if session.on_gpu else 1)
    return [*found, packed_case("packed", shapes["short"], lengths)]


def case_for(name: str, shape: Shape, counts: bool = False) -> Case:
    return Case(name, str(shape), lambda session: _race(shape, session), counts)


def _make_mask(shape: Shape, device: torch.device) -> Tensor | None:
    keys = torch.arange(shape.keys, device=device)
    if shape.mask == "padding":
        return padding_mask(shape.batch, shape.keys, device)[:, None, None]
    if shape.mask == "causal" and 1 < shape.queries < shape.keys:
        # The last query meets the last key, as with a cache. `is_causal` would align the first.
        return plain.band(shape.queries, shape.keys, True, None, device)[None, None]
    if shape.mask == "window":
        return plain.band(shape.queries, shape.keys, True, (shape.window - 1, 0), device)[
            None, None
        ]
    if shape.mask == "documents":
        queries = torch.arange(shape.queries, device=device) * shape.keys // shape.queries
        return (queries[:, None] // shape.window == keys // shape.window)[None, None]
    if shape.mask == "bias":
        bias = torch.randn(1, shape.heads, shape.queries, shape.keys, device=device)
        return bias.to(DTYPES[shape.dtype]).requires_grad_(shape.backward)
    return None


def _useful_scores(shape: Shape, mask: Tensor | None) -> float:
    """Per head. Hidden scores are not counted."""
    if shape.is_causal:
        return shape.keys * (shape.queries - (shape.keys - 1) / 2)
    visible = (
        mask.count_nonzero().item() / mask.numel()
        if mask is not None and mask.dtype == torch.bool
        else 1
    )
    return visible * shape.queries * shape.keys


def _exact(problem: Problem, d_out: Tensor | None) -> Any:
    """Float64 results for the last queries of the first head, under dropout seeded with 0."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    rows = slice(max(queries - _CHECKED_QUERIES, 0), None)
    q = problem.q[:1, :1, rows].detach().double().requires_grad_()
    k, v = (x[:1, :1].detach().double() for x in (problem.k, problem.v))
    options: dict[str, Any] = {}
    if problem.causal:
        positions = torch.arange(max(queries, keys), device=q.device)
        options["mask"] = positions[:keys] <= positions[:queries][rows, None]
    elif problem.mask is not None:
        mask = problem.mask[:1, :1].detach().expand(1, 1, queries, keys)[:, :, rows]
        options = {"mask": mask} if mask.dtype == torch.bool else {"bias": mask.double()}
    if problem.dropout_p:
        torch.manual_seed(0)
        options["keep"] = kept_by_dropout((queries, keys), problem.dropout_p, q.device)[rows]
    d_out = None if d_out is None else d_out[:1, :1, rows].double()
    return with_backward(lambda: plain.attention(q, k, v, **options), [q], d_out)()  # type: ignore[arg-type, return-value]


def _race(shape: Shape, session: Session) -> Race:
    def stored(length: int, heads: int) -> Tensor:
        x = torch.randn(shape.batch, length, heads, shape.dim, device=session.device)
        return x.to(DTYPES[shape.dtype]).transpose(1, 2).requires_grad_(shape.backward)

    q = stored(shape.queries, shape.heads)
    k, v = (stored(shape.keys, shape.kv_heads or shape.heads) for _ in range(2))
    mask = _make_mask(shape, session.device)
    problem = Problem(q, k, v, mask, shape.dropout_p, shape.is_causal)
    d_out = torch.randn_like(q) if shape.backward else None
    leaves = [x for x in (q, k, v, mask) if x is not None and x.requires_grad]
    exact = _exact(problem, d_out)

    def error(name: str, results: tuple[Tensor, ...]) -> float | None:
        if shape.dropout_p and not name.startswith(OURS):
            return None  # a peer does not tell what it dropped
        return relative_error([x[:1, :1, -_CHECKED_QUERIES:] for x in results], exact)

    ours, peers = problem.through(ff.scaled_dot_product_attention), peers_for(problem, session)
    return Race(
        contenders(ours, peers, leaves, d_out, session) | runtime_peers(problem, session),
        amount=shape.gigaflops(shape.batch * _useful_scores(shape, mask)),
        unit="GFLOP/s",
        ceiling=matmul_ceiling(q.dtype, session),
        error=error,
    )
