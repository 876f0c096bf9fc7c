"""Damage to a run folder is mended or named, and never costs a good file."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from runs import SMALL, contents_of, log_of, run_cli, state_of, without_plots, write_text

from fusedformer.transformer import Translator
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.training import train, trainer

# Written by release 0.1.0, and never to be regenerated.
VERSION_1 = Path(__file__).parent / "data" / "run-v1"
# Each file, and another of the same run that could take its place by mistake.
SIBLINGS = {
    "config.json": "log.jsonl",
    "tokenizer.model": "config.json",
    "model.safetensors": "snapshots/18.safetensors",
    "checkpoint.safetensors": "model.safetensors",
    "best.safetensors": "snapshots/18.safetensors",
    "snapshots/18.safetensors": "snapshots/20.safetensors",
    "snapshots/20.safetensors": "snapshots/18.safetensors",
    "log.jsonl": "config.json",
    "data/train.tokens": "data/valid.tokens",
    "data/train.offsets": "data/valid.offsets",
    "data/valid.tokens": "data/train.tokens",
    "data/valid.offsets": "data/train.offsets",
}
NOT_REBUILDABLE = {"config.json", "checkpoint.safetensors", "snapshots/18.safetensors"}
NEEDED_TO_TRANSLATE = {"config.json", "tokenizer.model", "model.safetensors"}
DAMAGES = ["missing", "empty", "cut short", "another run's", "another file"]


@pytest.fixture(scope="module", autouse=True)
def _quick_runs():
    """The first validation stays the best, and none takes any time."""
    with without_plots(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            trainer, "validate", lambda *_: {"valid_bleu": 1.0, "valid_loss": 1.0, "alpha": 1.0}
        )
        yield


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of one shape and length, so that their files fit each other."""
    root = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate(("own", "other")):
        text, valid = (write_text(root, n, f"{name}{n}", seed) for n in (100, 4))
        settings = SMALL | {"validate_every": 10, "vocab_size": 330, "seed": seed}
        train(text, root / name, valid=valid, max_steps=20, **settings)
    return root


def perform(capsys, command, folder, runs, out):
    """The exit code, the messages, and the result."""
    text = runs / "own4.words", runs / "own4.digits"
    arguments = {
        "resume": ["train", "--out", folder, "--resume", "--max-steps", 21],
        "init": [
            "train",
            "--init",
            folder,
            "--out",
            out,
            "--src",
            text[0],
            "--tgt",
            text[1],
            "--max-steps",
            0,
        ],
        "translate": ["translate", folder, "--input", text[0], "--beam", 1, "--extra-length", 0],
        "export": ["export", folder, "--format", "ctranslate2", "--out", out],
    }
    code, printed, messages = run_cli(capsys, *arguments[command])
    written = contents_of(folder if command == "resume" else out)
    # These hold times or paths.
    varying = ("config.json", "log.jsonl", "checkpoint.safetensors")
    return (
        code,
        messages,
        (printed, {name: x for name, x in written.items() if name not in varying}),
    )


@pytest.fixture(scope="module")
def undamaged():
    return {}


@pytest.mark.parametrize("command", ["resume", "init", "translate", "export"])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", SIBLINGS)
def test_a_damaged_file(runs, undamaged, tmp_path, capsys, name, damage, command):
    if command not in undamaged:
        whole = shutil.copytree(runs / "own", tmp_path / "whole")
        undamaged[command] = perform(capsys, command, whole, runs, tmp_path / "from whole")[2]
    folder = shutil.copytree(runs / "own", tmp_path / "run")
    good = (folder / name).read_bytes()
    content = {
        "empty": b"",
        "cut short": good[: len(good) // 2],
        "another run's": (runs / "other" / name).read_bytes(),
        "another file": (folder / SIBLINGS[name]).read_bytes(),
    }.get(damage)
    assert content != good
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    before = contents_of(folder)

    code, messages, (printed, written) = perform(capsys, command, folder, runs, tmp_path / "out")

    if command == "resume":
        stops = name in NOT_REBUILDABLE or (name == "log.jsonl" and damage.startswith("another"))
    else:
        stops = name in NEEDED_TO_TRANSLATE
    assert code == stops, messages
    if stops or (command, name) == ("resume", "log.jsonl"):
        assert name in messages
    if stops or command != "resume":
        assert contents_of(folder) == before
    elif content and name.endswith((".safetensors", ".model")):
        assert written.pop(f"{name}.replaced-1") == content
    if not stops:
        assert (printed, written) == undamaged[command]


def refusal(capsys, folder):
    before = contents_of(folder)
    code, _, message = run_cli(capsys, "train", "--out", folder, "--resume", "--max-steps", 999)
    assert (code, contents_of(folder)) == (1, before)
    return message


@pytest.fixture
def folder(runs, tmp_path):
    return shutil.copytree(runs / "own", tmp_path / "run")


def test_an_older_checkpoint_does_not_undo_later_work(folder, capsys):
    older = (folder / "checkpoint.safetensors").read_bytes()
    train(None, folder, resume=True, max_steps=21)
    (folder / "checkpoint.safetensors").write_bytes(older)
    assert "checkpoint.safetensors is from step 20" in refusal(capsys, folder)


def test_the_best_weights_are_missed_once_no_copy_is_left(folder, capsys):
    (folder / "best.safetensors").unlink()
    (folder / "model.safetensors").unlink()
    assert "best.safetensors is missing" in refusal(capsys, folder)


def test_a_lost_snapshot_can_be_done_without(folder):
    shutil.rmtree(folder / "snapshots")
    assert train(None, folder, resume=True, max_steps=21, average=1).progress.step == 21


def test_a_torn_line_inside_the_log_is_named(folder, capsys):
    lines = (folder / "log.jsonl").read_text().splitlines()
    (folder / "log.jsonl").write_text("\n".join([lines[0], lines[1][:20], *lines[2:], ""]))
    assert "log.jsonl, line 2" in refusal(capsys, folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"preset"', '"colour": 1, "preset"'),
        ('"layers"', '"colour": 1, "layers"'),
        ('"pairs"', '"colour": 1, "pairs"'),
        ('"heads": 2,', ""),
        ('"heads": 2', '"heads": "2"'),
        ('"layers": 1', '"layers": 2'),
        ('"train": {', '"test": {'),
        ('"format_version": 1', '"format_version": 2'),
    ],
)
def test_an_edited_config_is_named(folder, capsys, old, new):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))
    assert "config.json" in refusal(capsys, folder)
    with pytest.raises(InputError, match=r"config\.json"):
        Translator.load(folder)


def test_weights_that_the_user_saved_are_used_and_kept(folder):
    weights = {name: x * 2 for name, x in state_of(folder)[1].items()}
    (folder / "model.safetensors").write_bytes(content := safetensors.torch.save(weights))
    assert torch.equal(Translator.load(folder, "cpu").model.embedding, weights["embedding"])
    train(None, folder, resume=True)
    assert (folder / "model.safetensors.replaced-1").read_bytes() == content


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "stored")


@pytest.mark.parametrize("text_given", [True, False])
def test_a_run_of_release_0_1_opens_and_resumes(stored, text_given):
    assert Translator.load(stored).translate(["seven", "forty two"]) == ["7", "4 2"]
    weights = state_of(VERSION_1)[1]
    torch.testing.assert_close(
        Translator.load(stored, "cpu", weights="last").model.state_dict(), weights
    )
    text = [stored / f"text.{side}" for side in ("words", "digits")] if text_given else None
    train(text, stored, resume=True, max_steps=300)
    torch.testing.assert_close(state_of(stored)[1], weights, rtol=0, atol=0)
    assert contents_of(stored).keys() == contents_of(VERSION_1).keys()
    train(None, stored, resume=True, max_steps=302)
    *_, before, after = log_of(stored)
    assert after["step"] == 302
    assert after["loss"] == pytest.approx(before["loss"], abs=0.2)
    assert (stored / "tokenizer.model").read_bytes() == (VERSION_1 / "tokenizer.model").read_bytes()
    assert json.loads((stored / "config.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("name", ["data/train.tokens", "data/train.offsets"])
def test_a_corpus_of_release_0_1_is_rebuilt_as_it_was(stored, capsys, name):
    good = (stored / name).read_bytes()
    (stored / name).write_bytes(good[: len(good) // 16 * 8])
    assert name in refusal(capsys, stored)
    train(
        [stored / f"text.{side}" for side in ("words", "digits")], stored, resume=True, max_steps=0
    )
    assert (stored / name).read_bytes() == good


@pytest.mark.parametrize(
    "name", ["checkpoint.safetensors", "tokenizer.model", "snapshots/250.safetensors"]
)
def test_a_run_of_release_0_1_is_never_started_again(stored, capsys, name):
    (stored / name).unlink()
    assert f"{name} is missing" in refusal(capsys, stored)
