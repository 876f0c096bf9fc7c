"""Dropout's random bits, in the layout that backends/dropout.py describes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.dropout import ROUNDS

# Four consecutive counters serve this many columns, so a block with dropout is at least as wide.
GROUP = 32
_ROUNDS = tl.constexpr(ROUNDS)


class Dropout(NamedTuple):
    """Draws below the threshold are dropped, and the rest are multiplied by the gain."""

    seed: Any
    threshold: Any
    gain: Any


def dropout_argument(call: Any) -> Dropout | None:
    return None if call.seed is None else Dropout(call.seed, call.drop_threshold, call.keep_gain)


@triton.jit
def load_seed(dropout: Dropout) -> tl.tensor:
    return 0 if dropout is None else tl.load(dropout.seed)


@triton.jit
def _multiply(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tuple:
    """The high and the low word, from one instruction. `tl.philox` spends two."""
    product = x.to(tl.uint64) * FACTOR
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)


@triton.jit
def _philox(seed: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    for step in tl.static_range(_ROUNDS):
        high_a, low_a = _multiply(a, 0xD2511F53)
        high_c, low_c = _multiply(c, 0xCD9E8D57)
        a = high_c ^ b ^ ((seed & 0xFFFFFFFF) + step * 0x9E3779B9).to(tl.uint32)
        c = high_a ^ d ^ ((seed >> 32) + step * 0xBB67AE85).to(tl.uint32)
        b, d = low_c, low_a
    return a, b, c, d


@triton.jit
def keep_mask(
    dropout: Dropout, seed: tl.tensor, row_ids: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """True for the kept elements of the given rows, in WIDTH columns from a multiple of 32."""
    ROWS: tl.constexpr = row_ids.shape[0]
    zeros = tl.zeros((ROWS, WIDTH // 8), tl.uint32)
    counters = zeros + tl.cast(tl.arange(0, WIDTH // 8) + first // 8, tl.uint32)[None, :]
    low, high = row_ids.to(tl.uint32)[:, None], (row_ids >> 32).to(tl.uint32)[:, None]
    a, b, c, d = _philox(seed, counters, zeros + low, zeros + high, zeros)
    words = tl.join(tl.join(a, c), tl.join(b, d))
    # Comparing in the upper half of a word saves extracting it. At p = 1 the gain is 0.
    threshold = tl.cast(tl.minimum(dropout.threshold, 0xFFFF), tl.uint32) << 16
    kept = tl.join(words << 16 >= threshold, words >= threshold)
    # The axes are row, group, counter, word, half.
    kept = tl.reshape(kept, (ROWS, WIDTH // 32, 4, 4, 2))
    return tl.reshape(tl.permute(kept, (0, 1, 3, 2, 4)), (ROWS, WIDTH))
