"""The Transformer of "Attention Is All You Need" (Vaswani et al. 2017), on packed batches."""

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.decoding.parser import Parser
from fusedformer.transformer.decoding.translator import Likelihood, Translation, Translator
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.transformer import AttentionWeights, Transformer

__all__ = [
    "AttentionWeights",
    "Likelihood",
    "Packed",
    "Parser",
    "Transformer",
    "TransformerConfig",
    "Translation",
    "Translator",
]
