"""From parallel text to a run folder."""

from fusedformer.transformer.training.trainer import Outcome, train

__all__ = ["Outcome", "train"]
