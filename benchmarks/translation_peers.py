"""A post-norm model's weights in other translation programs.

Each function takes the model and gives one that beam-searches lists of tokens.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.transformer import Transformer
from fusedformer.transformer.model.layers import sinusoids
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN

# search(sources, beam, fewest tokens, most tokens)
Searcher = Callable[[list[list[int]], int, int, int], list[list[int]]]


def _positions(model: Transformer) -> Tensor:
    return sinusoids(model.config.max_length, model.config.d_model, model.embedding)


def _marian_weights(model: Transformer) -> dict[str, Tensor]:
    weights = {"shared.weight": model.embedding.detach()}

    def put(prefix: str, module: Any, *names: str) -> None:
        for kind in ("weight", "bias"):
            parts = getattr(module, kind).chunk(len(names))
            weights.update(zip((f"{prefix}{name}.{kind}" for name in names), parts, strict=True))

    layer: Any
    for side in ("encoder", "decoder"):
        weights[f"{side}.embed_tokens.weight"] = model.embedding
        weights[f"{side}.embed_positions.weight"] = _positions(model)
        for index, layer in enumerate(getattr(model, side)):
            at = f"{side}.layers.{index}."
            put(at + "self_attn.", layer.attention.qkv, "q_proj", "k_proj", "v_proj")
            put(at, layer.attention.output, "self_attn.out_proj")
            put(at, layer.attention_norm, "self_attn_layer_norm")
            put(at, layer.feed_forward.inner, "fc1")
            put(at, layer.feed_forward.output, "fc2")
            put(at, layer.feed_forward_norm, "final_layer_norm")
            if side == "decoder":
                put(at, layer.cross.q, "encoder_attn.q_proj")
                put(at + "encoder_attn.", layer.cross.kv, "k_proj", "v_proj")
                put(at, layer.cross.output, "encoder_attn.out_proj")
                put(at, layer.cross_norm, "encoder_attn_layer_norm")
    return weights


def in_transformers(model: Transformer) -> Searcher:
    import transformers

    transformers.logging.set_verbosity_error()
    own = model.config
    sizes = {"layers": own.layers, "attention_heads": own.heads, "ffn_dim": own.d_ff}
    config = transformers.AutoConfig.for_model(
        "marian", vocab_size=own.vocab_size, d_model=own.d_model, activation_function="relu",
        max_position_embeddings=own.max_length, scale_embedding=True, pad_token_id=UNKNOWN,
        decoder_start_token_id=BEGIN, eos_token_id=END, forced_eos_token_id=None,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )  # fmt: skip
    marian: Any = transformers.AutoModelForSeq2SeqLM.from_config(config)
    marian.to(model.embedding.device).eval().model.load_state_dict(_marian_weights(model))

    def search(sources: list[list[int]], beam: int, fewest: int, most: int) -> list[list[int]]:
        rows = [torch.tensor(tokens) for tokens in sources]
        padded = nn.utils.rnn.pad_sequence(rows, True, UNKNOWN).to(marian.device)
        found = marian.generate(
            padded, attention_mask=padded != UNKNOWN, num_beams=beam, min_new_tokens=fewest,
            max_new_tokens=most, suppress_tokens=[UNKNOWN, BEGIN], early_stopping=True,
        )  # fmt: skip
        return [[token for token in row if token > END] for row in found.tolist()]

    return search


def _ctranslate2_spec(model: Transformer) -> Any:
    from ctranslate2.specs import TransformerSpec

    spec = TransformerSpec.from_config(model.config.layers, model.config.heads, pre_norm=False)
    embedding = model.embedding.detach().cpu().numpy()
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = embedding
    spec.decoder.projection.weight = embedding

    def put(block: Any, linears: list[Any], modules: list[Any], norm: Any) -> None:
        def arrays(module: Any) -> list[Any]:
            return [x.detach().cpu().numpy() for x in (module.weight, module.bias)]

        block.layer_norm.gamma, block.layer_norm.beta = arrays(norm)
        for linear, module in zip(linears, modules, strict=True):
            linear.weight, linear.bias = arrays(module)

    own: Any
    for side, layers in ((spec.encoder, model.encoder), (spec.decoder, model.decoder)):
        side.position_encodings.encodings = _positions(model).cpu().numpy()
        for layer, own in zip(side.layer, layers, strict=True):
            attention, ffn = layer.self_attention, layer.ffn
            put(attention, attention.linear, [*own.attention.children()], own.attention_norm)
            inner_and_outer = [ffn.linear_0, ffn.linear_1]
            put(ffn, inner_and_outer, [*own.feed_forward.children()], own.feed_forward_norm)
            if side is spec.decoder:
                cross = layer.attention
                put(cross, cross.linear, [*own.cross.children()], own.cross_norm)

    names = [str(token) for token in range(len(embedding))]
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    spec.config.unk_token, spec.config.eos_token = names[UNKNOWN], names[END]
    spec.config.bos_token = spec.config.decoder_start_token = names[BEGIN]
    spec.validate()
    spec.optimize()
    return spec


@cache
def _ctranslate2_translator(folder: str, device: str, workers: int, threads: int) -> Any:
    import ctranslate2

    return ctranslate2.Translator(
        folder, device, compute_type="float32", inter_threads=workers, intra_threads=threads
    )


def _ctranslate2_search(
    setup: tuple, sources: list[list[int]], beam: int, fewest: int, most: int
) -> list[list[int]]:
    translator = _ctranslate2_translator(*setup)
    found = translator.translate_batch(
        [list(map(str, tokens)) for tokens in sources], beam_size=beam, disable_unk=True,
        min_decoding_length=fewest, max_decoding_length=most, suppress_sequences=[[str(BEGIN)]],
        max_batch_size=-(-len(sources) // translator.num_translators),
    )  # fmt: skip
    return [list(map(int, result.hypotheses[0])) for result in found]


def in_ctranslate2(model: Transformer, split: bool = False) -> Searcher:
    """With `split`, each thread takes its own share of the sentences.

    It runs in a process of its own: beside a second team of OpenMP threads, torch's and its own
    stop spinning between calls, and both programs slow down several-fold.
    """
    folder = tempfile.TemporaryDirectory()
    _ctranslate2_spec(model).save(folder.name)
    threads = torch.get_num_threads()
    layout = (threads, 1) if split else (1, threads)
    process = ProcessPoolExecutor(1, get_context("spawn"))

    def search(*arguments: Any) -> list[list[int]]:
        setup = (folder.name, model.embedding.device.type, *layout)
        return process.submit(_ctranslate2_search, setup, *arguments).result()

    return search
