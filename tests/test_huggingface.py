"""Hugging Face models against their own eager attention."""

import copy
from functools import cache

import architectures
import pytest
import sweep
import torch
from helpers import kernels_run

from fusedformer.integrations import huggingface, huggingface_masks

transformers = pytest.importorskip("transformers")
huggingface.register()

TEXTS = ["A man in a red shirt is riding his bicycle down a long street.", "Two dogs play."]
SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
RANDOM_MODELS = {
    "llama": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "t5": {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
}


def random_pair(kind, **sizes):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **sizes or RANDOM_MODELS[kind])
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("fusedformer", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_random_models_match_in_logits_and_gradients(kind, padded):
    tokens = torch.randint(1, 99, (2, 12))
    real = torch.arange(12) < torch.tensor([[12], [7 if padded else 12]])
    labels = tokens.masked_fill(~real, -100)

    def results(model):
        out = model(tokens, attention_mask=real.long(), labels=labels)
        return out.logits[real], torch.autograd.grad(out.loss, list(model.parameters()))

    ours, eager = random_pair(kind)
    with kernels_run() as counts:
        torch.testing.assert_close(results(ours), results(eager), rtol=1e-4, atol=1e-4)
    assert counts["attention_backward"] == (6 if kind == "t5" else 2)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 3])
def test_generation_with_either_cache(cache_kind, padding):
    tokens = torch.randint(3, 99, (2, 8))
    mask = (torch.arange(8) >= torch.tensor([[0], [padding]])).long()
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "cache_implementation": cache_kind,
        "disable_compile": True,
    }
    assert torch.equal(
        *(model.generate(tokens, attention_mask=mask, **options) for model in random_pair("llama"))
    )


def test_a_model_that_has_its_own_attention_stays_right():
    tokens = torch.randint(1, 99, (2, 9))
    with pytest.warns(UserWarning, match="Bloom.* runs no attention kernel"):
        models = random_pair("bloom", vocab_size=99, hidden_size=32, n_head=4)
    torch.testing.assert_close(*(model(tokens).logits for model in models))


# `make sweep` takes them all. Each of these stands for a kind.
QUICK_SWEEP = {
    "equal": [
        *("bert", "splinter", "modernbert", "gpt2", "mistral", "gemma2", "gemma4_text"),
        *("gpt_oss", "t5", "whisper", "moonshine", "vit", "clip"),
    ],
    "equal: own attention": ["mpnet", "deberta-v2", "pp_formulanet_vision"],
    "refused": ["inkling2_text", "llama4_text"],
}


@pytest.mark.parametrize(
    ("name", "verdict"), [(name, key) for key, names in QUICK_SWEEP.items() for name in names]
)
def test_a_part_of_the_sweep(name, verdict):
    found = sweep.check(name)
    assert found.pop("attn_implementation").split(": in ")[0] == verdict
    assert all(x.startswith("equal") for x in found.values()), found


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("window", [None, 8])
def test_packed_documents_are_each_as_if_alone(window, offsets, stored, monkeypatch):
    monkeypatch.setattr(huggingface_masks, "_LARGEST_STORED", 1 << 20 if stored else 0)
    ours, eager = random_pair("mistral", **GROUPED, sliding_window=window)
    documents = [torch.randint(1, 99, (length,)) for length in (11, 1, 6)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    found = ours(**collate([{"input_ids": x.tolist()} for x in documents]), use_cache=True).logits
    expected = torch.cat([eager(x[None]).logits for x in documents], 1)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_a_long_causal_mask_is_stored_only_for_a_model_that_reads_it(name, monkeypatch):
    monkeypatch.setattr(huggingface_masks, "_LARGEST_STORED", 0)
    devices, store = set(), huggingface_masks._store
    monkeypatch.setattr(
        huggingface_masks, "_store", lambda shape, on: devices.add(on.type) or store(shape, on)
    )
    eager = architectures.build(name)
    found, expected = map(sweep.last_logits, (sweep.twin(eager, "fusedformer"), eager))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert devices == ({"meta"} if name == "llama" else {"meta", "cpu"})


def test_an_argument_that_is_not_implemented_raises():
    x = torch.zeros(1, 2, 4, 8)
    with pytest.raises(NotImplementedError, match="head_mask"):
        huggingface.attention_forward(torch.nn.Module(), x, x, x, None, head_mask=torch.ones(2))
    with pytest.raises(NotImplementedError, match="packed documents"):
        huggingface.attention_forward(
            torch.nn.Module(), x, x, x, None, cu_seq_lens_q=torch.tensor([0, 1, 3])
        )


@cache
def hub_is_reachable():
    import huggingface_hub

    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url("distilbert/distilgpt2", "config.json"), timeout=10
        )
    except Exception:
        return False
    return True


def pretrained_pair(auto, name):
    if not hub_is_reachable():
        pytest.skip("offline")
    return [
        getattr(transformers, auto).from_pretrained(
            name, attn_implementation=kind, dtype=torch.float32
        )
        for kind in ("fusedformer", "eager")
    ]


def assert_same_outputs(models, inputs, real=...):
    with torch.no_grad(), kernels_run() as counts:
        ours, eager = (model(**inputs)[0][real] for model in models)
    assert counts["attention_forward"] >= 6
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4 * eager.abs().max().item())


def assert_same_text(models, inputs):
    assert torch.equal(
        *(model.generate(**inputs, max_new_tokens=10, do_sample=False) for model in models)
    )


def tokenised(name, texts=TEXTS, **options):
    return transformers.AutoTokenizer.from_pretrained(name, **options)(
        texts, padding=True, return_tensors="pt"
    )


def test_bert():
    name = "google-bert/bert-base-uncased"
    assert_same_outputs(pretrained_pair("AutoModel", name), tokenised(name))


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    models = pretrained_pair("AutoModelForCausalLM", name)
    inputs = tokenised(name, pad_token="<|endoftext|>", padding_side="left")
    assert_same_outputs(models, inputs, inputs["attention_mask"].bool())
    assert_same_text(models, inputs)


def test_t5():
    name = "google-t5/t5-small"
    models = pretrained_pair("AutoModelForSeq2SeqLM", name)
    inputs = tokenised(name, [f"translate English to German: {text}" for text in TEXTS])
    assert_same_outputs(models, {**inputs, "decoder_input_ids": inputs["input_ids"]})
    assert_same_text(models, inputs)


def test_whisper():
    models = pretrained_pair("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    real = torch.arange(3000) < torch.tensor([[3000], [900]])
    inputs = {
        "input_features": torch.randn(2, 80, 3000) * 0.3 * real[:, None],
        "attention_mask": real.long(),
    }
    assert_same_outputs(models, inputs | {"decoder_input_ids": torch.randint(1000, (2, 5))})
    assert_same_text(models, inputs | {"language": "en"})


def test_vit():
    models = pretrained_pair("AutoModelForImageClassification", "google/vit-base-patch16-224")
    assert_same_outputs(models, {"pixel_values": torch.randn(2, 3, 224, 224)})
