"""Dropout's random bits, in the layout that kernels/dropout.py describes."""

import triton
import triton.language as tl

from fusedformer.kernels.backends import dropout

# Four consecutive counters serve this many columns, so a block with dropout is at least as wide.
GROUP = 32
_ROUNDS = tl.constexpr(dropout.ROUNDS)


@triton.jit
def keep_mask(
    seed: tl.tensor, threshold: tl.tensor, row_ids: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """True for the kept elements of the given rows, in WIDTH columns from a multiple of 32."""
    ROWS: tl.constexpr = row_ids.shape[0]
    zeros = tl.zeros((ROWS, WIDTH // 8), tl.uint32)
    counters = zeros + tl.cast(tl.arange(0, WIDTH // 8) + first // 8, tl.uint32)[None, :]
    low, high = row_ids.to(tl.uint32)[:, None], (row_ids >> 32).to(tl.uint32)[:, None]
    a, b, c, d = tl.philox(tl.load(seed), counters, zeros + low, zeros + high, zeros, _ROUNDS)
    words = tl.join(tl.join(a, c), tl.join(b, d))
    kept = tl.join(
        (words & 0xFFFF).to(tl.int32) >= threshold, (words >> 16).to(tl.int32) >= threshold
    )
    # The axes are row, group, counter, word, half.
    kept = tl.reshape(kept, (ROWS, WIDTH // 32, 4, 4, 2))
    return tl.reshape(tl.permute(kept, (0, 1, 3, 2, 4)), (ROWS, WIDTH))


@triton.jit
def dropped(x: tl.tensor, dropout: tl.tuple, row_ids: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Applies (seed, threshold, gain) to a block whose columns start at `first`."""
    if dropout[0] is not None:
        kept = keep_mask(dropout[0], dropout[1], row_ids, first, x.shape[1])
        x *= tl.where(kept, dropout[2], 0.0)
    return x
