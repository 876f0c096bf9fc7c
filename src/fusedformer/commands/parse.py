"""Parse sentences with a model that was trained on trees, one tree out for each sentence in."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fusedformer.commands.options import add_device, add_files, add_run_folder
from fusedformer.commands.streams import STANDARD_INPUT, input_blocks, write_lines
from fusedformer.transformer import Parser
from fusedformer.transformer.data.trees import read_trees
from fusedformer.transformer.decoding.search import Search


def declare(parser: ArgumentParser) -> None:
    add_run_folder(parser)
    add_files(parser, "--input", "words and punctuation between spaces (default: standard input)")
    parser.add_argument("--trees", action="store_true", help="take the words from a file of trees")
    parser.add_argument("--beam", type=int, default=Search.beam, metavar="N", help="default: 4")
    add_device(parser)


def _sentences(path: Path | None, from_trees: bool) -> Iterator[list[str]]:
    if not from_trees:
        return input_blocks(path)
    trees = read_trees(chain.from_iterable(input_blocks(path)), path or STANDARD_INPUT)
    return iter([[" ".join(tree.words) for tree in trees]])


def run(arguments: Namespace) -> None:
    parser = Parser.load(arguments.folder, arguments.device, weights=arguments.weights)
    for path in arguments.input or [None]:
        for block in _sentences(path, arguments.trees):
            write_lines(map(str, parser.parse(block, beam=arguments.beam)))
