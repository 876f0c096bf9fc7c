"""Small numeric steps that the kernels share."""

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton import interpreting

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))
# The interpreter truncates to bfloat16 and cannot multiply matrices of it. Its fp32 products also
# round differently at different places in a tile, which a GPU's do not.
_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest value of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(x, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def _native_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        product = tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
        return product if total is None else product + total
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores would truncate, which biases every product."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _bf16_terms(x: tl.tensor) -> tl.tuple:
    """Three bf16 numbers whose sum is x. The first is truncated, so that it cannot overflow."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = round_to(x - high, tl.bfloat16)
    return high.to(tl.bfloat16), middle, (x - high - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _dot_bf16x6(a: tl.tensor, b: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    """An fp32 product from the six largest products of bf16 terms, smallest first."""
    a_high, a_middle, a_low = _bf16_terms(a)
    b_high, b_middle, b_low = _bf16_terms(b)
    total = _native_dot(a_middle, b_middle, None, None)
    if SWAPPED:
        total = _native_dot(a_high, b_low, _native_dot(a_low, b_high, total, None), None)
        total = _native_dot(a_high, b_middle, _native_dot(a_middle, b_high, total, None), None)
    else:
        total = _native_dot(a_low, b_high, _native_dot(a_high, b_low, total, None), None)
        total = _native_dot(a_middle, b_high, _native_dot(a_high, b_middle, total, None), None)
    # An infinite factor has NaN for its lower terms. A NaN still comes through its high term.
    return _native_dot(a_high, b_high, tl.where(total == total, total, 0.0), None)


@triton.jit
def dot(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    PRECISION: tl.constexpr,
    SWAPPED: tl.constexpr = False,
) -> tl.tensor:
    """total + a @ b. With SWAPPED it is, bit for bit, the transpose of dot(b.T, a.T) without.

    Triton's own "bf16x6" cannot promise that, since it fixes the order of the terms.
    """
    if PRECISION == "bf16x6":
        # Tensor cores truncate their sums, so a long sum is kept outside them.
        product = _dot_bf16x6(a, b, SWAPPED)
        return product if total is None else tl.fma(product, 1.0, total)
    elif PRECISION == "tf32":
        return _native_dot(_round_to_tf32(a), _round_to_tf32(b), total, PRECISION)
    else:
        return _native_dot(a, b, total, PRECISION)


@triton.jit
def shift_for(row_max: tl.tensor) -> tl.tensor:
    """What to subtract before exp. A row with nothing visible must not compute inf - inf."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def inverse_or_zero(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """cap * tanh(x / cap), and its derivative.

    Near zero it is x times a series, which keeps its precision however small x / cap is.
    """
    inverse_cap = 1 / cap
    ratio = x * inverse_cap
    square = ratio * ratio
    series = tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15)
    series = tl.fma(tl.fma(series, square, -1 / 3), square, 1.0)
    far = tl.fma(1 / (tl.exp2(ratio * (2 * LOG2_E)) + 1), -2.0, 1.0)
    capped = tl.where(square < 0.0625, x * series, cap * far)
    tanh = capped * inverse_cap
    return capped, tl.fma(tanh, -tanh, 1.0)
