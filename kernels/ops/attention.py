"""The attention ops."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.ops.checks import check_offsets
from fusedformer.kernels.ops.registry import Differentiable, Kernel, needs_plain_backward

# The row statistics hold a maximum and an inverse sum, in units of the backend's own choosing,
# and with `with_lse` the log of the denominator.
LSE_PLANE = 2
_TENSOR_FIELDS = 8
_DIFFERENTIABLE = ("q", "k", "v", "mask", "bias", "sinks")


def _empty_rows_like(x: Tensor, width: int) -> Tensor:
    """Keeps heads inside positions where `x` has them so, which makes merging heads a view."""
    if width == x.shape[-1] and x.stride()[-1] == 1:
        return torch.empty_like(x)
    if x.dim() == 4 and x.stride(1) < x.stride(2):
        batch, heads, length, _ = x.shape
        strides = (length * heads * width, width, heads * width, 1)
        return x.new_empty_strided((batch, heads, length, width), strides)
    return x.new_empty((*x.shape[:-1], width))


def _row_shape(call: AttentionCall) -> tuple[int, ...]:
    shape = call.q.shape
    return (shape[0], shape[1], shape[2]) if call.query_offsets is None else (shape[1], shape[0])


def _allocate_forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    stats = call.q.new_empty(3 if call.with_lse else 2, *_row_shape(call), dtype=torch.float32)
    return _empty_rows_like(call.q, call.v.shape[-1]), stats


def _allocate_lean(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    if call.with_lse:
        return _allocate_forward(call)
    return _empty_rows_like(call.q, call.v.shape[-1]), None


def _allocate_backward(
    call: AttentionCall,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    bias_gradient: bool,
) -> tuple[Tensor | None, ...]:
    d_bias = stats.new_zeros(call.bias.shape) if bias_gradient and call.bias is not None else None
    d_q, d_k, d_v = [_empty_rows_like(x, x.shape[-1]) for x in call[:3]]
    return d_q, d_k, d_v, d_bias, stats.new_empty(*_row_shape(call))


_FORWARD = Kernel(
    "attention_forward", AttentionCall, _allocate_forward, "(Tensor, Tensor)", check=check_offsets
)
_BACKWARD = Kernel(
    "attention_backward",
    AttentionCall,
    _allocate_backward,
    "(Tensor, Tensor, Tensor, Tensor?, Tensor)",
    extras="Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool bias_gradient",
)


def _remember(ctx: Any, call: AttentionCall, outputs: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*call[:_TENSOR_FIELDS], call.seed, *outputs)
    ctx.options, ctx.dropout_options = call[_TENSOR_FIELDS:-3], call[-2:]


def _gradients(ctx: Any, d_out: Tensor | None, d_stats: Tensor | None) -> tuple:
    *tensors, seed, out, stats = ctx.saved_tensors
    call = AttentionCall._make((*tensors, *ctx.options, seed, *ctx.dropout_options))
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_lse = d_stats[LSE_PLANE].contiguous() if d_stats is not None and call.with_lse else None
    wanted = dict(zip(_DIFFERENTIABLE, ctx.needs_input_grad, strict=False))
    if needs_plain_backward(d_out, d_lse):
        return _through_reference(call, wanted, d_out, d_lse)

    d_q, d_k, d_v, d_bias, delta = _BACKWARD(
        ctx.backend, call, out, stats, d_out, d_lse, wanted["bias"]
    )
    d_sinks = None
    if call.sinks is not None and wanted["sinks"]:
        # A sink is a key whose value is zero, so its logit's gradient is -weight * delta.
        logits = call.sinks[:, None].expand_as(delta)
        weights = torch.exp(logits - stats[LSE_PLANE]).masked_fill(logits == -torch.inf, 0)
        d_sinks = -(weights * delta).sum((0, 2) if delta.dim() == 3 else 1)
    return d_q, d_k, d_v, None, d_bias, d_sinks


def _through_reference(
    call: AttentionCall, wanted: dict[str, bool], d_out: Tensor, d_lse: Tensor | None
) -> tuple:
    def forward(inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        return reference.attention(call._replace(**inputs))[: 1 if d_lse is None else 2]

    inputs = {name: getattr(call, name) for name in wanted if wanted[name]}
    pull_back = torch.func.vjp(forward, inputs)[1]
    (gradients,) = pull_back((d_out,) if d_lse is None else (d_out, d_lse))
    return tuple(gradients.get(name) for name in wanted)


ATTENTION = Differentiable(_FORWARD, len(_DIFFERENTIABLE), _remember, _gradients, _allocate_lean)
