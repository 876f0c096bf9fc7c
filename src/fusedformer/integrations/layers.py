"""torch.nn's Transformer layers on the kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.integrations import parts
from fusedformer.integrations.modules import MultiheadAttention, needs_torch, prefers_torch
from fusedformer.integrations.packing import Packing
from fusedformer.integrations.variants import being_traced, observed, overridden, own_methods
from fusedformer.kernels.functional.linear import linear

Block = Callable[[Tensor], Tensor]
_ENCODER_LAYER = own_methods(nn.TransformerEncoderLayer, "forward", "_sa_block", "_ff_block")
_DECODER_LAYER = own_methods(
    nn.TransformerDecoderLayer, "forward", "_sa_block", "_mha_block", "_ff_block"
)
_ENCODER = own_methods(nn.TransformerEncoder, "forward")


def _residuals(x: Tensor, norm_first: bool, *steps: tuple[Block, Any, Any]) -> Tensor:
    """Each step is a block, its dropout and its norm."""
    if not norm_first:
        for block, dropout, norm in steps:
            x = parts.post_norm(block(x), x, dropout, norm)
        return x
    normalised = steps[0][2](x)
    for index, (block, dropout, _) in enumerate(steps[:-1]):
        normalised, x = parts.pre_norm(block(normalised), x, dropout, steps[index + 1][2])
    block, dropout, _ = steps[-1]
    return x + dropout(block(normalised))


def _attention_block(
    module: nn.Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Block:
    def block(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return module(
            x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False,
            is_causal=is_causal,
        )[0]  # fmt: skip

    return block


def _feed_forward_block(layer: Any) -> Block:
    def block(x: Tensor) -> Tensor:
        first, second = parts.projection(layer.linear1), parts.projection(layer.linear2)
        activation = parts.activation(layer.activation)
        if first and activation:
            x = linear(x, *first, activation=activation)
        else:
            x = layer.activation(layer.linear1(x))
        x = layer.dropout(x)
        return linear(x, *second) if second else layer.linear2(x)

    return block


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Calls `self_attn`, which torch's fast path skips, and fuses residuals with norms."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if prefers_torch(self, src) or overridden(self, nn.TransformerEncoderLayer, _ENCODER_LAYER):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        attend = _attention_block(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._around(attend, src)

    def _around(self, attend: Block, x: Tensor) -> Tensor:
        return _residuals(
            x,
            self.norm_first,
            (attend, self.dropout1, self.norm1),
            (_feed_forward_block(self), self.dropout2, self.norm2),
        )


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """Fuses residuals with norms."""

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
        if prefers_torch(self, tgt) or overridden(self, nn.TransformerDecoderLayer, _DECODER_LAYER):
            return super().forward(
                tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask,
                tgt_is_causal, memory_is_causal,
            )  # fmt: skip
        attend = _attention_block(
            self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        cross = _attention_block(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return _residuals(
            tgt,
            self.norm_first,
            (attend, self.dropout1, self.norm1),
            (cross, self.dropout2, self.norm2),
            (_feed_forward_block(self), self.dropout3, self.norm3),
        )


class TransformerEncoder(nn.TransformerEncoder):
    """Runs its layers on real tokens only: where torch does, and with `skip_padding` always."""

    skip_padding = False

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if padding is None or needs_torch(src) or overridden(self, nn.TransformerEncoder, _ENCODER):
            return super().forward(src, mask, padding, is_causal)
        if not self.skip_padding and prefers_torch(self, src):
            return super().forward(src, mask, padding, is_causal)
        real = self._real_tokens(src, mask, padding)
        if real is None and mask is not None:
            return super().forward(src, mask, padding, is_causal)

        if real is not None and _is_causal_or_none(mask) and all(map(_is_row_wise, self.layers)):
            x = self._run_packed(src, Packing(real), causal=mask is not None)
        else:
            x = src
            for layer in self.layers:
                x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
            x = x if real is None else self._clear_padding(x, real)
        if self.norm is None:
            return x
        x = self.norm(x)
        return self._clear_padding(x, real) if self.skip_padding and real is not None else x

    @property
    def _batch_first(self) -> bool:
        first: Any = self.layers[0]
        return first.self_attn.batch_first

    def _clear_padding(self, x: Tensor, real: Tensor) -> Tensor:
        return x.where((real if self._batch_first else real.T)[..., None], 0)

    def _real_tokens(self, src: Tensor, mask: Tensor | None, padding: Tensor) -> Tensor | None:
        """(batch, length), if padded positions are to come out as zeros."""
        if being_traced() or type(src) is not Tensor or src.dim() != 3 or src.is_meta:
            return None
        if padding.shape != (src.shape[:2] if self._batch_first else src.shape[1::-1]):
            return None
        if not self.skip_padding and not self._torch_skips_padding(src, mask):
            return None
        real = padding == 0
        # torch's own shortcut drops any key whose mask is nonzero, even if it is only lowered.
        if padding.dtype != torch.bool and not (real | padding.isneginf()).all():
            return None
        return real if self.skip_padding or (real[:, 1:] <= real[:, :-1]).all() else None

    def _torch_skips_padding(self, src: Tensor, mask: Tensor | None) -> bool:
        return (
            mask is None
            and getattr(self, "use_nested_tensor", False)
            and not self.layers[0].training
            and torch.backends.mha.get_fastpath_enabled()
            and not torch.is_autocast_enabled()
            and not (
                torch.is_grad_enabled()
                and any(x.requires_grad for x in (src, *self.layers[0].parameters()))
            )
        )

    def _run_packed(self, src: Tensor, packing: Packing, causal: bool) -> Tensor:
        x = packing.pack(src if self._batch_first else src.transpose(0, 1))
        layer: Any
        for layer in self.layers:
            x = layer._around(partial(layer.self_attn.attend_packed, packing, causal), x)
        x = packing.unpack(x)
        return x if self._batch_first else x.transpose(0, 1).contiguous()


def _is_causal_or_none(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    hidden = True if mask.dtype == torch.bool else -torch.inf
    square = mask.dim() == 2 and mask.shape[0] == mask.shape[1] and not mask.requires_grad
    return square and torch.equal(mask, torch.full_like(mask, hidden).triu(1))


def _is_row_wise(layer: Any) -> bool:
    """Whether only attention mixes this layer's tokens, and nobody looks at what lies between."""
    return (
        type(layer) is TransformerEncoderLayer
        and not observed(layer)
        and not overridden(layer, nn.TransformerEncoderLayer, _ENCODER_LAYER)
        and type(layer.self_attn) is MultiheadAttention
        and layer.self_attn.takes_packed_rows()
        and parts.activation(layer.activation) is not None
        and all(map(parts.projection, (layer.linear1, layer.linear2)))
        and all(map(parts.norm, (layer.norm1, layer.norm2)))
        and all(
            parts.dropout(x) is not None for x in (layer.dropout, layer.dropout1, layer.dropout2)
        )
    )
