"""BLEU and chrF, by sacreBLEU, which is slow to import and so loads on use."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedformer.transformer.errors import InputError

# How the Unicode names of letters begin, in the scripts that put no spaces between words.
_HAN, _KANA = {"CJK"}, {"HIRAGANA", "KATAKANA"}
_UNSPACED = _HAN | _KANA | {"THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"}
# Low, because one Latin name has as many letters as a clause of Chinese.
_UNSPACED_SHARE = 0.2


class Score(NamedTuple):
    name: str
    value: float
    signature: str


def choose_tokenisation(references: Sequence[Sequence[str]]) -> str:
    """sacreBLEU's "zh" for Chinese, "char" for other unspaced scripts, and otherwise "13a"."""
    scripts: Counter[str] = Counter()
    for character, count in Counter("".join(map("".join, references))).items():
        if character.isalpha():
            scripts[unicodedata.name(character, "").partition(" ")[0]] += count
    unspaced = sum(scripts[script] for script in _UNSPACED)
    if unspaced <= _UNSPACED_SHARE * scripts.total():
        return "13a"
    return "zh" if scripts["CJK"] > 0.9 * unspaced else "char"


def bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    lowercase: bool = False,
    tokenize: str | None = None,
) -> Score:
    """`references` holds one list of lines for each reference."""
    from sacrebleu.metrics import BLEU

    tokenize = tokenize or choose_tokenisation(references)
    if tokenize not in BLEU.TOKENIZERS:
        raise InputError(f"tokenize must be one of {', '.join(BLEU.TOKENIZERS)}, not {tokenize!r}")
    try:
        metric = BLEU(lowercase=lowercase, tokenize=tokenize, force=True)
    except (ImportError, RuntimeError) as error:
        raise InputError(f"cannot use {tokenize}: {' '.join(str(error).split())}") from None
    return _score(metric, hypotheses, references)


def chrf(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], lowercase: bool = False
) -> Score:
    from sacrebleu.metrics import CHRF

    return _score(CHRF(lowercase=lowercase), hypotheses, references)


def _score(metric: Any, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
    """An accent counts the same whether it is stored in its letter or after it."""
    composed = [
        [unicodedata.normalize("NFC", x) for x in text] for text in (hypotheses, *references)
    ]
    found = metric.corpus_score(composed[0], composed[1:])
    return Score(found.name, found.score, str(metric.get_signature()))
