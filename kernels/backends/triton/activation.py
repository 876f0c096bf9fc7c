"""GELU and SiLU, alone or as the gate of another tensor."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.calls import ACTIVATIONS, ActivationBackwardCall, ActivationCall
from fusedformer.kernels.backends.triton.arithmetic import exp
from fusedformer.kernels.backends.triton.launch import CallField, Operand, Plan, ceil_div, planned
from fusedformer.kernels.backends.triton.rows import (
    Block,
    RowTiling,
    block_at,
    matrix_rows,
    matrix_view,
    read,
    row_tiling,
    write,
)
from fusedformer.kernels.backends.triton.tensors import View

_WIDEST = 512


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The value and the derivative. Each kind is x times a share that rises from 0 to 1."""
    if KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = exp(-0.5 * x * x) * 0.3989422804014327
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u. Clamped, the square cannot overflow.
        square = tl.minimum(x * x, 1e4)
        share = 1 / (1 + exp(-x * tl.fma(square, 0.07135481627260025, 1.5957691216057308)))
        slope = share * (1 - share) * tl.fma(square, 0.21406444881780076, 1.5957691216057308)
    else:
        tl.static_assert(KIND == "silu")
        share = 1 / (1 + exp(-x))
        slope = share * (1 - share)
    return x * share, tl.fma(x, slope, share)


@triton.jit
def _own_block(all_rows: tl.tensor, width: tl.tensor, tiling: RowTiling) -> Block:
    blocks = tl.cdiv(width, tiling.COLUMNS)
    own = matrix_rows(tl.program_id(0) // blocks, all_rows, width, tiling)
    return block_at(own, tl.program_id(0) % blocks * tiling.COLUMNS, tiling.COLUMNS)


@triton.jit(do_not_specialize=["all_rows", "width"])
def activation_kernel(
    gate: View,
    up: View,
    out: View,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
    KIND: tl.constexpr,
) -> None:
    block = _own_block(all_rows, width, tiling)
    value, _ = _activate(read(gate, block), KIND)
    write(out, block, value if up is None else value * read(up, block))


@triton.jit(do_not_specialize=["all_rows", "width"])
def activation_backward_kernel(
    gate: View,
    up: View,
    d_out: View,
    d_gate: View,
    d_up: View,
    all_rows: tl.tensor,
    width: tl.tensor,
    tiling: RowTiling,
    KIND: tl.constexpr,
) -> None:
    block = _own_block(all_rows, width, tiling)
    value, derivative = _activate(read(gate, block), KIND)
    gradient = read(d_out, block)
    if up is not None:
        derivative *= read(up, block)
    write(d_gate, block, gradient * derivative)
    write(d_up, block, gradient * value)


def _launch(plan: Plan, kernel: triton.JITFunction, activation: int, **tensors: CallField) -> None:
    gate = tensors["gate"]
    width = gate.shape[-1]
    tiling = row_tiling(width, _WIDEST)
    plan.launch(
        kernel,
        (tiling.programs(gate.rows) * ceil_div(width, tiling.COLUMNS.value),),
        warps=tiling.warps,
        **{name: matrix_view(plan, x) for name, x in tensors.items()},
        all_rows=gate.rows,
        width=width,
        tiling=tiling,
        KIND=ACTIVATIONS[activation],
    )


@planned
def activation_forward(plan: Plan, call: ActivationCall, out: Operand) -> None:
    _launch(plan, activation_kernel, call.activation, gate=call.gate, up=call.up, out=out)


@planned
def activation_backward(
    plan: Plan, call: ActivationBackwardCall, d_gate: Operand, d_up: Operand | None
) -> None:
    tensors = {"gate": call.gate, "up": call.up, "d_out": call.d_out}
    _launch(plan, activation_backward_kernel, call.activation, **tensors, d_gate=d_gate, d_up=d_up)
