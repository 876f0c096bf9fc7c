"""The loss of each row of logits, which are then overwritten with their gradient.

A logit is read twice and written once. A vocabulary such as 50,257 leaves rows unaligned, so a row
is taken as an aligned body, in 16-byte vectors, and the few logits at its two edges.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import CrossEntropyCall
from fusedformer.kernels.backends.triton.arithmetic import (
    NEG_INF,
    exp,
    load,
    shift_for,
    soft_cap,
    store,
)
from fusedformer.kernels.backends.triton.launch import Operand, Plan, planned

_WARPS = 8
# Each lane keeps its own running sums, so that the loop needs no reduction across threads.
_LANES = tl.constexpr(1024)


class RowTerms(NamedTuple):
    """What turns a row's logits into their gradient."""

    shift: Any
    inverse_total: Any
    uniform: Any  # each class's share of the smoothed target
    peak: Any  # the true class's share beyond that
    target: Any
    scale: Any


@triton.jit
def _capped(pointers: tl.tensor, inside: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The logits, zero outside the row, and the softcap's derivative."""
    if softcap is None:
        return load(pointers, inside), 1.0
    else:
        return soft_cap(load(pointers, inside), softcap)


@triton.jit
def _gradient(
    logits: tl.tensor, derivative: tl.tensor, index: tl.tensor, terms: RowTerms
) -> tl.tensor:
    wanted = tl.where(index == terms.target, terms.uniform + terms.peak, terms.uniform)
    return (
        tl.fma(exp(logits - terms.shift), terms.inverse_total, -wanted) * terms.scale * derivative
    )


@triton.jit(do_not_specialize=["classes", "row_stride"])
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
) -> None:
    VECTOR: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    start = tl.program_id(0).to(tl.int64) * row_stride
    aligned = tl.cdiv(start, VECTOR) * VECTOR
    head = tl.minimum((aligned - start).to(tl.int32), classes)
    body = (classes - head) // VECTOR * VECTOR
    row, vectors = logits + start, logits + aligned
    cells = tl.arange(0, _LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]

    edge = tl.arange(0, 2 * VECTOR)
    edge = tl.where(edge < head, edge, edge + body)
    edge_logits, edge_derivative = _capped(row + edge, edge < classes, softcap)
    edge_visible = tl.where(edge < classes, edge_logits, NEG_INF)
    maxima = tl.full((_LANES,), NEG_INF, tl.float32)
    totals, sums = tl.zeros((_LANES,), tl.float32), tl.zeros((_LANES,), tl.float32)
    for first in range(0, body, _LANES * VECTOR):
        inside = first + cells < body
        values, _ = _capped(vectors + (first + cells), inside, softcap)
        sums += tl.sum(values, 1)
        values = tl.where(inside, values, NEG_INF)
        new_maxima = tl.maximum(maxima, tl.max(values, 1))
        shifts = shift_for(new_maxima)
        totals = totals * exp(maxima - shifts) + tl.sum(exp(values - shifts[:, None]), 1)
        maxima = new_maxima
    shift = tl.maximum(tl.max(maxima), tl.max(edge_visible))
    total = tl.sum(totals * exp(maxima - shift)) + tl.sum(exp(edge_visible - shift))

    target = tl.load(targets + tl.program_id(0))
    known = (target >= 0) & (target < classes)
    expected, _ = _capped(row + target, known, softcap)
    loss, uniform, peak = shift - expected, 0.0, 1.0
    if smoothing is not None:
        uniform, peak = smoothing / classes, 1 - smoothing
        mean = (tl.sum(sums) + tl.sum(edge_logits)) / classes
        loss = peak * loss + smoothing * (shift - mean)
    tl.store(losses + tl.program_id(0), tl.where(known, loss + tl.log(total), float("nan")))

    if scales is not None:
        scale = tl.where(known, tl.load(scales + tl.program_id(0)), float("nan"))
        terms = RowTerms(shift, 1 / total, uniform, peak, target.to(tl.int32), scale)
        # Every thread has read the edges and the target's logit before any is overwritten.
        tl.debug_barrier()
        store(row + edge, _gradient(edge_logits, edge_derivative, edge, terms), edge < classes)
        for first in range(0, body, _LANES * VECTOR):
            pointers, inside = vectors + (first + cells), first + cells < body
            values, derivative = _capped(pointers, inside, softcap)
            store(pointers, _gradient(values, derivative, head + first + cells, terms), inside)


@planned
def cross_entropy(plan: Plan, call: CrossEntropyCall, losses: Operand) -> None:
    rows, classes = call.logits.shape
    plan.launch(
        cross_entropy_kernel,
        (rows,),
        warps=_WARPS,
        logits=call.logits,
        targets=call.target,
        scales=call.scales,
        losses=losses,
        classes=classes,
        row_stride=call.logits.strides[0],  # type: ignore[attr-defined]
        smoothing=call.smoothing or None,
        softcap=call.softcap or None,
    )
