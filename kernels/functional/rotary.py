"""`rotary`: the rotary position embedding of Su et al. (2021)."""

from torch import Tensor

from fusedformer.kernels.backends.calls import RotaryCall
from fusedformer.kernels.backends.masking import merge_batch_axes
from fusedformer.kernels.functional.autocast import no_wider_than
from fusedformer.kernels.ops.checks import check_broadcasts, check_rows, check_tensor
from fusedformer.kernels.ops.rotary import ROTARY
from fusedformer.kernels.ops.shortcut import with_shortcut


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns pairs of the first R columns of `x`, and leaves the rest as they are.

    Args:
        x: (..., D).
        cos: broadcasts to (..., R / 2), with one column for each pair.
        sin: of the same shape and dtype.
        interleaved: pairs neighbouring columns, as GPT-J does. Otherwise column i is paired with
            column i + R / 2, as in Llama.

    Returns:
        A tensor of the shape and dtype of `x`.
    """
    return _rotary((bool(interleaved),), x, cos, sin)


@with_shortcut
def _rotary(options: tuple, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (interleaved,) = options
    check_tensor("x", x)
    cos, sin, shape = no_wider_than(cos, x), no_wider_than(sin, x), x.shape
    if len(shape) <= 4:
        return ROTARY(RotaryCall(x, cos, sin, interleaved, False))
    for name, table in (("cos", cos), ("sin", sin)):
        check_rows(name, table)
        check_broadcasts(name, table, (*shape[:-1], table.shape[-1]))
    cos, sin = merge_batch_axes(cos, shape), merge_batch_axes(sin, shape)
    return rotary(x.flatten(0, -4), cos, sin, interleaved=interleaved).reshape(shape)
