"""Attention for Hugging Face `transformers`: call `register()`, then load a model with
`attn_implementation="fusedformer"`."""

import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.integrations.huggingface_masks import (
    CausalMask,
    blind_queries,
    is_unpadded_causal,
    make_mask,
)
from fusedformer.integrations.probing import names_read
from fusedformer.kernels.backends.masking import CAUSAL_FROM_START, EVERYTHING, Band
from fusedformer.kernels.functional.attention import Names, attend, varlen_attention

NAME = "fusedformer"
_NAMES = Names("query", "key", "value", "attention_mask", "position_bias")
_READ = {
    *("dropout", "scaling", "position_bias", "softcap", "s_aux", "sinks"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "position_ids", "output_attentions"),
}
# Models pass their own keyword arguments on to attention. These do not affect it, or are already
# in the mask. Any other is refused, because ignoring it could change the result.
_HARMLESS = {
    *("use_cache", "cache", "cache_position", "past_key_values", "position_embeddings"),
    *("sliding_window", "max_length_q", "max_length_k", "seq_idx", "is_causal", "deterministic"),
    *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "input_ids", "token_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "interpolate_pos_encoding"),
}


def register(ignore: Iterable[str] = ()) -> None:
    """`ignore` names further keyword arguments that reach attention and do not affect it."""
    _HARMLESS.update(ignore)
    _register_once()


@cache
def _register_once() -> None:
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError("install fusedformer with its [huggingface] extra") from error
    AttentionInterface.register(NAME, attention_forward)
    # Without this, transformers would pass no mask at all.
    AttentionMaskInterface.register(NAME, make_mask)
    # transformers accepts a registered name for any model, and offers no hook to say otherwise.
    model_class: Any = PreTrainedModel
    model_class.get_correct_attn_implementation = _eager_where_unused(
        model_class.get_correct_attn_implementation
    )
    model_class.post_init = _warning_where_unused(model_class.post_init)


def _warn_of_no_kernel(model: Any, consequence: str) -> None:
    warnings.warn(
        f"{type(model).__name__} does not rely on AttentionInterface, so "
        f'attn_implementation="{NAME}" runs no attention kernel in it; {consequence}',
        stacklevel=3,
    )


def _warning_where_unused(finish: Callable[..., None]) -> Callable[..., None]:
    """For a model that only shares its file with one that calls us. Its modules now exist."""

    @wraps(finish)
    def checked(model: Any) -> None:
        finish(model)
        if model.config._attn_implementation == NAME:
            kinds = {type(module) for module in model.modules()}
            attends = any("Attention" in kind.__name__ for kind in kinds)
            if attends and not any("ALL_ATTENTION_FUNCTIONS" in names_read(x) for x in kinds):
                _warn_of_no_kernel(model, "it keeps its own")

    return checked


def _eager_where_unused(choose: Callable[..., str]) -> Callable[..., str]:
    @wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME and not _may_call_us(model):
            _warn_of_no_kernel(model, 'it gets "eager"')
            requested_attention = "eager"
        return choose(model, requested_attention, *args, **kwargs)

    return checked


def _may_call_us(model: Any) -> bool:
    """A composite without attention of its own passes the name on, and its parts are asked."""
    files = [
        vars(sys.modules[kind.__module__])
        for kind in type(model).__mro__
        if hasattr(kind, "config_class") and kind.__name__ != "PreTrainedModel"
    ]
    if any(name.endswith("_ATTENTION_CLASSES") for names in files for name in names):
        return False  # it looks the name up in a table of its own
    if any("ALL_ATTENTION_FUNCTIONS" in names for names in files):
        return True
    return bool(model.config.sub_configs) and model._can_set_attn_implementation()


def unknown_arguments(arguments: dict[str, Any]) -> list[str]:
    """Those of an attention call's keyword arguments that might matter and that we ignore."""
    unknown = [
        name
        for name, value in arguments.items()
        if name not in _READ and value is not None and value is not False and name not in _HARMLESS
    ]
    sinks = _sinks(arguments)
    return unknown if sinks is None or sinks.dim() == 1 else [*unknown, "sinks"]  # one a query


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, size) tensors and gives (batch, length, heads, size)."""
    if unknown := unknown_arguments(options):
        raise NotImplementedError(
            f"fusedformer's attention does not implement {', '.join(unknown)}; if that has no "
            "effect on attention, name it in fusedformer.huggingface.register(ignore=[...])"
        )
    if options.get("output_attentions"):
        warnings.warn('attention weights need attn_implementation="eager"', stacklevel=2)

    mask = attention_mask
    offsets = _document_offsets(query, key, mask, options)
    causal = isinstance(mask, CausalMask) and mask._value is None
    if offsets is not None:
        chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
        if chunk and chunk < key.shape[2] and is_unpadded_causal(mask):
            raise NotImplementedError(
                "fusedformer's attention needs use_cache=False for packed documents under "
                "attention_chunk_size, since the mask must count chunks from each one's start"
            )
        if (causal or mask is None) and options.get("position_bias") is None:
            return attend_documents(query, key, value, offsets, causal, options), None
        mask, causal = _within_documents(mask, offsets, query, key), False
    if causal:
        return attend_batch(query, key, value, None, CAUSAL_FROM_START, options), None
    mask = mask.value() if isinstance(mask, CausalMask) else mask
    out = attend_batch(query, key, value, mask, EVERYTHING, options)
    if (blind := blind_queries(mask)) is not None and _sinks(options) is None:
        # Eager attention gives these the mean value, and some models let that reach real tokens.
        mean = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(blind, mean[:, None].to(out.dtype), out)
    return out, None


def _sinks(options: dict[str, Any]) -> Tensor | None:
    return options.get("sinks") if options.get("s_aux") is None else options["s_aux"]


def attend_batch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, band: Band, options: dict
) -> Tensor:
    """Attention in transformers' layouts, with its keyword arguments and a bool or float mask."""
    bias = options.get("position_bias")
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else bias + mask
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)
    out = attend(
        query, key, value, mask, bias, band, options.get("scaling"), options.get("dropout", 0.0),
        options.get("softcap") or None, _sinks(options), False, _NAMES,
    )  # fmt: skip
    assert isinstance(out, Tensor)
    return out.transpose(1, 2).contiguous()


def attend_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Tensor, Tensor],
    causal: bool,
    options: dict,
) -> Tensor:
    """`attend_batch` within each document. The offsets count tokens through the whole batch."""
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    out = varlen_attention(
        q, k, v, *offsets,
        int(options.get("max_length_q") or query.shape[2]),
        int(options.get("max_length_k") or key.shape[2]),
        causal=causal,
        scale=options.get("scaling"),
        dropout_p=options.get("dropout", 0.0),
        softcap=options.get("softcap") or None,
        sinks=_sinks(options),
    )  # fmt: skip
    return out.unflatten(0, (query.shape[0], query.shape[2])).contiguous()


def _document_offsets(
    query: Tensor, key: Tensor, mask: Tensor | None, options: dict
) -> tuple[Tensor, Tensor] | None:
    """Where packed documents begin. transformers leaves them out of the mask if a cache is on."""
    batch, _, length, _ = query.shape
    for_queries, for_keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if for_queries is None:
        positions = options.get("position_ids")
        if not 1 < length == key.shape[2] or not is_unpadded_causal(mask):
            return None
        if positions is None or positions.shape not in ((1, length), (batch, length)):
            return None
        if positions[:, 1:].all():
            return None
        starts = (positions == 0).expand(batch, length) | (torch.arange(length).to(positions) == 0)
        for_queries = nn.functional.pad(
            starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()
        )
    for_keys = for_queries if for_keys is None else for_keys
    if not torch.compiler.is_compiling():
        ends = (int(for_queries[-1]), int(for_keys[-1]))
        if ends != (batch * length, batch * key.shape[2]):
            raise NotImplementedError(
                f"fusedformer's attention got packed documents that end at {ends}, for "
                f"{batch * length} queries and {batch * key.shape[2]} keys"
            )
    return for_queries.to(query.device, torch.int32), for_keys.to(query.device, torch.int32)


def _within_documents(
    mask: Tensor | None, offsets: tuple[Tensor, Tensor], query: Tensor, key: Tensor
) -> Tensor:
    def document(x: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], 1, -1)
        return torch.searchsorted(offsets, tokens, right=True)

    same = document(query, offsets[0])[..., None] == document(key, offsets[1])[..., None, :]
    if mask is None:
        return same
    return mask & same if mask.dtype == torch.bool else mask.where(same, -torch.inf)
