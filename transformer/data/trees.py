"""Constituency trees in the Penn Treebank's brackets. Nothing recurses, so any depth is read."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusedformer.transformer.errors import InputError

_TOKEN = re.compile(r"[()]|[^\s()]+", re.ASCII)
_FUNCTION_TAGS = re.compile(r"(?<=.)[-=].*")
_ROOTS, _EMPTY_ELEMENT = ("", "ROOT", "TOP"), "-NONE-"
_ESCAPES = str.maketrans({"(": "-LRB-", ")": "-RRB-"})


class Bracket(NamedTuple):
    label: str
    start: int
    end: int  # one past its last word


class Tree(NamedTuple):
    """It has no root, function tags or empty elements."""

    words: list[str]
    parts_of_speech: list[str]
    brackets: list[Bracket]  # in the order in which they open

    def __str__(self) -> str:
        leaves = [
            f"({tag} {word})" for tag, word in zip(self.parts_of_speech, self.words, strict=True)
        ]
        opening, closing = [""] * len(leaves), [0] * len(leaves)
        for label, start, end in self.brackets:
            opening[start] += f"({label} "
            closing[end - 1] += 1
        parts = zip(opening, leaves, closing, strict=True)
        inner = " ".join(before + leaf + ")" * count for before, leaf, count in parts)
        return f"(ROOT {inner})" if inner else ""


def split_words(sentence: str) -> list[str]:
    """At spaces only, with round brackets written as the treebank writes them."""
    return _TOKEN.findall(sentence.translate(_ESCAPES))


@dataclass
class _Node:
    start: int
    end: int = 0
    label: str = ""
    word: str = ""
    has_children: bool = False


def read_trees(lines: Iterable[str], name: object) -> Iterator[Tree]:
    """A tree may take one line or many."""
    words: list[str] = []
    tags: list[str] = []
    nodes: list[_Node] = []
    stack: list[_Node] = []
    first_line = 0
    for number, line in enumerate(lines, 1):
        for token in _TOKEN.findall(line):
            top = stack[-1] if stack else None
            if token == "(" and not (top and top.word):
                if top:
                    top.has_children = True
                else:
                    first_line = number
                stack.append(_Node(len(words)))
                nodes.append(stack[-1])
            elif top and token == ")" and (top.word or top.has_children):
                if top.word and top.label != _EMPTY_ELEMENT:
                    words.append(top.word)
                    tags.append(top.label)
                stack.pop().end = len(words)
                if not stack:
                    yield Tree(words, tags, _brackets(nodes))
                    words, tags, nodes = [], [], []
            elif top and token not in ("(", ")") and not (top.word or top.has_children):
                top.label, top.word = (top.label, token) if top.label else (token, "")
            else:
                raise InputError(
                    f"{name}, line {number}: {token[:40]!r} is out of place; a tree is written as "
                    "(S (NP (PRP It)) (VP (VBZ works)))"
                )
    if stack:
        raise InputError(f"{name}, line {first_line}: the tree that starts here is never closed")


def _brackets(nodes: list[_Node]) -> list[Bracket]:
    return [
        Bracket(_FUNCTION_TAGS.sub("", node.label), node.start, node.end)
        for node in nodes
        if node.has_children and node.start < node.end and node.label not in _ROOTS
    ]
