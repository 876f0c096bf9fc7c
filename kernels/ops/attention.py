"""The attention ops."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import AttentionBackwardInputs, AttentionCall
from fusedformer.kernels.backends.dispatch import PLAIN_TENSORS, portable_trace
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.torch_private import under_transform
from fusedformer.kernels.ops.attention_checks import check_call, check_indices, key_capacity
from fusedformer.kernels.ops.checks import check_exactly
from fusedformer.kernels.ops.kernel import Kernel, Op, needs_plain_backward
from fusedformer.kernels.ops.saving import pull_back, save_call, saved_call

# The row statistics hold a maximum and an inverse sum, in units of the backend's own choosing,
# and last, with `with_lse`, the log of the denominator.
LSE_PLANE = -1
# Kernels read these through bare pointers.
_FLAT = ("sinks", "query_offsets", "key_offsets", "alibi_slopes", "key_lengths", "block_table")


def _empty_rows_like(x: Tensor, width: int) -> Tensor:
    """Keeps heads inside positions where `x` has them so, which makes merging heads a view."""
    strides = x.stride()
    if width == x.shape[-1] and strides[-1] == 1:
        return torch.empty_like(x)
    if len(strides) == 4 and strides[1] < strides[2]:
        batch, heads, length, _ = x.shape
        strides = (length * heads * width, width, heads * width, 1)
        return x.new_empty_strided((batch, heads, length, width), strides)
    return x.new_empty((*x.shape[:-1], width))


def _empty_output(call: AttentionCall) -> Tensor:
    if call.contiguous_out:
        return call.q.new_empty(*call.q.shape[:-1], call.v.shape[-1])
    return _empty_rows_like(call.q, call.v.shape[-1])


def _row_shape(call: AttentionCall) -> tuple[int, ...]:
    shape = call.q.shape
    return (shape[0], shape[1], shape[2]) if call.query_offsets is None else (shape[1], shape[0])


def _stats_shape(call: AttentionCall) -> tuple[int, ...]:
    return (3 if call.with_lse else 2, *_row_shape(call))


class _AttentionKernel(Kernel):
    def adopt(self, call: AttentionCall) -> AttentionCall:
        table = call.block_table
        if call.q.dim() == call.k.dim() == 4 and (table is None or table.dim() == 2):
            return call._replace(max_queries=call.q.shape[2], max_keys=key_capacity(call.k, table))
        return call

    def fill(self, backend: str, call: AttentionCall, *rest: Any) -> Any:
        if not (
            call.sinks is call.query_offsets is call.alibi_slopes is None
            and call.key_lengths is call.block_table is None
        ):
            check_indices(call)
            for name in _FLAT:
                if (x := getattr(call, name)) is not None and not x.is_contiguous():
                    call = call._replace(**{name: x.contiguous()})
        return Kernel.fill(self, backend, call, *rest)

    def flops(self, call: AttentionCall) -> int:
        """As for the unfused formula: hidden scores count, and recomputed ones do not."""
        rows = call.q.numel() // max(call.q.shape[-1], 1)
        forward = 2 * rows * self.adopt(call).max_keys * (call.q.shape[-1] + call.v.shape[-1])
        return forward if isinstance(self, Op) else 2 * forward


class _Backward(_AttentionKernel):
    name = "attention_backward"

    def check(self, call: AttentionCall, *extras: Any) -> None:
        check_call(call)
        if call.block_table is not None:
            raise ArgumentError("the backward kernel takes no block_table")
        given, q = AttentionBackwardInputs(*extras), call.q
        out_shape = (*q.shape[:-1], call.v.shape[-1])
        check_exactly("out", given.out, out_shape, q.dtype, "q", q)
        check_exactly("d_out", given.d_out, out_shape, q.dtype, "q", q)
        check_exactly("stats", given.stats, _stats_shape(call), torch.float32, "q", q)
        check_exactly("d_lse", given.d_lse, _row_shape(call), torch.float32, "q", q)

    def allocate(self, call: AttentionCall, *extras: Any) -> tuple:
        _, stats, _, _, bias_gradient = extras
        wanted = bias_gradient and call.bias is not None
        d_bias = stats.new_zeros(call.bias.shape) if wanted else None  # type: ignore[union-attr]
        d_q, d_k, d_v = [_empty_rows_like(x, x.shape[-1]) for x in (call.q, call.k, call.v)]
        if call.key_lengths is not None:  # no kernel reaches the unused keys
            d_k, d_v = d_k.zero_(), d_v.zero_()
        return d_q, d_k, d_v, d_bias, stats.new_empty(*_row_shape(call))

    def fill(self, backend: str, call: AttentionCall, *rest: Any) -> None:
        out, stats, d_out, d_lse, *others = rest
        d_lse = None if d_lse is None else d_lse.contiguous()
        super().fill(backend, call, out, stats.contiguous(), d_out, d_lse, *others)


class _Attention(_AttentionKernel, Op):
    name, formula, differentiable = "attention_forward", "attention", 6

    def check(self, call: AttentionCall, *extras: Any) -> None:
        check_call(call)

    def allocate(self, call: AttentionCall, *extras: Any) -> tuple[Tensor, Tensor]:
        return _empty_output(call), call.q.new_empty(*_stats_shape(call), dtype=torch.float32)

    def allocate_lean(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        return self.allocate(call) if call.with_lse else (_empty_output(call), None)

    def compose(self, backend: str, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        eager = type(call.q) in PLAIN_TENSORS and not (
            torch.compiler.is_compiling() or portable_trace() or under_transform()
        )
        if eager:
            check_indices(call)
        out, stats = super().compose(backend, call)
        if eager and backend == "torch" and out.requires_grad:
            out = _TwiceDifferentiable.apply(*call[: self.differentiable], call, out)
        return out, stats

    def remember(self, ctx: Any, call: AttentionCall, outputs: tuple[Tensor, Tensor]) -> None:
        save_call(ctx, call, *outputs)

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        (d_out, d_stats), (call, out, stats) = d_outputs, saved_call(ctx)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        d_lse = d_stats[LSE_PLANE] if d_stats is not None and call.with_lse else None
        wanted = ctx.needs_input_grad[: self.differentiable]
        if needs_plain_backward(d_out, d_lse):
            return _through_reference(call, wanted, d_out, d_lse)

        *_, bias_wanted, sinks_wanted = wanted
        extras = AttentionBackwardInputs(out, stats, d_out, d_lse, bias_wanted)
        d_q, d_k, d_v, d_bias, delta = _BACKWARD.on(
            ctx.backend, reference.without_pages(call), extras
        )
        if call.block_table is not None:
            d_k, d_v = (_onto_pages(*x, call.block_table) for x in ((d_k, call.k), (d_v, call.v)))
        d_sinks = None
        if sinks_wanted:
            # A sink is a key whose value is zero, so its logit's gradient is -weight * delta.
            logits = call.sinks[:, None].expand_as(delta)
            weights = torch.exp(logits - stats[LSE_PLANE]).masked_fill(logits == -torch.inf, 0)
            d_sinks = -(weights * delta).sum((0, 2) if delta.dim() == 3 else 1)
        return d_q, d_k, d_v, None, d_bias, d_sinks


def _onto_pages(gradient: Tensor, pages: Tensor, table: Tensor) -> Tensor:
    """Rows may share a page, so the sum is taken in fp32."""
    blocks = gradient.unflatten(2, (table.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    total = torch.zeros_like(pages, dtype=torch.float32)
    return total.index_add_(0, table.flatten().clamp(0, len(pages) - 1), blocks.float())


def _through_reference(
    call: AttentionCall, wanted: tuple[bool, ...], d_out: Tensor, d_lse: Tensor | None
) -> tuple:
    d_outputs = (d_out,) if d_lse is None else (d_out, d_lse[None])
    return pull_back(lambda x: reference.attention(x)[: len(d_outputs)], call, wanted, d_outputs)


class _TwiceDifferentiable(torch.autograd.Function):
    """torch's fused attention has no second derivative, so the reference steps in for that."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call, out = arguments[-2:]
        save_call(ctx, call)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        wanted = ctx.needs_input_grad[:-2]
        if not needs_plain_backward(d_out):
            return *[None] * (len(wanted) + 1), d_out
        return *_through_reference(saved_call(ctx)[0], wanted, d_out, None), None, None


_BACKWARD = _Backward()
ATTENTION = _Attention()
