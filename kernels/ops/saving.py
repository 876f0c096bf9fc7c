"""What the autograd rules share: saving a whole call, and differentiating a plain formula."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor


@cache
def _layout(call_type: Any) -> tuple[Callable, Callable, Callable]:
    """Getters for a call's tensors and its options, and for its fields from the two joined."""
    kinds = list(call_type.__annotations__.values())
    tensors = [place for place, kind in enumerate(kinds) if kind in (Tensor, Tensor | None)]
    options = [place for place in range(len(kinds)) if place not in tensors]
    joined = tensors + options
    return (
        lambda call: [call[place] for place in tensors],
        lambda call: [call[place] for place in options],
        itemgetter(*map(joined.index, range(len(kinds)))),
    )


def save_call(ctx: Any, call: Any, *outputs: Tensor | None) -> None:
    ctx.call_type = type(call)
    tensors_of, options_of, _ = _layout(ctx.call_type)
    ctx.save_for_backward(*outputs, *tensors_of(call))
    ctx.options, ctx.output_count = options_of(call), len(outputs)


def saved_call(ctx: Any) -> tuple:
    """The call, followed by the outputs that were saved with it."""
    saved, count = ctx.saved_tensors, ctx.output_count
    fields = _layout(ctx.call_type)[2]((*saved[count:], *ctx.options))
    return ctx.call_type._make(fields), *saved[:count]


def pull_back(
    formula: Callable[[Any], Any], call: Any, wanted: Sequence[bool], d_outputs: Any
) -> tuple:
    """The gradients of the call's first fields, through a formula that can be differentiated."""
    names = call._fields[: len(wanted)]
    inputs = {name: getattr(call, name) for name, want in zip(names, wanted, strict=True) if want}
    (found,) = torch.func.vjp(lambda x: formula(call._replace(**x)), inputs)[1](d_outputs)
    return tuple(found.get(name) for name in names)
