"""The Transformer of "Attention Is All You Need" (Vaswani et al. 2017), on packed batches."""

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.model import AttentionWeights, Transformer
from fusedformer.transformer.packing import Packed
from fusedformer.transformer.translator import Translation, Translator

__all__ = [
    "AttentionWeights",
    "Packed",
    "Transformer",
    "TransformerConfig",
    "Translation",
    "Translator",
]
