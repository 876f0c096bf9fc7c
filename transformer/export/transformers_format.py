"""Folders for `AutoModelForSeq2SeqLM` and `AutoTokenizer`, as architectures that they ship."""

from typing import Any

import safetensors.torch
import torch

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.export.blocks import blocks, check_heads, position_count
from fusedformer.transformer.files import json_bytes
from fusedformer.transformer.model.layers import sinusoids
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN
from fusedformer.transformer.model.transformer import Transformer

# By norm and positions. All three name their weights alike.
_ARCHITECTURES = {
    ("post", "sinusoidal"): ("marian", "MarianMTModel"),
    ("pre", "sinusoidal"): ("pegasus", "PegasusForConditionalGeneration"),
    ("pre", "learned"): ("blenderbot", "BlenderbotForConditionalGeneration"),
}
# For each kind of block: its norm's name, and the names that each of its linears is cut into.
_NAMES = {
    "attention": ("self_attn_layer_norm", "self_attn.", ["q_proj k_proj v_proj", "out_proj"]),
    "cross": ("encoder_attn_layer_norm", "encoder_attn.", ["q_proj", "k_proj v_proj", "out_proj"]),
    "feed_forward": ("final_layer_norm", "", ["fc1", "fc2"]),
}
# The begin token also pads, since no sentence holds it.
_TOKEN_IDS = {
    "bos_token_id": BEGIN,
    "decoder_start_token_id": BEGIN,
    "pad_token_id": BEGIN,
    "eos_token_id": END,
    "forced_eos_token_id": None,
}


def _weights(model: Transformer) -> dict[str, torch.Tensor]:
    config = model.config
    # These architectures put all sines before all cosines, and Marian computes them on loading.
    # So the model's width is reordered to suit, in every tensor that reads or writes it.
    order = torch.cat([torch.arange(first, config.d_model, 2) for first in (0, 1)])
    positions: torch.Tensor | None = model.learned_positions
    if positions is None:
        positions = sinusoids(position_count(config), config.d_model, model.embedding)
    weights = {"shared.weight": model.embedding[:, order]}

    def put_output(name: str, module: Any) -> None:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = (
            module.weight[order],
            module.bias[order],
        )

    for side in ("encoder", "decoder"):
        weights[f"{side}.embed_positions.weight"] = positions[:, order]
        found, last_norm = blocks(model, side)
        if last_norm:
            put_output(f"{side}.layer_norm", last_norm)
        for block in found:
            layer = f"{side}.layers.{block.layer}."
            norm, prefix, names = _NAMES[block.kind]
            put_output(layer + norm, block.norm)
            put_output(layer + prefix + names[-1], block.linears[-1])
            for linear, joined in zip(block.linears[:-1], names[:-1], strict=True):
                parts = joined.split()
                for kind, x in (("weight", linear.weight[:, order]), ("bias", linear.bias)):
                    for part, rows in zip(parts, x.chunk(len(parts)), strict=True):
                        weights[f"{layer}{prefix}{part}.{kind}"] = rows
    return {f"model.{name}": x.detach().to("cpu", copy=True) for name, x in weights.items()}


def model_files(model: Transformer) -> dict[str, bytes]:
    own = model.config
    check_heads(own, "transformers")
    if (own.norm, own.positions) not in _ARCHITECTURES:
        raise InputError("transformers cannot hold positions = learned together with norm = post")
    model_type, architecture = _ARCHITECTURES[own.norm, own.positions]
    sizes = {"layers": own.layers, "attention_heads": own.heads, "ffn_dim": own.d_ff}
    config = {
        "model_type": model_type,
        "architectures": [architecture],
        "tokenizer_class": "MarianTokenizer",
        "vocab_size": own.vocab_size,
        "d_model": own.d_model,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        "max_position_embeddings": position_count(own),
        "activation_function": "relu",
        "scale_embedding": True,
        "dropout": own.dropout,
        "attention_dropout": own.attention_dropout,
    }
    generation = {
        "max_length": min(own.max_length + 50, position_count(own)),
        "suppress_tokens": [UNKNOWN, BEGIN],
        "begin_suppress_tokens": [END],
    }
    weights = _weights(model) | {"final_logits_bias": torch.zeros(1, own.vocab_size)}
    return {
        "model.safetensors": safetensors.torch.save(weights, {"format": "pt"}),
        "config.json": json_bytes(config | _TOKEN_IDS),
        "generation_config.json": json_bytes(generation | _TOKEN_IDS),
    }


def tokenizer_files(tokenizer: Tokenizer, config: TransformerConfig) -> dict[str, bytes]:
    """Marian's tokenizer runs SentencePiece itself, so it cuts text exactly as training did."""
    pieces = tokenizer.pieces(list(range(len(tokenizer))))
    settings = {
        "tokenizer_class": "MarianTokenizer",
        "unk_token": pieces[UNKNOWN],
        "pad_token": pieces[BEGIN],
        "eos_token": pieces[END],
        "model_max_length": config.max_length,
        "split_special_tokens": True,  # "</s>" in a sentence is text
        "clean_up_tokenization_spaces": False,
    }
    return {
        "source.spm": tokenizer.serialised,
        "target.spm": tokenizer.serialised,
        "vocab.json": json_bytes({piece: token for token, piece in enumerate(pieces)}),
        "tokenizer_config.json": json_bytes(settings),
    }
