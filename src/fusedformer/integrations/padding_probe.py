"""Turns `skip_padding` on for a `transformers` model, if that changes no real position."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusedformer.integrations import padding, rebinding
from fusedformer.integrations.probing import Recorder
from fusedformer.integrations.variants import adopt, change, drop, recipes_of

# The batch has a full row, one padded on the right and one padded on the left.
_LENGTH, _RIGHT, _LEFT = 17, 5, 7
_TOKENS = _LENGTH + _RIGHT + _LEFT
# A layer that numbers its tokens itself would number the packed row. The effect may begin only
# far beyond a probe's length, as with Llama 4's temperature.
_NUMBERING = ("arange", "cumsum")


def enable(model: Any, is_model: type) -> str | None:
    """Gives the reason if the model is left padded."""
    stacks = [
        [x for x in stack if not isinstance(x, nn.ModuleList | is_model) and _holds_attention(x)]
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList)
    ]
    if not any(stacks):
        return "it has no stack of layers whose attention can move"
    if not {"input_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys():
        return "it does not take input_ids with an attention_mask"
    if any(x.is_meta for x in model.parameters()):
        return "its weights are not loaded, so it cannot be tried"
    models = [x for x in model.modules() if isinstance(x, is_model)]
    problem = _try(model, models, [layer for stack in stacks for layer in stack])
    # A first layer may make something for the others from the padded length, as in T5.
    return problem and _try(model, models, [x for stack in stacks for x in stack[1:]]) and problem


def _try(model: Any, models: list, layers: list[nn.Module]) -> str | None:
    recipes = [(x, padding.Layer()) for x in layers] + [(x, padding.Model()) for x in models]
    for module, recipe in recipes:
        adopt(module, recipe)
    packed: list[nn.Module] = []
    try:
        with _undisturbed(model):
            problem = _compare(model, packed)
    except Exception as error:
        problem = f"a trial on real tokens only raised {error!r}"
    for module, recipe in recipes:
        if problem or (isinstance(recipe, padding.Layer) and module not in packed):
            drop(module, recipe)
    return problem


def _holds_attention(layer: nn.Module) -> bool:
    recipes = (recipe for inner in layer.modules() for recipe in recipes_of(inner))
    return any(isinstance(recipe, rebinding.Attention) for recipe in recipes)


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Eval mode, out of sight of the user's hooks. Those that wrap `forward` stay."""
    saved = [(x, x.training, x._forward_hooks) for x in model.modules()]
    try:
        for module, _, hooks in saved:
            module.training, module._forward_hooks = False, type(hooks)()
        with torch.no_grad(), torch.random.fork_rng([]):
            yield
    finally:
        for module, training, hooks in saved:
            module.training, module._forward_hooks = training, hooks


def _compare(model: Any, packed: list[nn.Module]) -> str | None:
    places = torch.arange(_LENGTH, device=model.device)
    real = torch.stack((places >= 0, places < _RIGHT, places >= _LENGTH - _LEFT))
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = (torch.arange(real.numel(), device=model.device) * 7 + 3).view(real.shape)
    tokens = (tokens % min(vocabulary, 80)).clamp(min=3)
    pad = getattr(model.config, "pad_token_id", None)
    tokens = tokens.where(real, pad) if pad is not None and 0 <= pad < vocabulary else tokens
    inputs = {"input_ids": tokens, "attention_mask": real.long()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:1, :3].repeat(3, 1)

    try:
        padding.scope.forbidden = True
        expected = model.forward(**inputs)
        padding.scope.forbidden, padding.scope.packed_layers = False, packed
        with Recorder() as recorder:
            found = model.forward(**inputs)
    finally:
        padding.scope.forbidden, padding.scope.packed_layers = False, None
    if not packed:
        return "its layers take arguments that cannot be gathered by token"
    if any(x.name in _NUMBERING and _TOKENS in x.result.shape for x in recorder.calls):
        return "its layers number the tokens themselves"
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(theirs, Tensor) or not theirs.is_floating_point():
            continue
        if theirs.shape[:2] == real.shape:
            ours, theirs = (x[real.to(x.device)] for x in (ours, theirs))
        elif theirs.dim() == 2 and len(theirs) == len(real) and not _close(ours[2], theirs[2]):
            change(model, padding.READS_FIRST_POSITION, True)
            ours, theirs = ours[:2], theirs[:2]
        if not _close(ours, theirs):
            return "padded positions reach real ones"
    return None


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    error = torch.linalg.vector_norm(found.float() - expected.float())
    return bool(error <= tolerance * torch.linalg.vector_norm(expected.float()))
