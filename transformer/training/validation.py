"""Loss and BLEU on held-out text, and which weights and length penalty are best by them."""

from copy import deepcopy

import numpy as np
import torch

from fusedformer.transformer.config import PAPER_ALPHA
from fusedformer.transformer.data.batches import Batch, in_pieces
from fusedformer.transformer.data.corpus import Corpus
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.decoding.decoder import Hypothesis
from fusedformer.transformer.decoding.scoring import bleu
from fusedformer.transformer.decoding.search import Search, Searcher
from fusedformer.transformer.storage.weights import Progress, WeightFiles, Weights

Scores = dict[str, float]
# Decoding is slow, and this many sentences settle BLEU well enough.
_MOST_TRANSLATED = 3000
# Of equally good ones, the first is taken.
_ALPHAS = (PAPER_ALPHA, 1.0, 1.5, 2.0, 2.5, 0.0)


def validate(files: WeightFiles, weights: Weights) -> Scores:
    """The loss has no label smoothing, and BLEU is of greedy translations."""
    model, tokenizer = deepcopy(files.model).eval(), files.run.read_tokenizer(files.config)
    model.load_state_dict(weights)
    corpus, total, count = Corpus(files.run.corpus("valid")), 0.0, 0
    everything = np.arange(len(corpus))
    with torch.inference_mode():
        for pairs in in_pieces(corpus, everything, files.config.recipe.micro_batch_tokens):
            batch = Batch.of(corpus, pairs, model.embedding.device)
            total += float(model.loss(*batch))
            count += len(batch.labels)
    sources, targets = (
        [x.tolist() for x in corpus.sentences(everything[:_MOST_TRANSLATED], side)]
        for side in (0, 1)
    )
    references, searcher = list(map(tokenizer.decode, targets)), Searcher(model)

    def score(found: list[list[Hypothesis]], alpha: float) -> float:
        return bleu([_best_text(each, alpha, tokenizer) for each in found], [references]).value

    # One search serves every length penalty, which only has to rank its results again.
    beams = searcher(sources, Search(alpha=1.0, n_best=Search.beam))
    return {
        "valid_loss": total / count,
        "valid_bleu": score(searcher(sources, Search(beam=1, alpha=1.0, batch_size=512)), 1.0),
        "alpha": max(_ALPHAS, key=lambda alpha: score(beams, alpha)),
    }


def _best_text(found: list[Hypothesis], alpha: float, tokenizer: Tokenizer) -> str:
    """The scores are those of a search with an alpha of 1."""
    best = max(found, key=lambda x: x.score * ((6 + len(x.tokens)) / 6) ** (1 - alpha))
    return tokenizer.decode(best.tokens)


def compare_with_best(progress: Progress, scores: Scores, scheduled: bool) -> None:
    """A validation that only happens because the run stops here must not steer what follows."""
    score, loss = scores["valid_bleu"], scores["valid_loss"]
    progress.validated_step, progress.alpha = progress.step, scores["alpha"]
    progress.behind_best = (score, -loss) <= (progress.best_bleu, -progress.best_loss)
    if scheduled:
        if not progress.behind_best:
            progress.best_step, progress.best_alpha = progress.step, progress.alpha
        gained = score > progress.best_bleu or loss < progress.best_loss
        progress.stale_validations = 0 if gained else progress.stale_validations + 1
        progress.best_bleu = max(score, progress.best_bleu)
        progress.best_loss = min(loss, progress.best_loss)


def score_again(files: WeightFiles, progress: Progress, latest: Weights, best: Weights) -> None:
    """Scores on other text cannot be compared, so the best weights defend their place anew."""
    scores = validate(files, best)
    progress.best_bleu, progress.best_loss = scores["valid_bleu"], scores["valid_loss"]
    progress.alpha = progress.best_alpha = scores["alpha"]
    if progress.best_step != progress.step:
        compare_with_best(progress, validate(files, latest), scheduled=False)
    # Release 0.1 noted no digest, and its validation text could not change.
    if progress.valid_sha256:
        progress.stale_validations = 0
