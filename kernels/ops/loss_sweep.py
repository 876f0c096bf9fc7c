"""Sweeps over the logits a few rows at a time, taking the loss and its gradients as it goes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends import BACKENDS, CPU, table, torch_ops
from fusedformer.kernels.backends.calls import CrossEntropyCall, LinearCall, LossCall
from fusedformer.kernels.backends.reference import widen
from fusedformer.kernels.ops.linear import LINEAR

# Logits per chunk: a CPU's stay in its cache, and a GPU's are enough to fill it.
_CPU_CHUNK, _GPU_CHUNK = 1 << 21, 1 << 26
_GPU_TILE = 128
# fp16 holds the logits' gradients multiplied by this, so that few of them underflow.
_FP16_GAIN = 2.0**14


class Gradients(NamedTuple):
    """Buffers in fp32 or wider, or None for what is not wanted. All but `weight` are zeroed."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class _Products:
    """The sweep's matrix products, on the backend that `linear` would have for them."""

    def __init__(self, backend: str, call: LossCall) -> None:
        logits = LinearCall(call.hidden, call.weight, call.bias, 0)
        preferred = table.order(call.hidden.device, table.call_traits(logits))[0]
        self._on_kernel = backend == preferred == "cpu" and not CPU.declines(logits)

    def logits(self, call: LinearCall) -> Tensor:
        return LINEAR.on("cpu", call) if self._on_kernel else torch_ops.linear(call)

    def into(self, total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
        """total = or += a @ b, with no sum held in fp16."""
        if self._on_kernel:
            (CPU.add_linear if add else CPU.linear)(LinearCall(a, b.T, None, 0), total)
        elif a.dtype == total.dtype:
            total.addmm_(a, b, beta=int(add))
        elif a.dtype == torch.bfloat16:
            (total.add_ if add else total.copy_)(a @ b)
        elif a.is_cuda:
            (total.add_ if add else total.copy_)(torch.mm(a, b, total.dtype))
        else:
            total.addmm_(a.float(), b.float(), beta=int(add))


def _less_twin(rows: Tensor) -> Tensor:
    return rows - rows.roll(len(rows) // 2, 0)


def sweep(backend: str, call: LossCall, gradients: Gradients) -> Tensor:
    """Each row's loss. The gradients are those of their sum, weighted by `row_scales` if given."""
    scored = call.target != call.ignore_index
    if not call.target.is_cpu:
        return _sweep_all(backend, call, gradients, scored)
    if (scored & ((call.target < 0) | (call.target >= len(call.weight)))).any():
        raise IndexError(f"target holds an index outside the {len(call.weight)} classes")
    if scored.all():
        return _sweep_all(backend, call, gradients, scored)
    # Finding the ignored rows would stall a GPU. Here it is free, and they then cost nothing.
    rows = scored.nonzero()[:, 0]
    scales = None if call.row_scales is None else call.row_scales[rows]
    fewer = call._replace(hidden=call.hidden[rows], target=call.target[rows], row_scales=scales)
    d_hidden = None if gradients.hidden is None else gradients.hidden[rows]
    losses = _sweep_all(backend, fewer, gradients._replace(hidden=d_hidden), scored[rows])
    if gradients.hidden is not None and d_hidden is not None:
        gradients.hidden[rows] = d_hidden
    return losses.new_zeros(len(scored)).index_copy_(0, rows, losses)


def _sweep_all(backend: str, call: LossCall, gradients: Gradients, scored: Tensor) -> Tensor:
    """With `consistency`, the twins' targets cancel. So the gradient of their divergence is the
    difference of their own gradients, and needs no further product."""
    hidden, weight = call.hidden, call.weight
    losses = hidden.new_zeros(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    if not len(hidden) or not len(weight):
        if gradients.weight is not None:
            gradients.weight.zero_()
        return losses
    kernels: Any = BACKENDS.get(backend, torch_ops)
    products, target = _Products(backend, call), call.target.where(scored, 0).contiguous()
    wanted = [x for x in gradients if x is not None]
    # The rows' scales may be as large as a GradScaler's, so the largest is applied only at the end.
    scales = scored.to(losses.dtype)
    unit: Any = None
    if call.row_scales is not None:
        unit = call.row_scales.abs().amax().clamp(min=torch.finfo(losses.dtype).tiny)
        scales = (call.row_scales / unit).where(scored, 0).contiguous()
    if hidden.dtype == torch.float16:
        scales, unit = scales * _FP16_GAIN, (1 if unit is None else unit) / _FP16_GAIN
    inputs = hidden + call.consistency * _less_twin(hidden) if call.consistency else hidden

    # With fewer rows than the width, the products would wait on the weight matrix.
    step = max((_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // len(weight), weight.shape[1], 1)
    classes, bias = len(weight), call.bias
    if backend == "triton":
        step += -step % _GPU_TILE
        # cuBLAS's fastest kernels need rows that are multiples of 16 bytes, and GPT-2's are not.
        if classes * weight.itemsize % 16:
            spare = -classes % _GPU_TILE
            weight = F.pad(weight, (0, 0, 0, spare))
            bias = None if bias is None else F.pad(bias, (0, spare))
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        padded = products.logits(LinearCall(hidden[rows], weight, bias, 0)).contiguous()
        logits = padded[:, :classes]
        chunk = CrossEntropyCall(
            logits, target[rows], scales[rows] if wanted else None, call.smoothing, call.softcap
        )
        kernels.cross_entropy(chunk, losses[rows])
        if gradients.hidden is not None:
            products.into(gradients.hidden[rows], padded, weight, False)
        if gradients.weight is not None:
            products.into(gradients.weight, logits.T, inputs[rows], start > 0)
        if gradients.bias is not None:
            gradients.bias.add_(logits.sum(0, dtype=losses.dtype))
    for gradient in wanted if unit is not None else ():
        gradient.mul_(unit)
    if call.consistency and gradients.hidden is not None:
        pull = call.consistency * _less_twin(gradients.hidden)
        losses += (pull * _less_twin(widen(hidden))).sum(-1) / 2
        gradients.hidden.add_(pull)
    return losses.where(scored, 0)
