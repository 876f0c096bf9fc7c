"""`masked_softmax`."""

from torch import Tensor

from fusedformer.kernels.backends.calls import SoftmaxCall
from fusedformer.kernels.backends.masking import lower_band, merge_batch_axes
from fusedformer.kernels.backends.torch_private import any_autocast
from fusedformer.kernels.functional import autocast
from fusedformer.kernels.functional.scalars import lower_dropout, number
from fusedformer.kernels.ops.checks import check_broadcasts, check_tensor
from fusedformer.kernels.ops.kernel import needs_gradient
from fusedformer.kernels.ops.shortcut import with_shortcut
from fusedformer.kernels.ops.softmax import SOFTMAX


def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(softmax(scale * x, masked)) over the last axis. A wholly hidden row gives zeros.

    Args:
        x: scores of any shape.
        mask: broadcasts to `x`. A bool mask is True where visible. A float mask is added after
            scaling, and is differentiable.
        scale: multiplies `x`.
        causal: hides later columns, with the last row aligned to the last column.
        dropout_p: the probability of dropping a weight.
    """
    return _masked_softmax((scale, causal, dropout_p), x, mask)


@with_shortcut
def _masked_softmax(options: tuple, x: Tensor, mask: Tensor | None) -> Tensor:
    scale, causal, dropout_p = options
    check_tensor("x", x)
    if any_autocast():
        x = autocast.for_reduction(x)
    shape, mask = x.shape, autocast.no_wider_than(mask, x)
    reshaped = not 1 <= len(shape) <= 4
    if reshaped:
        x = x.flatten(0, -4) if shape else x[None]
        if mask is not None:
            check_tensor("mask", mask)
            check_broadcasts("mask", mask, shape)
            mask = merge_batch_axes(mask, shape)
    call = SoftmaxCall(
        x,
        mask,
        *lower_band(causal, None),
        number("scale", scale),
        bool(dropout_p != 0 and needs_gradient(x, mask)),
        *lower_dropout(dropout_p, x),
    )
    out = SOFTMAX(call)[0]
    return out.reshape(shape) if reshaped else out
