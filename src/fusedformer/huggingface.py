"""Call `register()`, then load a model with `attn_implementation="fusedformer"`."""

from fusedformer.integrations.huggingface import register

__all__ = ["register"]
