"""`skip_padding` for `transformers` models.

A model notes which tokens of the batch are real. Each of its layers then gathers those, runs its
own `forward` on them and scatters the result, so hooks, checkpointing and caches see what they
always saw. In place of the mask, the layer's attention gets a `PackedMask`.
"""

import sys
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fusedformer.integrations import huggingface
from fusedformer.integrations.packing import Packing
from fusedformer.integrations.variants import Forward, Recipe, argument_reader, being_traced
from fusedformer.kernels.backends.torch_private import under_transform

# An attribute of a model that pools its first position, which may then not be skipped.
READS_FIRST_POSITION = "_reads_first_position"


class _Scope(threading.local):
    def __init__(self) -> None:
        self.packing: Packing | None = None  # of the innermost model that is running
        self.forbidden = False
        self.packed_layers: list[nn.Module] | None = None  # a probe collects them


scope = _Scope()
_Plan = tuple[Packing, bool | None]  # as in `PackedMask`
# What was decided for each mask, by its storage. A checkpointed layer is replayed outside the
# model's scope, with a detached mask, and must do as it did.
_plans: WeakKeyDictionary[torch.UntypedStorage, _Plan | None] = WeakKeyDictionary()


@dataclass
class PackedMask:
    packing: Packing
    causal: bool | None  # None if the mask hides more than padding and the future
    padded: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        offsets, longest = self.packing.offsets, self.packing.length
        options = options | {"max_length_q": longest, "max_length_k": longest}
        return huggingface.attend_documents(
            query, key, value, (offsets, offsets), bool(self.causal), options
        )

    def unpack_heads(self, x: Tensor) -> Tensor:
        return self.packing.unpack(x.transpose(1, 2)).transpose(1, 2)


@dataclass
class _PaddedCache:
    """Stores keys and values with their padding, as later steps expect them."""

    cache: Any
    mask: PackedMask

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple:
        self.cache.update(*map(self.mask.unpack_heads, (keys, values)), *args, **kwargs)
        return keys, values


@dataclass(frozen=True)
class Model(Recipe):
    def forward(self, stock: Any) -> Forward:
        read_mask, read_labels = (argument_reader(stock, x) for x in ("attention_mask", "labels"))

        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            if being_traced() or under_transform():
                return stock.forward(model, *args, **kwargs)
            real = _real_tokens(read_mask(args, kwargs))
            outer = scope.packing, scope.forbidden
            if real is not None and not scope.forbidden:
                labels = read_labels(args, kwargs)
                scope.forbidden = _needs_padding(model, real, labels, kwargs)
            scope.packing = packing = None if real is None or scope.forbidden else Packing(real)
            try:
                out = stock.forward(model, *args, **kwargs)
            finally:
                scope.packing, scope.forbidden = outer
            return _clear_padding(out, packing.real) if packing and packing.used else out

        return forward


def _real_tokens(mask: Any) -> Tensor | None:
    """None unless some tokens are padding and some are not."""
    if type(mask) is not Tensor or mask.dim() != 2 or mask.is_meta:
        return None
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    real = mask.bool()
    return real if 0 < int(real.sum()) < real.numel() else None


def _needs_padding(model: Any, real: Tensor, labels: Any, kwargs: dict) -> bool:
    """Whether the caller asks for something that depends on padded positions."""
    for name in ("output_attentions", "output_router_logits"):
        if kwargs.get(name, getattr(model.config, name, False)):
            return True
    if getattr(model, READS_FIRST_POSITION, False) and not real[:, 0].all():
        return True
    labels = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
    if model.config.is_encoder_decoder or getattr(labels, "shape", None) != real.shape:
        return False
    counted = labels.to(real.device) != -100
    # A decoder predicts each label from the position before it.
    return bool((counted & ~real).any() or (counted[:, 1:] & ~real[:, :-1]).any())


def _clear_padding(out: Any, real: Tensor) -> Any:
    """A last norm has turned the zeros into its bias."""
    hidden = out[0] if isinstance(out, tuple) else getattr(out, "last_hidden_state", None)
    if not isinstance(hidden, Tensor) or hidden.dim() != 3 or hidden.shape[:2] != real.shape:
        return out
    cleared = hidden.where(real.to(hidden.device)[..., None], 0)
    if isinstance(out, tuple):
        return (cleared, *out[1:])
    out.last_hidden_state = cleared
    if getattr(out, "hidden_states", None) and out.hidden_states[-1] is hidden:
        out.hidden_states = (*out.hidden_states[:-1], cleared)
    return out


class _Unpackable(Exception):
    """A layer has an argument that we cannot gather, such as the states of an encoder."""


@dataclass(frozen=True)
class Layer(Recipe):
    def forward(self, stock: Any) -> Forward:
        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            mask = None if being_traced() else _packed_mask(args, kwargs)
            if mask is None:
                return stock.forward(layer, *args, **kwargs)
            try:
                others = [_gather(x, mask) for x in args[1:]]
                named = {name: _gather(x, mask) for name, x in kwargs.items()}
            except _Unpackable:
                return stock.forward(layer, *args, **kwargs)
            if scope.packed_layers is not None:
                scope.packed_layers.append(layer)
            packing = mask.packing
            packing.used = True
            out = stock.forward(layer, packing.pack(args[0]), *others, **named)
            if isinstance(out, Tensor):
                return packing.unpack(out)
            return type(out)((packing.unpack(out[0]), *out[1:]))

        return forward


def _packed_mask(args: tuple, kwargs: dict) -> PackedMask | None:
    if not args or type(args[0]) is not Tensor or args[0].dim() != 3:
        return None
    batch, length, _ = args[0].shape
    shape = (batch, 1, length, length)
    masks = [x for x in (*args[1:], *kwargs.values()) if type(x) is Tensor and x.shape == shape]
    if not masks:
        return None
    storage, packing = masks[0].untyped_storage(), scope.packing
    if storage not in _plans and packing is not None and packing.real.shape == (batch, length):
        _plans[storage] = _plan(masks[0][:, 0], packing)
    plan = _plans.get(storage)
    return plan and PackedMask(*plan, masks[0])


def _plan(mask: Tensor, packing: Packing) -> _Plan | None:
    """None if a real token sees a padded one."""
    real = packing.real.to(mask.device)
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    seen, pairs = visible & real[:, :, None], real[:, :, None] & real[:, None, :]
    if (seen & ~pairs).any():
        return None
    if mask.dtype == torch.bool or not (mask.requires_grad or mask[seen].any()):
        for causal in (False, True):
            if torch.equal(seen, pairs.tril() if causal else pairs):
                return packing, causal
    return packing, None


def _gather(x: Any, mask: PackedMask, in_tuple: bool = False) -> Any:
    """An argument of a layer, for real tokens only: positions, rotary tables, the mask, a cache."""
    packing = mask.packing
    if x is mask.padded:
        return mask
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if type(x) is tuple:
        return tuple(_gather(each, mask, True) for each in x)
    if isinstance(x, Tensor):
        if x.dim() == 0 or (x.dim() == 4 and x.shape[2:] == mask.padded.shape[2:]):  # a bias
            return x
        by_token = x.shape[:2] in ((1, packing.length), (packing.batch, packing.length))
        if by_token and (in_tuple or not x.is_floating_point()):
            return packing.pack(x)
    elif type(x) is sys.modules["transformers"].DynamicCache:
        return _PaddedCache(x, mask)
    raise _Unpackable
