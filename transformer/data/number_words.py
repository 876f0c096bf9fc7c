"""A task that needs no download: numbers in English words, to their digits."""

import random
from pathlib import Path

_SMALL = [
    *("", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def in_words(number: int) -> str:
    """For 1 to 999,999."""
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            return f"{in_words(number // size)} {name} {in_words(number % size)}".strip()
    if number >= 20:
        return f"{_TENS[number // 10 - 2]} {_SMALL[number % 10]}".strip()
    return _SMALL[number]


def in_digits(number: int) -> str:
    return " ".join(str(number))


def distinct_numbers(count: int, seed: int = 0) -> list[int]:
    """Of two to six digits, in random order."""
    generator = random.Random(seed)
    found: dict[int, None] = {}
    while len(found) < count:
        found[generator.randrange(10, 10 ** generator.randint(2, 6))] = None
    return generator.sample(list(found), count)


def write_pairs(stem: Path, numbers: list[int]) -> tuple[Path, Path]:
    paths = stem.with_suffix(".words"), stem.with_suffix(".digits")
    for path, spell in zip(paths, (in_words, in_digits), strict=True):
        path.write_text("".join(f"{spell(number)}\n" for number in numbers))
    return paths
