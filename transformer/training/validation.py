"""Loss and BLEU on held-out text, and which weights are best by them."""

from copy import deepcopy

import numpy as np
import torch

from fusedformer.transformer.data.batches import Batch, in_pieces
from fusedformer.transformer.data.corpus import Corpus
from fusedformer.transformer.decoding.scoring import bleu
from fusedformer.transformer.decoding.translator import Translator
from fusedformer.transformer.storage.weights import Progress, WeightFiles, Weights

Scores = dict[str, float]
# Decoding is slow, and this many sentences settle BLEU well enough.
_MOST_TRANSLATED = 3000


def validate(files: WeightFiles, weights: Weights) -> Scores:
    """The loss has no label smoothing, and the translations are greedy."""
    model, tokenizer = deepcopy(files.model).eval(), files.run.read_tokenizer(files.config)
    model.load_state_dict(weights)
    corpus, total, count = Corpus(files.run.corpus("valid")), 0.0, 0
    everything = np.arange(len(corpus))
    with torch.inference_mode():
        for pairs in in_pieces(corpus, everything, files.config.recipe.micro_batch_tokens):
            batch = Batch.of(corpus, pairs, model.embedding.device)
            total += float(model.loss(*batch))
            count += len(batch.labels)
    sources, references = (
        [
            tokenizer.decode(x.tolist())
            for x in corpus.sentences(everything[:_MOST_TRANSLATED], side)
        ]
        for side in (0, 1)
    )
    translations = Translator(model, tokenizer).translate(sources, beam=1, batch_size=512)
    return {"valid_loss": total / count, "valid_bleu": bleu(translations, [references]).value}


def compare_with_best(progress: Progress, scores: Scores, scheduled: bool) -> None:
    """A validation that only happens because the run stops here must not steer what follows."""
    score, loss = scores["valid_bleu"], scores["valid_loss"]
    progress.validated_step = progress.step
    progress.behind_best = (score, -loss) <= (progress.best_bleu, -progress.best_loss)
    if scheduled:
        if not progress.behind_best:
            progress.best_step = progress.step
        gained = score > progress.best_bleu or loss < progress.best_loss
        progress.stale_validations = 0 if gained else progress.stale_validations + 1
        progress.best_bleu = max(score, progress.best_bleu)
        progress.best_loss = min(loss, progress.best_loss)


def score_again(files: WeightFiles, progress: Progress, latest: Weights, best: Weights) -> None:
    """Scores on other text cannot be compared, so the best weights defend their place anew."""
    scores = validate(files, best)
    progress.best_bleu, progress.best_loss = scores["valid_bleu"], scores["valid_loss"]
    if progress.best_step != progress.step:
        compare_with_best(progress, validate(files, latest), scheduled=False)
    # Release 0.1 noted no digest, and its validation text could not change.
    if progress.valid_sha256:
        progress.stale_validations = 0
