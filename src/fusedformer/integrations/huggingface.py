"""Attention for Hugging Face `transformers`: call `register()`, then load a model with
`attn_implementation="fusedformer"`."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.backends.masking import CAUSAL_FROM_START, EVERYTHING
from fusedformer.kernels.functional.attention import Names, attend

NAME = "fusedformer"
_NAMES = Names("query", "key", "value", "attention_mask", "position_bias")
# Models pass their own keyword arguments on to attention. These do not affect it, or are already
# in the mask. Any other is refused, because ignoring it could change the result.
_HARMLESS = {
    *("use_cache", "cache_position", "past_key_values", "position_ids", "position_embeddings"),
    *(
        "sliding_window",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
        "seq_idx",
        "deterministic",
    ),
    *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "input_ids", "token_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "interpolate_pos_encoding"),
}


def register(ignore: Iterable[str] = ()) -> None:
    """`ignore` names further keyword arguments that reach attention and do not affect it."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("install fusedformer with its [huggingface] extra") from error
    _HARMLESS.update(ignore)
    AttentionInterface.register(NAME, attention_forward)
    # Without this, transformers would pass no mask at all.
    AttentionMaskInterface.register(NAME, _make_mask)


def _takes_bool_masks(config_module: str) -> bool:
    """Only a model that supports a fused attention copes with a mask that is bool or missing."""
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    names = vars(module) if module else {}
    return "ALL_ATTENTION_FUNCTIONS" in names and any(
        getattr(model, flag, False)
        for model in names.values()
        if isinstance(model, type) and model.__module__ == names["__name__"]
        for flag in ("_supports_sdpa", "_supports_flash_attn")
    )


_bool_masks: dict[str, bool] = {}


@torch.compiler.assume_constant_result
def _wants_bool_masks(config_module: str) -> bool:
    if config_module not in _bool_masks:
        _bool_masks[config_module] = _takes_bool_masks(config_module)
    return _bool_masks[config_module]


def _make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    from transformers.masking_utils import eager_mask, sdpa_mask

    config = kwargs.get("config")
    bool_mask = config is None or _wants_bool_masks(type(config).__module__)
    return (sdpa_mask if bool_mask else eager_mask)(*args, **kwargs)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, size) tensors and gives (batch, length, heads, size)."""
    unknown = [
        name
        for name, x in others.items()
        if name not in _HARMLESS and x is not None and x is not False
    ]
    if cu_seq_lens_q is not None and attention_mask is None and len(cu_seq_lens_q) > len(query) + 1:
        unknown.append("cu_seq_lens_q without a mask")
    if unknown:
        raise NotImplementedError(
            f"fusedformer's attention does not implement {', '.join(unknown)}; if that has no "
            "effect on attention, name it in fusedformer.huggingface.register(ignore=[...])"
        )
    if output_attentions:
        warnings.warn('attention weights need attn_implementation="eager"', stacklevel=2)

    mask, bias, band = attention_mask, position_bias, EVERYTHING
    if mask is None:
        # A mask holds causality and the window. With none, the first query meets the first key,
        # because a static cache's later keys are still empty.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        band = CAUSAL_FROM_START if causal and query.shape[2] > 1 else EVERYTHING
    elif mask.dtype != torch.bool:
        bias = mask if bias is None else bias + mask
        mask = None
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)
    out = attend(
        query, key, value, mask, bias, band, scaling, dropout, softcap or None,
        sinks if s_aux is None else s_aux, False, _NAMES,
    )  # fmt: skip
    assert isinstance(out, Tensor)
    return out.transpose(1, 2).contiguous(), None
