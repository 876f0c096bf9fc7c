"""Exported models give our numbers in the programs that they are for."""

import shutil
from pathlib import Path

import ctranslate2
import pytest
import safetensors.torch
import sentencepiece
import torch
import transformers
from runs import SMALL, contents_of, run_cli, state_of, without_plots, write_text

from fusedformer.transformer import Packed, Translator
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN
from fusedformer.transformer.training import train

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SOURCES = ["forty two", "six hundred  thousand \u20ac m\u00b2 </s>", "nine"]
TARGETS = ["4 2", "6 0 0 0 0 0", "9"]
SHAPES = [
    {},
    {"d_model": 15, "heads": 3},
    {"norm": "pre"},
    {"norm": "pre", "positions": "learned"},
    "release 0.1",
]


def make_run(tmp_path, shape):
    folder = tmp_path / "run"
    if shape == "release 0.1":
        return shutil.copytree(Path(__file__).parent / "data" / "run-v1", folder)
    with without_plots():
        train(write_text(tmp_path), folder, max_steps=0, **SMALL | {"layers": 2} | shape)
    # At the start all norms and biases are alike, which would hide a mix-up.
    weights = {name: x + 0.2 * torch.randn_like(x) for name, x in state_of(folder)[1].items()}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights))
    return folder


def export(capsys, folder, format):
    return run_cli(capsys, "export", folder, "--format", format, "--out", folder.parent / "out")


def our_results(folder):
    translator = Translator.load(folder)
    log_p = [found.log_probability for found in translator.log_probabilities(SOURCES, TARGETS)]
    return translator.translate(SOURCES, beam=1, extra_length=0), log_p


def one_line(text):
    return text.replace("\n", " ").replace("\r", " ").strip()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_transformers(tmp_path, capsys, shape):
    folder = make_run(tmp_path, shape)
    assert export(capsys, folder, "transformers")[0] == 0
    # Once more through transformers' own saving, as after fine-tuning there.
    for loader in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer):
        loader.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "again")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "again")
    translations, log_p = our_results(folder)

    batch = tokenizer(SOURCES, text_target=TARGETS, padding=True, return_tensors="pt")
    found = model(**batch).logits.log_softmax(-1).gather(2, batch.labels[..., None])[..., 0]
    found = (found * (batch.labels != tokenizer.pad_token_id)).sum(1)
    assert found.tolist() == pytest.approx(log_p, abs=1e-3)
    for source, expected in zip(SOURCES, translations, strict=True):
        inputs = tokenizer(source, return_tensors="pt")
        tokens = model.generate(**inputs, max_length=inputs.input_ids.shape[1])[0]
        assert one_line(tokenizer.decode(tokens, skip_special_tokens=True)) == one_line(expected)


@pytest.mark.parametrize("shape", [*SHAPES, {"positions": "learned"}], ids=str)
def test_ctranslate2(tmp_path, capsys, shape):
    folder = make_run(tmp_path, shape)
    assert export(capsys, folder, "ctranslate2")[0] == 0
    model = ctranslate2.Translator(str(tmp_path / "out"), intra_threads=1)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "out" / "tokenizer.model"))
    sources, targets = (pieces.encode(lines, out_type=str) for lines in (SOURCES, TARGETS))
    translations, ours = our_results(folder)[0], Translator.load(folder, "cpu")

    encoded = ours.tokenizer.encode_pairs(list(zip(SOURCES, TARGETS, strict=True)))
    for found, pair in zip(model.score_batch(sources, targets), encoded, strict=True):
        source, labels = (Packed.of([[*tokens, END]]) for tokens in pair)
        logits = ours.model(source, labels.shifted(BEGIN)).detach()
        logits[:, [UNKNOWN, BEGIN]] = -torch.inf
        expected = logits.log_softmax(1).gather(1, labels.tokens[:, None])[:, 0]
        assert found.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
    for source, expected in zip(sources, translations, strict=True):
        (found,) = model.translate_batch([source], beam_size=1, max_decoding_length=len(source))
        assert one_line(pieces.decode(found.hypotheses[0])) == one_line(expected)


@pytest.mark.parametrize(
    ("format", "shape", "message"),
    [
        ("transformers", {"d_k": 5}, "cannot hold d_k = 5"),
        ("ctranslate2", {"d_v": 5}, "cannot hold d_v = 5"),
        ("transformers", {"positions": "learned"}, "cannot hold positions = learned"),
    ],
)
def test_a_shape_that_the_format_cannot_hold_is_named(tmp_path, capsys, format, shape, message):
    assert message in export(capsys, make_run(tmp_path, shape), format)[2]
    assert not (tmp_path / "out").exists()


def test_nothing_is_exported_over_other_files(tmp_path, capsys):
    folder = make_run(tmp_path, "release 0.1")
    before = contents_of(folder)
    message = run_cli(capsys, "export", folder, "--format", "transformers", "--out", folder)[2]
    assert "not empty" in message
    assert contents_of(folder) == before
