"""Hugging Face architectures with random weights and tokens, for a GPU that has no network."""

from typing import Any

import torch

from fusedformer.benchmarks.pretrained import Loaded
from fusedformer.benchmarks.timing import Session

# The Auto class, the model's type, and how it differs from that type's defaults.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "BERT-base": ("AutoModelForSequenceClassification", "bert", {}),
    "Llama-1B": (
        "AutoModelForCausalLM",
        "llama",
        {"vocab_size": 128256, "tie_word_embeddings": True, "num_hidden_layers": 16}
        | {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8},
    ),
}


def load(name: str, batch: int, length: int, labelled: bool, session: Session) -> Loaded:
    """In fp32. The rows' lengths are spread evenly from `length` down to a quarter of it."""
    import transformers  # it is slow to import

    transformers.logging.set_verbosity_error()
    auto, kind, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **changes)
    with session.device:
        model = getattr(transformers, auto).from_config(config).eval()
        tokens = torch.randint(3, config.vocab_size, (batch, length))
        real = torch.arange(length) < torch.linspace(length, length / 4, batch)[:, None]
    inputs = {"input_ids": tokens} | ({"attention_mask": real.long()} if batch > 1 else {})
    if labelled:
        inputs["labels"] = tokens.where(real, -100) if model.can_generate() else tokens[:, 0] % 2
    return model, inputs
