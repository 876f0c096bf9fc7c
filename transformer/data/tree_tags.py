"""A tree as a sequence for the decoder: the tetra-tags of Kitaev and Klein (2020).

Each word is two tokens of the source and two of the target, so the decoder finds its word by
position. The first tag is about the word, and the second about the gap after it:

    l(NP(PRP   a word that is not its parent's last child, with the brackets that hold only it
    r(NN       a word that is
    L(S        the gap after the first child of an S, which is not its own parent's last child
    R(S(VP     the same for one that is; here a VP that is the only child of an S
    R          the gap after any later child
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from fusedformer.transformer.data.trees import Bracket, Tree

TOKENS_PER_WORD = 2
_UNKNOWN_PART_OF_SPEECH = "XX"
_WORD_TAG, _GAP_TAG = re.compile(r"[lr](\([^()]+)+"), re.compile(r"[LR](\([^()]+)+")


def source_text(words: Sequence[str]) -> str:
    """A word's case and ending stand beside it, and still tell something if it is unknown."""
    tokens = []
    for word in words:
        case = "(A)" if word.isupper() else "(Aa)" if word[0].isupper() else "(a)"
        folded = re.sub(r"\d", "0", word.lower())
        tokens += [folded, case + folded[-2:]]
    return " ".join(tokens)


def target_text(tree: Tree) -> str:
    # For each first word, the labels of the brackets with each end, outermost first.
    starting: dict[int, dict[int, str]] = defaultdict(lambda: defaultdict(str))
    for label, start, end in tree.brackets:
        starting[start][end] += f"({label}"
    tags = []
    # Of each open bracket: its end, and its labels until a tag has named them.
    ends: list[int] = []
    unsaid: list[str] = []
    for index, part_of_speech in enumerate(tree.parts_of_speech):
        own = starting[index].pop(index + 1, "")
        ends += starting[index].keys()
        unsaid += starting[index].values()
        tags.append(f"{'r' if ends[-1:] == [index + 1] else 'l'}{own}({part_of_speech}")
        while ends[-1:] == [index + 1]:
            del ends[-1], unsaid[-1]
        if ends and unsaid[-1]:
            tags.append(("R" if ends[-2:-1] == ends[-1:] else "L") + unsaid[-1])
            unsaid[-1] = ""
        else:
            tags.append("R")
    return " ".join(tags)


def tree_from_tags(words: list[str], tags: Sequence[str]) -> Tree:
    """Any tags, of any number, give a well-formed tree over the words."""
    parts_of_speech = []
    brackets: list[Bracket] = []
    # Open brackets as (label, start), in groups that will close together.
    groups: list[list[tuple[str, int]]] = []

    def close(end: int) -> int:
        group = groups.pop()
        brackets.extend(Bracket(label, start, end) for label, start in group)
        return group[0][1]

    for index in range(len(words)):
        word, gap, *_ = *tags[TOKENS_PER_WORD * index : TOKENS_PER_WORD * (index + 1)], "", ""
        side, *labels, part_of_speech = (
            word.split("(") if _WORD_TAG.fullmatch(word) else ("l", _UNKNOWN_PART_OF_SPEECH)
        )
        parts_of_speech.append(part_of_speech)
        brackets += [Bracket(label, index, index + 1) for label in labels]
        start = close(index + 1) if side == "r" and groups else index
        if _GAP_TAG.fullmatch(gap) and index + 1 < len(words):
            side, *labels = gap.split("(")
            if side == "L" or not groups:
                groups.append([])
            groups[-1] += [(label, start) for label in labels]
    while groups:
        close(len(words))
    return Tree(words, parts_of_speech, sorted(brackets, key=lambda x: (x.start, -x.end)))
