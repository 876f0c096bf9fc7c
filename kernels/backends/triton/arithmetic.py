"""Small numeric steps that the kernels share."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton import interpreting

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
# The interpreter truncates to bfloat16 and cannot multiply matrices of it. Its fp32 products also
# round differently at different places in a tile, which a GPU's do not.
_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest value of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        product = tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
        return product if total is None else product + total
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def shift_for(row_max: tl.tensor) -> tl.tensor:
    """What to subtract before exp. A row with nothing visible must not compute inf - inf."""
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def inverse_or_zero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """A series near zero, where the exponential form would lose relative precision."""
    square = x * x
    series = tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15)
    series = tl.fma(tl.fma(series, square, -1 / 3), square, 1.0)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, x * series, tl.where(x < 0, -size, size))
