"""Write a trained model and its tokenizer for transformers or CTranslate2."""

from argparse import ArgumentParser, Namespace

from fusedformer.commands.options import add_run_folder
from fusedformer.transformer.export import FORMATS, export


def declare(parser: ArgumentParser) -> None:
    add_run_folder(parser)
    parser.add_argument("--format", choices=FORMATS, required=True)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")


def run(arguments: Namespace) -> None:
    export(arguments.folder, arguments.format, arguments.out, weights=arguments.weights)
