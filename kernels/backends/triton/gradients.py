"""What attention's two backward kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.backends.triton.arithmetic import load


class Gradients(NamedTuple):
    out: Any
    d_out: Any
    d_q: Any
    d_k: Any
    d_v: Any
    d_bias: Any
    stats: Any
    d_lse: Any
    delta: Any  # per row: sum(d_out * out) - d_lse
    # How tiles add up in the bias's gradient. Triton 3.6 loses constants nested in a tuple
    # unless a constant of the tuple's own follows them, so these stay last.
    BIAS_SHARED: Any
    BIAS_OVER_QUERIES: Any
    BIAS_OVER_KEYS: Any
    BIAS_ORDERED: Any


@triton.jit
def load_stats(
    gradients: Gradients, ids: tl.tensor, valid: tl.tensor, all_rows: tl.tensor
) -> tl.tuple:
    """The shift and the inverse sum that turn logits into probabilities."""
    return load(gradients.stats + ids, valid), load(gradients.stats + all_rows + ids, valid)


@triton.jit
def finish_delta(
    products: tl.tensor, gradients: Gradients, ids: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    if gradients.d_lse is not None:
        products -= load(gradients.d_lse + ids, valid)
    tl.store(gradients.delta + ids, products, valid)
    return products
