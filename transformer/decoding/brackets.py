"""Labelled bracket F1, by the rules of EVALB (Sekine and Collins 1997) with COLLINS.prm."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fusedformer.transformer.data.trees import Bracket, Tree
from fusedformer.transformer.errors import InputError

_PUNCTUATION = {",", ":", "``", "''", "."}
_SAME_LABEL = {"PRT": "ADVP"}


class BracketScore(NamedTuple):
    """In per cent."""

    precision: float
    recall: float
    f1: float


def score_brackets(hypotheses: Sequence[Tree], references: Sequence[Tree]) -> BracketScore:
    """The reference says which words are punctuation, so no sentence is left out."""
    if len(hypotheses) != len(references):
        raise InputError(f"there are {len(hypotheses)} trees but {len(references)} references")
    matched = proposed = wanted = 0
    for number, (hypothesis, reference) in enumerate(zip(hypotheses, references, strict=True), 1):
        if hypothesis.words != reference.words:
            raise InputError(f"tree {number} has other words than its reference")
        places = [0, *accumulate(int(x not in _PUNCTUATION) for x in reference.parts_of_speech)]
        ours, theirs = (_counted(tree, places) for tree in (hypothesis, reference))
        matched += (ours & theirs).total()
        proposed += ours.total()
        wanted += theirs.total()
    totals = (proposed, wanted, (proposed + wanted) / 2)
    return BracketScore(*(100 * matched / total if total else 0.0 for total in totals))


def _counted(tree: Tree, places: list[int]) -> Counter[Bracket]:
    return Counter(
        Bracket(_SAME_LABEL.get(label, label), places[start], places[end])
        for label, start, end in tree.brackets
        if places[start] < places[end]
    )
