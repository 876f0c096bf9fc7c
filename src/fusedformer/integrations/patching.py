"""Puts the kernels into models that were written for torch or `transformers`."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from fusedformer.integrations import (
    blocks,
    layers,
    leaves,
    logits,
    modules,
    padding_probe,
    rebinding,
)
from fusedformer.integrations.probing import has_own_methods, laboratory, required_inputs
from fusedformer.integrations.variants import Recipe, adopt, change, recipes_of, restore

_REPLACEMENTS: dict[type, type] = {
    ours.__bases__[0]: ours
    for ours in (
        modules.Linear,
        modules.LayerNorm,
        modules.RMSNorm,
        modules.MultiheadAttention,
        layers.TransformerEncoder,
        layers.TransformerEncoderLayer,
        layers.TransformerDecoderLayer,
    )
}


def patch[Model: nn.Module](
    model: Model, *, all_linear: bool = True, skip_padding: bool = False
) -> Model:
    """Moves a model's attention, norms, projections, MLPs and loss onto the kernels, in place.

    Modules are recognised by what they compute, and each only changes its class, so parameters,
    hooks, optimisers and state dicts stay valid. Whatever is not recognised is left alone.

    Args:
        model: any module. It is also the result.
        all_linear: if False, every `nn.Linear` keeps its class, for tools that match exact types,
            such as torch's quantisation.
        skip_padding: run the layers on real tokens only. Padded positions come out as zeros.
    """
    _check_module(model)
    findings: dict = {}
    with laboratory():
        # Children come first, since a block is recognised by what its children are.
        for module, owner in reversed(list(_with_owners(model, None, set()))):
            if type(module) is not nn.Linear or all_linear:
                _patch_module(module, owner, findings)
    _defer_logits(model)
    if complaint := _unmoved_attention(model):
        warnings.warn(f"fusedformer.patch {complaint}", stacklevel=2)
    if skip_padding:
        for name, reason in _skip_padding(model):
            warnings.warn(f"fusedformer.patch: {name} is left padded: {reason}", stacklevel=2)
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Undoes `patch`, and returns the model."""
    _check_module(model)
    for module in model.modules():
        restore(module)
    return model


def _check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _transformers_model() -> Any:
    """For `isinstance`. Whoever has such a model has imported its class."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def _with_owners(module: nn.Module, owner: Any, seen: set[int]) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, with the innermost `transformers` model that holds it."""
    seen.add(id(module))
    owner = module if isinstance(module, _transformers_model()) else owner
    yield module, owner
    for child in module.children():
        if id(child) not in seen:
            yield from _with_owners(child, owner, seen)


def _patch_module(module: nn.Module, owner: Any, findings: dict) -> None:
    kind = type(module)
    if kind in _REPLACEMENTS:
        change(module, "__class__", _REPLACEMENTS[kind])
        change(module, "__module__", kind.__module__)  # by which torch.fx knows a leaf
    elif kind in _REPLACEMENTS.values() or recipes_of(module):
        pass
    # These flags keep a subclass off torch's fast paths, which bypass `self_attn`.
    elif isinstance(module, nn.TransformerEncoderLayer):
        change(module, "activation_relu_or_gelu", 0)
    elif isinstance(module, nn.TransformerEncoder):
        change(module, "use_nested_tensor", False)
    elif not kind.__module__.startswith("torch.") and not isinstance(module, nn.Sequential):
        try:
            recipe = _recognise(module, owner, findings)
        except Exception:  # a module may do anything with a probe, and then is not one of ours
            recipe = None
        if recipe is not None:
            adopt(module, recipe)


def _recognise(module: nn.Module, owner: Any, findings: dict) -> Recipe | None:
    flags = [f"_supports_{x}" for x in ("sdpa", "flash_attn", "flex_attn", "attention_backend")]
    if attention := rebinding.recognise(module, any(getattr(owner, x, False) for x in flags)):
        return attention
    inputs = required_inputs(module)
    if module is owner or has_own_methods(module):
        return None
    if not module._modules:
        return leaves.recognise(module, findings) if inputs == 1 else None
    return blocks.recognise(module, inputs) if inputs in (1, 2) else None


def _unmoved_attention(model: nn.Module) -> str | None:
    moved, kept = False, None
    for module in model.modules():
        moved |= isinstance(module, modules.MultiheadAttention)
        for recipe in recipes_of(module):
            if isinstance(recipe, rebinding.Attention):
                name = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
                moved |= recipe.moves(name)
                kept = kept if recipe.moves(name) else (type(module).__name__, name)
    if moved or not model._modules:
        return kept and f'leaves the attention of {kept[0]} to its "{kept[1]}" implementation'
    return (
        f"found no attention to move in {type(model).__name__}. If it calls "
        "F.scaled_dot_product_attention, ff.enable() moves that"
    )


def _defer_logits(model: nn.Module) -> None:
    """A head is a model's last projection onto as many classes as some embedding has."""
    sizes = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    for module in model.modules():
        if type(module).forward is nn.Module.forward or not module._modules:
            continue
        try:
            parameters = inspect.signature(type(module).forward).parameters
        except (TypeError, ValueError):  # a scripted module has no signature
            continue
        for name in parameters.keys() & logits.LABEL_NAMES:
            heads = [
                x
                for x in module.modules()
                if isinstance(x, modules.Linear)
                and x.out_features in sizes
                and x.out_features > x.in_features
                and not nn.utils.parametrize.is_parametrized(x)
            ]
            for head in heads[-1:]:
                adopt(head, logits.Head())
                adopt(module, logits.Labelled(name))


def _skip_padding(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Gives the name of each model that is left padded, and why."""
    stacks = list(_stacks(module))
    if not stacks:
        yield type(module).__name__, "it holds no nn.TransformerEncoder and no transformers model"
    for stack in stacks:
        if type(stack) is layers.TransformerEncoder:
            change(stack, "skip_padding", True)
        elif isinstance(stack, nn.TransformerEncoder):
            yield type(stack).__name__, "it is a subclass of nn.TransformerEncoder"
        elif reason := padding_probe.enable(stack, _transformers_model()):
            yield type(stack).__name__, reason


def _stacks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, (nn.TransformerEncoder, _transformers_model())):
        yield module
    else:
        for child in module.children():
            yield from _stacks(child)
