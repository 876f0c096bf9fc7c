"""Builds any `transformers` architecture small, and makes inputs for it."""

import copy
import importlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

NAMES = sorted(configuration_auto.CONFIG_MAPPING_NAMES)
LENGTH, SHORT, VOCABULARY = 12, 7, 99
_MOST_PARAMETERS = 16_000_000
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_SIZES = {
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size)|dim": 32,
    r"d_embed|word_embed_proj_dim|projection_dim|lru_width|model_dim|embedding_dim|d_hidden": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|n_inner|d_inner|mlp_dim": 48,
    r"(num_|n_)?(\w*(hidden|encoder|decoder)_)?layers?|depth": 2,
    r"(num_|n_)?(\w*(attention|encoder|decoder|query)_)?heads?": 4,
    r"(\w+_)?(key_value|kv)_heads": 2,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|\w+_lora_rank|\w+_per_layer_input": 8,
    r"rotary_dim": 4,
    r"image_size": 64,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|mamba_n_groups|n_groups": 1,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": 4,
    r"(mamba_)?(d_state|state_size|chunk_size)": 4,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
}
_WHEN_UNSET = {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
# A configuration whose sizes depend on each other may build under a later one of these.
_VARIATIONS = [
    {},
    {"keep": r".*layers?|depth"},
    {"keep": r".*head_(dim|size)|rotary_dim"},
    {"keep": r".*head_(dim|size)|rotary_dim|.*layers?|.*vocab_size.*"},
    {"keep": r"(?!.*(layers?|depth|vocab_size|experts|per_tok|intermediate.*|ffn_dim)$).*"},
    {"keep": r"(?!.*(hidden_layers|vocab_size)$).*"},
    {"keep": r"embed_dim|.*hidden_size|num_layers"},
    {"keep": r"head_dim", "head_dim": 128},  # as wide as the default sections of a rotary embedding
    {"keep": r"head_dim", "head_dim": 64},
]
# Sizes that no rule can guess, or that turn on a kind of attention.
_OWN_SIZES = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "bamba": {"mamba_n_heads": 4, "attn_layer_indices": [1]},
    "granitemoehybrid": {"mamba_n_heads": 4, "layer_types": ["mamba", "attention"]},
    "esm": {"pad_token_id": 0, "mask_token_id": 1, "position_embedding_type": "rotary"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "mistral": {"sliding_window": 4},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},  # its first and last have no attention
    "t5": {"decoder_start_token_id": 0},
    "whisper": {"max_source_positions": 20},
}


class NotBuilt(Exception):
    pass


def _small_settings(config, keep="$^", head_dim=None):
    found, settings = {}, config.to_dict()
    for key, value in settings.items():
        inner = getattr(config, key, None) if key in config.sub_configs else None
        if isinstance(inner, transformers.PreTrainedConfig):
            found[key] = {"model_type": inner.model_type} | _small_settings(inner, keep, head_dim)
        elif type(value) is int and re.search("token_(id|index)$", key) and value >= VOCABULARY:
            found[key] = 0 if "pad" in key else VOCABULARY - 1 - len(found) % 9
        elif type(value) is int and value > 0 and not re.fullmatch(keep, key):
            sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)]
            found |= {key: min(sizes[-1], value)} if sizes else {}
        elif re.search("drop|jitter", key) and "rope" not in key and type(value) is float:
            found[key] = 0.0
        elif value is None and key in _WHEN_UNSET and not re.fullmatch(keep, key):
            found[key] = _WHEN_UNSET[key]
        elif key in ("depths", "layers_per_block") and isinstance(value, list | tuple):
            found[key] = [min(depth, 2 if key == "depths" else 1) for depth in value]
    if head_dim and "rope_parameters" in settings:
        found |= {"hidden_size": 2 * head_dim, "num_attention_heads": 2, "head_dim": head_dim}
    if "qk_rope_head_dim" in settings:
        found = {key: x for key, x in found.items() if key not in ("qk_head_dim", "head_dim")}
        found["num_key_value_heads"] = 4
    if "text_config" in settings and "vocab_size" not in settings:
        found["pad_token_id"] = 0
    kinds = settings.get("layer_types")
    if isinstance(kinds, list) and found.get("num_hidden_layers") == 2:
        kinds = list(dict.fromkeys(kinds))
        found["layer_types"] = [kinds[0], kinds[-1]]
    return found


def _model_class(name):
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
    if name in tables[1] or name in tables[2]:
        del tables[0]
    if configuration_auto.CONFIG_MAPPING[name].sub_configs:
        tables.insert(0, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    others = [x for key, x in vars(modeling_auto).items() if re.match("MODEL_.*_NAMES", key)]
    for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES, *others):
        if name in table:
            found = table[name]
            return getattr(transformers, found if isinstance(found, str) else found[0])
    # A part of a composite, such as a vision tower, is found by its configuration.
    config_class = configuration_auto.CONFIG_MAPPING[name]
    source = importlib.import_module(
        config_class.__module__.replace(".configuration_", ".modeling_")
    )
    for kind in vars(source).values():
        if getattr(kind, "config_class", None) is config_class and "forward" in vars(kind):
            return kind
    raise NotBuilt("it has no model class")


def construct(kind, config, attention):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return kind._from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def build(name):
    """The model with eager attention, and weights large enough for a wrong mask to show."""
    problem = None
    for variation in _VARIATIONS:
        try:
            kind, config_class = _model_class(name), configuration_auto.CONFIG_MAPPING[name]
            settings = _small_settings(config_class(), **variation) | _OWN_SIZES.get(name, {})
            config = config_class(**settings)
            with torch.device("meta"):
                sketch = construct(kind, config, "eager")
            if sum(x.numel() for x in (*sketch.parameters(), *sketch.buffers())) > _MOST_PARAMETERS:
                raise NotBuilt("too large")
            model = construct(kind, config, "eager")
            with torch.no_grad():
                for x in model.parameters():
                    if x.is_floating_point():
                        fan_in = x[0].numel() if x.dim() == 2 else x.numel() // max(x.shape or [1])
                        spread = 0.7 * fan_in**-0.5 if x.dim() > 1 else 0.1 * (x.abs().mean() or 1)
                        x += torch.randn_like(x) * spread
                model(**inputs(model, "none"))
            return model
        except Exception as error:
            problem = problem or error
    raise NotBuilt(f"{type(problem).__name__}: {problem}")


def _setting(config, names, default):
    parts = [getattr(config, key, None) for key in config.sub_configs if "text" not in key]
    values = (getattr(part, name, None) for name in names for part in (*parts, config))
    return next((value for value in values if value), default)


def real_positions(length, padding):
    real = torch.arange(length) < torch.tensor([[length], [length * SHORT // LENGTH]])
    return {"none": torch.ones_like(real), "right": real, "left": real.flip(1)}[padding]


def _patches(config, name):
    """Two images as one row of flat patches."""
    width = _setting(config, ["in_channels", "num_channels"], 3) * config.patch_size**2
    width *= _setting(config, ["temporal_patch_size"], 1)
    return {name: torch.randn(24, width), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}


def inputs(model, padding):
    """A batch of two. The second is padded on the "left", on the "right" or on "none"."""
    torch.manual_seed(1)
    config, parameters = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    wanted = {main} & set(parameters) or {"input_ids", "pixel_values"} & set(parameters)
    if {"input_ids", "pixel_values", "return_loss"} <= set(parameters):
        wanted = {"input_ids", "pixel_values"}
    found, length = {}, None
    if "input_ids" in wanted:
        found["input_ids"], length = torch.randint(3, VOCABULARY - 10, (2, LENGTH)), LENGTH
    for key in wanted & {"pixel_values", "pixel_values_videos"}:
        size = _setting(config, ["image_size", "crop_size"], 64)
        size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
        frames = _setting(config, ["num_frames", "frames_per_clip"], None)
        channels = _setting(config, ["num_channels"], 3)
        found[key] = torch.randn(2, *([frames] if frames else []), channels, *size)
    bins = _setting(config, ["num_mel_bins", "feature_projection_input_dim", "feature_size"], 80)
    if "input_values" in wanted:
        frames = _setting(config, ["max_length"], None)
        shape = (frames, bins) if frames else (1, 2000) if "bandwidth" in parameters else (2000,)
        found["input_values"], length = torch.randn(2, *shape), None if frames else 2000
    if "input_features" in wanted:
        if config.model_type in ("whisper", "qwen2_audio_encoder", "voxtral_encoder"):
            found["input_features"] = torch.randn(2, bins, 2 * config.max_source_positions)
        else:
            found["input_features"], length = torch.randn(2, 64, bins), 64
    if "grid_thw" in parameters and "input_ids" not in parameters:
        found, length = _patches(config, next(iter(parameters))), None
    if not found:
        raise NotBuilt(f"no inputs are known for {main}")
    if length and "attention_mask" in parameters:
        found["attention_mask"] = real_positions(length, padding).long()
    if "decoder_input_ids" in parameters:
        found["decoder_input_ids"] = torch.randint(3, VOCABULARY - 10, (2, 5))
    return found
