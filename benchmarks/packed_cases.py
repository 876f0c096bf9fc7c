"""Attention over sequences of several lengths, laid end to end."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.attention_shape import Shape
from fusedformer.benchmarks.race import OURS, Case, Race
from fusedformer.benchmarks.row_cases import random_tensor
from fusedformer.benchmarks.timing import Session
from fusedformer.benchmarks.workload import (
    Forward,
    contenders,
    matmul_ceiling,
    relative_error,
    with_backward,
)
from fusedformer.testing import plain
from fusedformer.testing.accuracy import kept_by_dropout

# Errors are measured on this many first queries of the first sequence's first head.
_CHECKED_QUERIES = 256


def packed_case(name: str, shape: Shape, lengths: list[int]) -> Case:
    """`lengths` replaces the shape's batch, queries and keys."""
    label = f"{len(lengths)} of {min(lengths)} to {max(lengths)}, {shape.head_label}, {shape.dim}"
    passes = "" if shape.backward else ", forward"
    return Case(name, f"{label}, {shape.dtype}{passes}", partial(_race, shape, lengths))


def _peers(shape: Shape, lengths: list[int], inputs: list[Tensor]) -> dict[str, Callable]:
    device, causal = inputs[0].device, shape.mask == "causal"
    sizes = torch.tensor(lengths, device=device)
    real = torch.arange(max(lengths), device=device) < sizes[:, None]
    attend: Callable[..., Tensor] = partial(
        F.scaled_dot_product_attention,
        dropout_p=shape.dropout_p,
        is_causal=causal,
        enable_gqa=bool(shape.kv_heads),
    )

    def one_by_one() -> Tensor:
        parts = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in inputs), strict=True)
        return torch.cat([attend(*part)[0].transpose(0, 1) for part in parts])

    def padded() -> Tensor:
        blocks = (x.new_zeros(*real.shape, *x.shape[1:]).index_put((real,), x) for x in inputs)
        # Causality already hides the padding from the real queries.
        mask = None if causal else real[:, None, None]
        return attend(*(x.transpose(1, 2) for x in blocks), mask).transpose(1, 2)[real]

    def nested() -> Tensor:
        offsets, longest = F.pad(sizes.cumsum(0), (1, 0)), max(lengths)
        jagged = partial(torch.nested.nested_tensor_from_jagged, max_seqlen=longest)
        out = attend(*(jagged(x, offsets).transpose(1, 2) for x in inputs))
        return out.transpose(1, 2).values()

    return {
        "torch SDPA, one by one": lambda: one_by_one,
        "torch SDPA, padded": lambda: padded,
        "torch SDPA, nested": lambda: nested,
    }


def _race(shape: Shape, lengths: list[int], session: Session) -> Race:
    heads = (shape.heads, *[shape.kv_heads or shape.heads] * 2)
    inputs = [
        random_tensor((sum(lengths), n, shape.dim), shape.dtype, shape.backward, session)
        for n in heads
    ]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=session.device)
    causal, checked = shape.mask == "causal", min(lengths[0], _CHECKED_QUERIES)
    ours: Forward = partial(
        ff.varlen_attention, *inputs, offsets, offsets, max(lengths), max(lengths),
        causal=causal, dropout_p=shape.dropout_p,
    )  # fmt: skip
    d_out = torch.randn_like(inputs[0]) if shape.backward else None

    def first(x: Tensor, count: int) -> Tensor:
        return x[None, None, :count, 0].detach().double()

    keys = checked if causal else lengths[0]
    q, k, v = first(inputs[0], checked).requires_grad_(), *(first(x, keys) for x in inputs[1:])
    torch.manual_seed(0)
    keep = kept_by_dropout((checked, keys), shape.dropout_p, q.device) if shape.dropout_p else None
    formula: Forward = partial(plain.attention, q, k, v, causal=causal, keep=keep)  # type: ignore[assignment]
    exact = with_backward(formula, [q], None if d_out is None else first(d_out, checked))()

    def error(name: str, results: tuple[Tensor, ...]) -> float | None:
        if shape.dropout_p and not name.startswith(OURS):
            return None  # a peer does not tell what it dropped
        return relative_error([first(x, checked) for x in results], exact)  # type: ignore[arg-type]

    scores = sum(n * (n + 1) / 2 if causal else n * n for n in lengths)
    return Race(
        contenders(ours, _peers(shape, lengths, inputs), inputs, d_out, session),
        shape.gigaflops(scores),
        "GFLOP/s",
        matmul_ceiling(inputs[0].dtype, session),
        error,
    )
