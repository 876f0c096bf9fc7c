"""Untrained Transformers and sentences for them."""

import torch

from fusedformer.transformer import Transformer, TransformerConfig
from fusedformer.transformer.model.special_tokens import END

VARIATIONS = [{}, {"norm": "pre"}, {"positions": "learned"}, {"heads": 3, "d_k": 5, "d_v": 12}]


def small_model(vocab_size=40, **changes):
    sizes = {"layers": 2, "d_model": 32, "d_ff": 48, "heads": 4, "dropout": 0.0}
    model = Transformer(TransformerConfig(vocab_size, **sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def sentences(*lengths, vocab_size=40):
    return [
        [*torch.randint(END + 1, vocab_size, (length - 1,)).tolist(), END] for length in lengths
    ]
