"""Loss and BLEU on held-out text."""

from itertools import islice

import numpy as np
import torch

from fusedformer.transformer.data.batches import Batch, in_pieces
from fusedformer.transformer.data.corpus import Corpus
from fusedformer.transformer.data.text import ParallelText
from fusedformer.transformer.decoding.translator import Translator

# Decoding is slow, and this many sentences settle BLEU well enough.
_MOST_TRANSLATED = 3000


@torch.inference_mode()
def validate(
    translator: Translator, corpus: Corpus, text: ParallelText, tokens: int
) -> dict[str, float]:
    """The loss has no label smoothing, and the translations are greedy."""
    from sacrebleu.metrics import BLEU

    model, total, count = translator.model, 0.0, 0
    for pairs in in_pieces(corpus, np.arange(len(corpus)), tokens):
        batch = Batch.of(corpus, pairs, model.embedding.device)
        total += float(model.loss(*batch))
        count += len(batch.labels)
    sources, references = zip(*islice(text.pairs(), _MOST_TRANSLATED), strict=True)
    translations = translator.translate(sources, beam=1, batch_size=512)
    bleu = BLEU(force=True).corpus_score(translations, [references])
    return {"valid_loss": total / count, "valid_bleu": bleu.score}
