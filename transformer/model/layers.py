"""The blocks of the paper's section 3. Tensors are (tokens, width) or (tokens, heads, size)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.kernels.functional.replay import on_cpu_kernels
from fusedformer.kernels.ops.packed_linear import PackedWeight
from fusedformer.transformer.config import TransformerConfig

# attend(q, k, v) knows which tokens see which: a packed batch, or a cache while decoding.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# A block's input, and what its output is added to. They differ only under pre-norm.
Stream = tuple[Tensor, Tensor]


def sinusoids(length: int, width: int, like: Tensor) -> Tensor:
    """Section 3.5: sines in the even columns and cosines in the odd."""
    exact = torch.promote_types(like.dtype, torch.float32)
    rates = 10000 ** (-torch.arange(0, width, 2, device=like.device, dtype=exact) / width)
    angles = torch.arange(length, device=like.device, dtype=exact)[:, None] * rates
    table = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
    return table[:, :width].to(like.dtype).contiguous()


def dropout(x: Tensor, p: float) -> Tensor:
    """torch's dropout draws 64 bits per element on one CPU thread. This one draws 16."""
    if not (x.is_cpu and p):
        return nn.functional.dropout(x, p)
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    return x * (draws >= min(round(p * 2**16) - 2**15, 2**15 - 1)).to(x.dtype).div_(1 - p)


class Linear(ff.Linear):
    packed: PackedWeight | None = None  # see `Transformer.for_inference`

    def forward(self, input: Tensor, *, relu: bool = False) -> Tensor:
        if self.packed and on_cpu_kernels(input):
            return self.packed(input, relu)
        return super().forward(input, relu=relu)


class Projection(Linear):
    """Several projections to heads, in one matrix product."""

    def __init__(self, config: TransformerConfig, *sizes: int) -> None:
        super().__init__(config.d_model, config.heads * sum(sizes))
        self.heads, self.sizes = config.heads, sizes
        self.widths = [config.heads * size for size in sizes]

    def split(self, x: Tensor) -> list[Tensor]:
        joined = self(x)
        parts = joined.split_with_sizes(self.widths, -1) if len(self.widths) > 1 else [joined]
        return [part.view(-1, self.heads, n) for part, n in zip(parts, self.sizes, strict=True)]


class SelfAttention(nn.Module):
    """Section 3.2.2."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.qkv = Projection(config, config.key_size, config.key_size, config.value_size)
        self.output = Linear(config.heads * config.value_size, config.d_model)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        return self.output(attend(*self.qkv.split(x)).flatten(1))


class CrossAttention(nn.Module):
    """Section 3.2.3. `kv` is applied to the encoder's output once, by the caller."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.q = Projection(config, config.key_size)
        self.kv = Projection(config, config.key_size, config.value_size)
        self.output = Linear(config.heads * config.value_size, config.d_model)

    def forward(self, x: Tensor, memory: list[Tensor], attend: Attend) -> Tensor:
        return self.output(attend(*self.q.split(x), *memory).flatten(1))


class FeedForward(nn.Module):
    """Section 3.3."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.inner = Linear(config.d_model, config.d_ff)
        self.output = Linear(config.d_ff, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.inner(x, relu=True))


class AddNorm(nn.Module):
    """Sections 3.1 and 5.4: dropout, the residual sum and layer norm, in one kernel.

    Under pre-norm the sum goes on unnormalised, and this norm is the next block's.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.d_model))
        self.bias = nn.Parameter(torch.zeros(config.d_model))
        self.dropout, self.pre_norm = config.dropout, config.norm == "pre"

    def forward(self, branch: Tensor, residual: Tensor) -> Stream:
        inputs = (branch, residual, self.weight, self.bias)
        dropout_p = self.dropout if self.training else 0.0
        if self.pre_norm:
            return ff.add_layer_norm(*inputs, dropout_p=dropout_p, return_sum=True)
        out = ff.add_layer_norm(*inputs, dropout_p=dropout_p)
        return out, out


class EncoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention, self.attention_norm = SelfAttention(config), AddNorm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), AddNorm(config)

    def forward(self, stream: Stream, attend: Attend) -> Stream:
        x, residual = self.attention_norm(self.attention(stream[0], attend), stream[1])
        return self.feed_forward_norm(self.feed_forward(x), residual)


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention, self.attention_norm = SelfAttention(config), AddNorm(config)
        self.cross, self.cross_norm = CrossAttention(config), AddNorm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), AddNorm(config)

    def forward(
        self, stream: Stream, attend: Attend, memory: list[Tensor], attend_source: Attend
    ) -> Stream:
        x, residual = self.attention_norm(self.attention(stream[0], attend), stream[1])
        x, residual = self.cross_norm(self.cross(x, memory, attend_source), residual)
        return self.feed_forward_norm(self.feed_forward(x), residual)
