"""A linear layer for inference on the CPU, whose weight is packed once.

The packed weight is (slices, steps, columns) of 32-bit lanes. A slice feeds one column of register
tiles, and a lane holds one fp32, two bf16 or four int8 of an output column's depth.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends import CPU
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.step_calls import PRECISIONS, PackedLinearCall
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Kernel

_LARGEST_LEVEL = 127
# Products of levels are summed in int32.
_MOST_INT8_DEPTH = 2**31 // _LARGEST_LEVEL**2


def _steps(depth: int, precision: str, lanes: int) -> int:
    if precision == "int8":
        return -(-depth // (4 * lanes)) * lanes
    return depth if precision == "fp32" else -(-depth // 2)


class PackedWeight(NamedTuple):
    """The fields of a `PackedLinearCall` that stay the same."""

    weight: Tensor
    columns: Tensor  # (3, slices * columns): the bias, and for int8 the scale and the sum of levels
    width: int
    depth: int
    precision: int
    lanes: int

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, precision: str) -> Self:
        (width, depth), (lanes, across) = weight.shape, CPU.packing_layout()
        steps = _steps(depth, precision, lanes)
        rows = F.pad(weight.detach().float(), (0, 0, 0, -width % across))
        columns = rows.new_zeros(3, len(rows))
        if bias is not None:
            columns[0, :width] = bias.detach()
        if precision == "bf16":
            rows = F.pad(rows.bfloat16(), (0, depth % 2))
        elif precision == "int8":
            columns[1] = rows.abs().amax(1).div(_LARGEST_LEVEL).clamp(min=1e-30)
            rows = rows.div(columns[1, :, None]).round()
            columns[2] = rows.sum(1)
            # The kernel fills a lane of x from four vectors in a row, which needs no shuffle.
            rows = F.pad(rows.to(torch.int8), (0, 4 * steps - depth))
            rows = rows.view(len(rows), -1, 4, lanes).mT
        packed = rows.contiguous().view(torch.int32).view(-1, across, steps).mT.contiguous()
        return cls(packed, columns, width, depth, PRECISIONS.index(precision), lanes)

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        return _PACKED_LINEAR.on("cpu", PackedLinearCall(x, *self, relu))


class _PackedLinear(Kernel):
    name = "packed_linear"

    def check(self, call: PackedLinearCall, *extras: Any) -> None:
        x = call.x
        checks.check_rows("x", x, most_axes=2)
        checks.check_exactly("x", x, (len(x), call.depth), torch.float32, "x", x)
        if not 0 <= call.precision < len(PRECISIONS) or min(call.width, call.lanes) < 1:
            raise ArgumentError("width, precision or lanes is out of range")
        precision, across = PRECISIONS[call.precision], call.weight.shape[-1]
        if precision == "int8" and call.depth > _MOST_INT8_DEPTH:
            raise ArgumentError(f"int8 takes up to {_MOST_INT8_DEPTH} columns, not {call.depth}")
        slices, steps = -(-call.width // across), _steps(call.depth, precision, call.lanes)
        checks.check_exactly("weight", call.weight, (slices, steps, across), torch.int32, "x", x)
        checks.check_exactly("columns", call.columns, (3, slices * across), x.dtype, "x", x)

    def allocate(self, call: PackedLinearCall, *extras: Any) -> Tensor:
        return call.x.new_empty(call.x.shape[0], call.width)

    def flops(self, call: PackedLinearCall) -> int:
        return 2 * call.x.numel() * call.width


_PACKED_LINEAR = _PackedLinear()
