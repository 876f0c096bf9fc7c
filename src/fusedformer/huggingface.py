"""Call `register()`, then load a model with `attn_implementation="fusedformer"`."""

from fusedformer.integrations.huggingface import NAME, attention_forward, register

__all__ = ["NAME", "attention_forward", "register"]
