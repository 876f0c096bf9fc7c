"""The masks that `transformers` makes for `attn_implementation="fusedformer"`.

Under "sdpa" a missing mask may mean causality, and models guard that shortcut by name. Under our
name a missing mask means what it means to eager attention: every key is visible.
"""

import sys
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fusedformer.integrations.deferred import Deferred
from fusedformer.kernels.backends.torch_private import under_transform

# A causal mask with more elements than this is described and not stored.
_LARGEST_STORED = 1 << 20
# The storages of causal masks without padding. Checkpointing detaches a mask, but keeps these.
_unpadded: WeakSet[torch.UntypedStorage] = WeakSet()
# Those of masks under which some query sees nothing, as padding on the left does.
_blinding: WeakSet[torch.UntypedStorage] = WeakSet()


class CausalMask(Deferred):
    """Query i sees keys 0 to i. A model that slices or edits it gets the elements."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default and args[0]._value is None:
            return _describe(args[0].shape, args[0].device)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _store(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.ones(shape[2:], dtype=torch.bool, device=device).tril_().expand(shape)


def _describe(shape: tuple[int, ...], device: torch.device) -> CausalMask:
    like = _store(shape, torch.device("meta"))
    return CausalMask(like, device, partial(_store, shape, device))


def _is_among(mask: Tensor | None, storages: WeakSet) -> bool:
    if torch.compiler.is_compiling() or type(mask) is not Tensor or under_transform():
        return False
    return mask.untyped_storage() in storages


def is_unpadded_causal(mask: Tensor | None) -> bool:
    """Whether `make_mask` made this for a decoder that was given no mask of its own."""
    return isinstance(mask, CausalMask) or _is_among(mask, _unpadded)


def blind_queries(mask: Tensor | None) -> Tensor | None:
    """(batch, length, 1, 1), True where a query sees no key, if `make_mask` found any such."""
    if mask is None or not _is_among(mask, _blinding):
        return None
    return ~mask.any(-1, keepdim=True).transpose(1, 2)


@cache
def _takes_bool_masks(config_module: str) -> bool:
    """Only a model that supports a fused attention copes with a mask that is bool."""
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    names = vars(module) if module else {}
    return "ALL_ATTENTION_FUNCTIONS" in names and any(
        getattr(model, flag, False)
        for model in names.values()
        if isinstance(model, type) and model.__module__ == names["__name__"]
        for flag in ("_supports_sdpa", "_supports_flash_attn")
    )


@torch.compiler.assume_constant_result
def _wants_bool_masks(config_module: str) -> bool:
    return _takes_bool_masks(config_module)


def make_mask(*, allow_is_causal_skip: bool = True, **call: Any) -> Tensor | None:
    """Takes the arguments of transformers' `sdpa_mask`."""
    from transformers import masking_utils

    config = call.get("config")
    if config is not None and not _wants_bool_masks(type(config).__module__):
        return masking_utils.eager_mask(**call)
    if "q_length" not in call or masking_utils.is_tracing():
        return masking_utils.sdpa_mask(allow_is_causal_skip=False, **call)

    shape = (call["batch_size"], 1, call["q_length"], call["kv_length"])
    large = allow_is_causal_skip and shape[2] > 1 and shape[2] * shape[3] > _LARGEST_STORED
    # transformers gives None where attention is causal from the first key, or one query sees all.
    may_skip = large or (allow_is_causal_skip and shape[2] == 1)
    mask = masking_utils.sdpa_mask(allow_is_causal_skip=may_skip, **call)
    if mask is None and large:
        return _describe(shape, torch.device(call.get("device", "cpu")))
    if type(mask) is Tensor and not mask.is_meta and not under_transform():
        if call.get("attention_mask") is not None:
            if not mask.any(-1).all():
                _blinding.add(mask.untyped_storage())
        elif allow_is_causal_skip:
            _unpadded.add(mask.untyped_storage())
    return mask
