"""torch.nn's modules on the kernels. Only `forward` differs, so state dicts are the same."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.integrations.packing import Packing
from fusedformer.integrations.payoff import lacks_kernels, stock_is_faster
from fusedformer.integrations.variants import (
    observed,
    overridden,
    own_methods,
    weight_and_bias,
)
from fusedformer.kernels.backends.dispatch import portable_trace
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.functional.attention import attention, varlen_attention
from fusedformer.kernels.functional.layer_norm import layer_norm, rms_norm
from fusedformer.kernels.functional.linear import linear
from fusedformer.kernels.functional.sdpa import scaled_dot_product_attention
from fusedformer.kernels.functional.softmax import masked_softmax

_LAYER_NORM = own_methods(nn.LayerNorm, "forward")
_RMS_NORM = own_methods(nn.RMSNorm, "forward")
((_, _LINEAR),) = own_methods(nn.Linear, "forward")
_ATTENTION = own_methods(nn.MultiheadAttention, "forward")


def needs_torch(x: Tensor) -> bool:
    """Nested tensors, torch.fx's proxies and exporters get a module's stock `forward`."""
    return not isinstance(x, Tensor) or x.is_nested or lacks_kernels(x) or portable_trace()


def prefers_torch(module: nn.Module, x: Tensor) -> bool:
    """For a module that torch already runs in one call, or nearly."""
    return needs_torch(x) or stock_is_faster(module, x, fuses=False)


class LayerNorm(nn.LayerNorm):
    """A drop-in for `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        if prefers_torch(self, input) or overridden(self, nn.LayerNorm, _LAYER_NORM):
            return super().forward(input)
        return layer_norm(input, self.normalized_shape, *weight_and_bias(self), self.eps)


class RMSNorm(nn.RMSNorm):
    """A drop-in for `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        if prefers_torch(self, x) or overridden(self, nn.RMSNorm, _RMS_NORM):
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class Linear(nn.Linear):
    """A drop-in for `torch.nn.Linear`, followed by a ReLU on request."""

    def is_stock(self) -> bool:
        return nn.Linear.forward is _LINEAR

    def forward(self, input: Tensor, *, relu: bool = False) -> Tensor:
        if not isinstance(input, Tensor) or not self.is_stock():
            return super().forward(input).relu() if relu else super().forward(input)
        return linear(input, *weight_and_bias(self), relu=relu)


class MultiheadAttention(nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`. A query that sees no key gets zero weights."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if needs_torch(query) or overridden(self, nn.MultiheadAttention, _ATTENTION):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask,
                average_attn_weights, is_causal,
            )  # fmt: skip

        # torch's own check, for its own messages.
        batched = F._mha_shape_check(query, key, value, key_padding_mask, attn_mask, self.num_heads)  # type: ignore[attr-defined]
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise ArgumentError("Need attn_mask if specifying the is_causal hint.")
        # As in torch, the hint stands in for the mask only where nothing else needs it.
        is_causal = is_causal and key_padding_mask is None and not need_weights

        order = (0, 2, 1, 3) if self.batch_first or not batched else (1, 2, 0, 3)
        q, k, v = (
            (x if batched else x[None]).permute(order) for x in self._project(query, key, value)
        )
        masks = self._lower_masks(None if is_causal else attn_mask, key_padding_mask, q, k, batched)
        k, v = self._extend(k, self.bias_k), self._extend(v, self.bias_v)

        weights, dropout_p = None, self.dropout if self.training else 0.0
        if need_weights:
            # Scaled first, as in torch: a 16-bit product would overflow sooner.
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = masked_softmax(scores, _combine(*masks), dropout_p=dropout_p)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        elif is_causal:
            out = scaled_dot_product_attention(q, k, v, None, dropout_p, True)
        else:
            out = attention(q, k, v, mask=masks[0], bias=masks[1], dropout_p=dropout_p)
        out = out.permute([order.index(axis) for axis in range(4)]).flatten(2)
        out = linear(out, self.out_proj.weight, self.out_proj.bias)
        return (out, weights) if batched else (out[0], None if weights is None else weights[0])

    @property
    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + bool(self.add_zero_attn)

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """torch raises AssertionError for these."""
        if query.shape[-1] != self.embed_dim:
            raise AssertionError(
                f"was expecting embedding dimension of {self.embed_dim}, but got {query.shape[-1]}"
            )
        if key.shape[:-1] != value.shape[:-1]:
            raise AssertionError(f"key shape {key.shape} does not match value shape {value.shape}")

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Splits the last axis into heads. Inputs that are the same tensor share one product."""
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim

        def heads(x: Tensor, weight: Tensor, first: int, count: int) -> list[Tensor]:
            own = (
                bias
                if bias is None or count == 3
                else bias[first * width : (first + count) * width]
            )
            joined = linear(x, weight, own)
            if count == 1:
                return [joined.unflatten(-1, (self.num_heads, self.head_dim))]
            return list(joined.unflatten(-1, (count, self.num_heads, self.head_dim)).unbind(-3))

        if weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return heads(query, weight, 0, 3)
        elif key is value:
            for_query, for_both = weight.split([width, 2 * width])
            return heads(query, for_query, 0, 1) + heads(key, for_both, 1, 2)
        else:
            weights = weight.chunk(3)
        return [
            heads(x, weights[index], index, 1)[0] for index, x in enumerate((query, key, value))
        ]

    def _extend(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Appends the learned row of `add_bias_kv` and the zero row of `add_zero_attn`."""
        if learned is not None:
            row = learned.to(x.dtype).view(1, self.num_heads, 1, self.head_dim)
            x = torch.cat((x, row.expand(x.shape[0], -1, -1, -1)), 2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _lower_masks(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, batched: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """One mask that is True where visible, and one bias. torch.nn's True means hidden."""
        batch, heads, queries, keys = *q.shape[:3], k.shape[2]
        given = []
        shape: tuple[int, ...]
        if attn_mask is not None:
            shape = (queries, keys) if attn_mask.dim() == 2 else (batch * heads, queries, keys)
            if attn_mask.shape != shape:
                raise ArgumentError(
                    f"The shape of the {len(shape)}D attn_mask is {attn_mask.shape}, "
                    f"but should be {shape}."
                )
            given.append(attn_mask if len(shape) == 2 else attn_mask.unflatten(0, (batch, heads)))
        if padding is not None:
            shape = (batch, keys) if batched else (keys,)
            if padding.shape != shape:
                raise AssertionError(
                    f"key_padding_mask must have shape {shape}, not {padding.shape}"
                )
            given.append(padding[..., None, None, :])

        mask = bias = None
        for each in given:
            each = F.pad(each, (0, self._extra_keys)) if self._extra_keys else each
            if each.dtype == torch.bool:
                mask = ~each if mask is None else mask & ~each
            elif each.is_floating_point():
                bias = each if bias is None else bias + each
            else:
                raise AssertionError("only bool and floating types of masks are supported")
        return mask, bias

    def takes_packed_rows(self) -> bool:
        changed = observed(self) or overridden(self, nn.MultiheadAttention, _ATTENTION)
        return not changed and not self._extra_keys

    def attend_packed(self, packing: Packing, causal: bool, x: Tensor) -> Tensor:
        """Self-attention within each sequence of `x`, which is (1, tokens, width)."""
        rows = x.squeeze(0)
        q, k, v = self._project(rows, rows, rows)
        out = varlen_attention(
            q, k, v, packing.offsets, packing.offsets, packing.length, packing.length,
            causal=causal, dropout_p=self.dropout if self.training else 0.0,
        )  # fmt: skip
        return linear(out.flatten(1), self.out_proj.weight, self.out_proj.bias)[None]


def _combine(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf)
