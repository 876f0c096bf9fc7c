"""The model as both formats see it: blocks that each own a norm, over heads of the usual size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.transformer import Transformer

# Sinusoids have no end, but both formats want a table of them.
_FEWEST_POSITIONS = 1024


class Block(NamedTuple):
    layer: int
    kind: str  # "attention", "cross" or "feed_forward"
    linears: list[Any]
    norm: Any


def check_heads(config: TransformerConfig, format: str) -> None:
    for name, size in (("d_k", config.key_size), ("d_v", config.value_size)):
        if size * config.heads != config.d_model:
            raise InputError(
                f"{format} cannot hold {name} = {size}: it needs d_model / heads, which is "
                f"{config.d_model / config.heads:g}"
            )


def position_count(config: TransformerConfig) -> int:
    learned = config.positions == "learned"
    return config.max_length if learned else max(2 * config.max_length, _FEWEST_POSITIONS)


def _in_order(model: Transformer, side: str) -> Iterator[Block]:
    for index, layer in enumerate(getattr(model, side)):
        for kind in ("attention", "cross", "feed_forward"):
            if hasattr(layer, kind):
                linears = list(getattr(layer, kind).children())
                yield Block(index, kind, linears, getattr(layer, f"{kind}_norm"))


def blocks(model: Transformer, side: str) -> tuple[list[Block], nn.Module | None]:
    """The blocks of the "encoder" or "decoder", and under pre-norm the norm that follows them."""
    found = list(_in_order(model, side))
    if model.config.norm == "post":
        return found, None
    # Here each norm is fused with the sum before it, and so is stored one block early.
    *norms, last = getattr(model, f"{side}_norm"), *(block.norm for block in found)
    return [block._replace(norm=norm) for block, norm in zip(found, norms, strict=True)], last
