"""Folders for `ctranslate2.Translator`: revision 7 of its TransformerSpec, in binary version 6."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.export.blocks import blocks, check_heads, position_count
from fusedformer.transformer.files import json_bytes
from fusedformer.transformer.model.layers import sinusoids
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN
from fusedformer.transformer.model.transformer import Transformer

_BINARY_VERSION, _SPEC, _REVISION = 6, "TransformerSpec", 7
_TYPE_IDS = {"float32": 0, "int8": 1, "int16": 2}
_BLOCK_NAMES = {"attention": "self_attention", "cross": "attention", "feed_forward": "ffn"}
_RELU = 0
# The one embedding matrix is stored once.
_EMBEDDING = "decoder/embeddings/weight"
_ALIASES = ("encoder/embeddings_0/weight", "decoder/projection/weight")


def _variables(model: Transformer) -> dict[str, Any]:
    config = model.config
    positions: torch.Tensor | None = model.learned_positions
    if positions is None:
        positions = sinusoids(position_count(config), config.d_model, model.embedding)
    # Our search never chooses these two. The bias is finite in 16 bits.
    unwanted = torch.zeros(config.vocab_size).index_fill(0, torch.tensor([UNKNOWN, BEGIN]), -1e4)
    variables: dict[str, Any] = {_EMBEDDING: model.embedding, "decoder/projection/bias": unwanted}

    def put(scope: str, module: Any, weight: str, bias: str) -> None:
        variables[f"{scope}/{weight}"], variables[f"{scope}/{bias}"] = module.weight, module.bias

    for side in ("encoder", "decoder"):
        variables |= {
            f"{side}/num_heads": np.int16(config.heads),
            f"{side}/pre_norm": np.int8(config.norm == "pre"),
            f"{side}/activation": np.int8(_RELU),
            f"{side}/scale_embeddings": np.int8(True),
            f"{side}/position_encodings/encodings": positions,
        }
        found, last_norm = blocks(model, side)
        if last_norm:
            put(f"{side}/layer_norm", last_norm, "gamma", "beta")
        for block in found:
            scope = f"{side}/layer_{block.layer}/{_BLOCK_NAMES[block.kind]}"
            put(f"{scope}/layer_norm", block.norm, "gamma", "beta")
            for index, linear in enumerate(block.linears):
                put(f"{scope}/linear_{index}", linear, "weight", "bias")
    return variables


def _string(text: str) -> bytes:
    return struct.pack("<H", len(text) + 1) + text.encode() + b"\0"


def model_files(model: Transformer) -> dict[str, bytes]:
    check_heads(model.config, "ctranslate2")
    variables = _variables(model)
    parts = [struct.pack("<I", _BINARY_VERSION), _string(_SPEC)]
    parts.append(struct.pack("<II", _REVISION, len(variables)))
    for name, value in variables.items():
        x = torch.as_tensor(value).numpy(force=True)
        header = struct.pack(f"<B{x.ndim}IBI", x.ndim, *x.shape, _TYPE_IDS[x.dtype.name], x.nbytes)
        parts += [_string(name), header, x.tobytes()]
    parts.append(struct.pack("<I", len(_ALIASES)))
    parts += [_string(alias) + _string(_EMBEDDING) for alias in _ALIASES]
    return {"model.bin": b"".join(parts)}


def vocabulary_files(pieces: Sequence[str]) -> dict[str, bytes]:
    config = {
        "unk_token": pieces[UNKNOWN],
        "bos_token": pieces[BEGIN],
        "eos_token": pieces[END],
        "decoder_start_token": pieces[BEGIN],
        "add_source_bos": False,
        "add_source_eos": True,
        "layer_norm_epsilon": 1e-5,
    }
    return {"config.json": json_bytes(config), "shared_vocabulary.json": json_bytes(pieces)}


def tokenizer_files(tokenizer: Tokenizer, config: TransformerConfig) -> dict[str, bytes]:
    pieces = tokenizer.pieces(list(range(config.vocab_size)))
    return vocabulary_files(pieces) | {"tokenizer.model": tokenizer.serialised}
