"""A run's model and tokenizer in other programs' formats. Neither program need be installed."""

import os
from pathlib import Path

from fusedformer.transformer.errors import InputError
from fusedformer.transformer.export import ctranslate2_format, transformers_format
from fusedformer.transformer.files import write_files
from fusedformer.transformer.storage.weights import load_model

FORMATS = {"transformers": transformers_format, "ctranslate2": ctranslate2_format}


def export(
    folder: str | os.PathLike, format: str, out: str | os.PathLike, *, weights: str | None = None
) -> None:
    """Does as `fusedformer export` does. `out` must be new or empty."""
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    out = Path(out)
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose another folder")
    model, tokenizer, _ = load_model(folder, weights)
    if tokenizer.for_trees:
        raise InputError(f"{folder} holds a parser, whose vocabulary {format} cannot hold")
    writer = FORMATS[format]
    write_files(out, writer.model_files(model) | writer.tokenizer_files(tokenizer, model.config))
