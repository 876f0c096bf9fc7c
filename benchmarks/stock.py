"""The same model from torch.nn's own layers, on padded batches."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.transformer import Transformer
from fusedformer.transformer.model.layers import sinusoids

_RENAMED = {
    r"attention\.qkv\.": "self_attn.in_proj_",
    r"attention\.output": "self_attn.out_proj",
    r"cross\.q\.": "multihead_attn.in_proj_",
    r"cross\.output": "multihead_attn.out_proj",
    r"feed_forward\.inner": "linear1",
    r"feed_forward\.output": "linear2",
    r"^(\w+coder)\.": r"\1.layers.",
    "attention_norm": "norm1",
    "cross_norm": "norm2",
    r"^(encoder.*)feed_forward_norm": r"\1norm2",
    "feed_forward_norm": "norm3",
}


def in_torch_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A post-norm model's weights, or their gradients, as `StockTransformer` holds them."""
    renamed = {}
    for name, x in tensors.items():
        if "cross.kv." in name:
            continue
        if "cross.q." in name:
            x = torch.cat((x, tensors[name.replace(".q.", ".kv.")]))
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = x
    return renamed


class StockTransformer(nn.Module):
    """Masks are True at padding."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.config = config = model.config
        sizes = (config.d_model, config.heads, config.d_ff, config.dropout)
        self.embedding = nn.Parameter(torch.empty_like(model.embedding))
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(*sizes, batch_first=True), config.layers
        )
        self.decoder = nn.TransformerDecoder(
            nn.TransformerDecoderLayer(*sizes, batch_first=True), config.layers
        )
        # torch also drops attention weights and inner activations, which the paper does not.
        for layer in (*self.encoder.layers, *self.decoder.layers):
            layer.dropout.p = 0.0
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = config.attention_dropout
        self.to(model.embedding).load_state_dict(in_torch_names(model.state_dict()))

    def embed(self, tokens: Tensor) -> Tensor:
        width = self.config.d_model
        x = F.embedding(tokens, self.embedding) * width**0.5 + sinusoids(
            tokens.shape[1], width, self.embedding
        )
        return F.dropout(x, self.config.dropout, self.training)

    def encode(self, source: Tensor, padding: Tensor) -> Tensor:
        return self.encoder(self.embed(source), src_key_padding_mask=padding)

    def decode(self, target: Tensor, memory: Tensor, padding: Tensor) -> Tensor:
        """Causality already hides the target's padding from its real tokens."""
        causal = nn.Transformer.generate_square_subsequent_mask(
            target.shape[1], target.device, memory.dtype
        )
        return self.decoder(
            self.embed(target), memory, causal, memory_key_padding_mask=padding, tgt_is_causal=True
        )

    def forward(self, source: Tensor, padding: Tensor, target: Tensor) -> Tensor:
        return F.linear(self.decode(target, self.encode(source, padding), padding), self.embedding)

    def compile_layers(self) -> None:
        layer: Any
        for layer in (*self.encoder.layers, *self.decoder.layers):
            layer.compile(dynamic=False)
