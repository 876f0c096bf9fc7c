"""Puts the kernels into models that were written for torch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.integrations import nested
from fusedformer.integrations.modules import LayerNorm, Linear, MultiheadAttention
from fusedformer.kernels.functional.layer_norm import add_layer_norm
from fusedformer.kernels.functional.linear import linear

Model = TypeVar("Model", bound=nn.Module)


def _observed(module: nn.Module) -> bool:
    """Whether hooks, or a wrapper around `forward`, expect this module to be called."""
    return bool(
        "forward" in vars(module)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    )


def _residual(
    x: Tensor, block: Callable[[Tensor], Tensor], dropout: Any, norm: Any, norm_first: bool
) -> Tensor:
    if norm_first:
        return x + dropout(block(norm(x)))
    branch = block(x)
    if (
        type(norm) is not LayerNorm
        or type(dropout) is not nn.Dropout
        or len(norm.normalized_shape) > 1
        or _observed(norm)
        or _observed(dropout)
        or x.layout == torch.jagged
    ):
        return norm(x + dropout(branch))
    rows = (nested.rows_of(branch), nested.rows_of(x)) if x.is_nested else (branch, x)
    dropout_p = dropout.p if dropout.training else 0.0
    out = add_layer_norm(*rows, norm.weight, norm.bias, norm.eps, dropout_p=dropout_p)
    return nested.nested_like(out, x) if x.is_nested else out


def _attention_block(
    module: nn.Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Callable[[Tensor], Tensor]:
    def block(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return module(
            x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False,
            is_causal=is_causal,
        )[0]  # fmt: skip

    return block


def _feed_forward_block(layer: Any) -> Callable[[Tensor], Tensor]:
    first, second = layer.linear1, layer.linear2

    def block(x: Tensor) -> Tensor:
        plain = all(type(m) in (nn.Linear, Linear) and not _observed(m) for m in (first, second))
        if not plain or x.layout == torch.jagged:
            return second(layer.dropout(layer.activation(first(x))))
        relu = layer.activation is F.relu
        inner = linear(nested.rows_of(x) if x.is_nested else x, first.weight, first.bias, relu=relu)
        inner = layer.dropout(inner if relu else layer.activation(inner))
        out = linear(inner, second.weight, second.bias)
        return nested.nested_like(out, x) if x.is_nested else out

    return block


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Always calls `self_attn`, which torch's fast path skips, and fuses each post-norm."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attend = _attention_block(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = _residual(src, attend, self.dropout1, self.norm1, self.norm_first)
        return _residual(x, _feed_forward_block(self), self.dropout2, self.norm2, self.norm_first)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """Fuses each post-norm."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        attend = _attention_block(
            self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        cross = _attention_block(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = _residual(tgt, attend, self.dropout1, self.norm1, self.norm_first)
        x = _residual(x, cross, self.dropout2, self.norm2, self.norm_first)
        return _residual(x, _feed_forward_block(self), self.dropout3, self.norm3, self.norm_first)


class TransformerEncoder(nn.TransformerEncoder):
    """In eval torch drops every key whose padding mask is nonzero, which is right only for bool."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if (
            mask is not None
            or src_key_padding_mask is None
            or src_key_padding_mask.dtype == torch.bool
        ):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        for layer in self.layers:
            src = layer(
                src,
                src_mask=None,
                src_key_padding_mask=src_key_padding_mask,
                is_causal=bool(is_causal),
            )
        return src if self.norm is None else self.norm(src)


_REPLACEMENTS: dict[type, type] = {
    ours.__bases__[0]: ours
    for ours in (
        LayerNorm,
        MultiheadAttention,
        TransformerEncoder,
        TransformerEncoderLayer,
        TransformerDecoderLayer,
    )
}


def patch(model: Model, *, all_linear: bool = False) -> Model:
    """Moves a model's torch.nn attention, layer norm and Transformer layers onto the kernels.

    Each module only changes its class, so parameters, hooks, optimisers and state dicts stay valid.
    Subclasses keep their own `forward`. With `all_linear`, every `nn.Linear` changes class too,
    which hides it from tools that match exact types, such as torch's quantisation.
    Returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    replacements = _REPLACEMENTS | ({nn.Linear: Linear} if all_linear else {})
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
        # These flags keep a subclass off torch's fast paths, which bypass `self_attn`.
        if (
            isinstance(module, nn.TransformerEncoderLayer)
            and type(module) is not TransformerEncoderLayer
        ):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and type(module) is not TransformerEncoder:
            module.use_nested_tensor = False
    return model
