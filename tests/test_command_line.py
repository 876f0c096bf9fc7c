"""From raw text to scores."""

import gzip
import hashlib
import io
import json
import select
import subprocess
import sys
import threading
import unicodedata
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest import mock

import pytest
import torch
from runs import run_cli, train_arguments, write_text

from fusedformer.cli import main
from fusedformer.transformer import Packed, Translator
from fusedformer.transformer.data import multi30k
from fusedformer.transformer.model.special_tokens import BEGIN, END


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    valid = write_text(folder, 50, "valid", seed=1)
    extra = ["--valid-src", valid[0], "--valid-tgt", valid[1]]
    settings = {
        "max_steps": 400,
        "dropout": 0.0,
        "checkpoint_every": 50,
        "log_every": 100,
        "learning_rate": 0.008,
        "max_length": 32,
    }
    assert main(train_arguments(write_text(folder, 3000), folder / "run", *extra, **settings)) == 0
    return folder / "run"


def translate(run, capsys, monkeypatch, content, *options):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    code, out, _ = run_cli(capsys, "translate", run, *options)
    assert code == 0
    return out.split("\n")[:-1]


def test_the_model_learns_the_task(run, capsys, tmp_path):
    last = json.loads((run / "log.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 400
    assert last["valid_bleu"] > 50
    assert last.keys() >= {"loss", "target_tokens", "seconds"}
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "hyp").write_text(
        run_cli(capsys, "translate", run, "--input", run.parent / "valid.words")[1]
    )
    bleu, chrf = run_cli(
        capsys, "score", "--hyp", tmp_path / "hyp", "--ref", run.parent / "valid.digits"
    )[1].splitlines()
    assert float(bleu.split()[2]) > 50
    assert "tok:13a" in bleu
    assert chrf.startswith("chrF2")


def test_one_line_out_for_each_line_in(run, capsys, monkeypatch):
    lines = [
        "twelve",
        "",
        " \t",
        "sixty\u2028one\x0b\x85\r two",
        "five hundred " * 300,
        "\u4e16\u754c",
        "twelve",
    ]
    found = translate(run, capsys, monkeypatch, "\n".join(lines).encode())
    assert [bool(line) for line in found] == [True, False, False, True, True, True, True]
    assert found[0] == found[-1]
    assert len(found[4].split()) > 20
    assert (
        translate(run, capsys, monkeypatch, "\n".join(lines).encode(), "--batch-size", 1) == found
    )


def test_n_best(run, capsys, monkeypatch):
    rows = [
        line.split("\t")
        for line in translate(run, capsys, monkeypatch, b"ninety\n\n", "--n-best", 3)
    ]
    assert [row[0] for row in rows] == ["1", "1", "1", "2"]
    scores = [float(row[1]) for row in rows[:3]]
    assert scores == sorted(scores, reverse=True)
    assert rows[0][2] == Translator.load(run).translate("ninety")


@pytest.mark.parametrize("kind", ["encoder", "decoder", "cross"])
def test_attention_plots(run, kind):
    figure = Translator.load(run).plot_attention("forty $ two $", kind)
    assert len(figure.axes) == 2
    figure.savefig(io.BytesIO())


def test_a_string_is_one_sentence(run):
    translator = Translator.load(run)
    assert translator.n_best("forty two", n_best=2) == translator.n_best(["forty two"], n_best=2)
    assert translator.log_probabilities("six", "6") == translator.log_probabilities(["six"], ["6"])
    assert translator.translate("  forty two\t") == translator.translate("forty two")


def test_a_line_on_a_pipe_is_answered_at_once(run):
    command = [sys.executable, "-m", "fusedformer", "translate", run]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        for line in ("twelve", "", "ninety"):
            child.stdin.write(f"{line}\n".encode())
            assert select.select([child.stdout], [], [], 300)[0]
            assert child.stdout.readline().decode() == Translator.load(run).translate(line) + "\n"
    assert child.returncode == 0


def test_log_probabilities_of_given_pairs(run, capsys, monkeypatch, tmp_path):
    sources = ["ninety", "six hundred one", "", "two " * 40]
    translator = Translator.load(run)
    targets = [*translator.translate(sources[:2]), "", "\u20ac" * 20]
    expected = []
    for pair in translator.tokenizer.encode_pairs(list(zip(sources, targets, strict=True))):
        source, labels = (Packed.of([[*x, END]], translator.model.embedding.device) for x in pair)
        log_p = translator.model(source, labels.shifted(BEGIN)).double().log_softmax(1)
        expected += [log_p.gather(1, labels.tokens[:, None]).sum().item(), len(labels.tokens)]
    (tmp_path / "targets").write_text("\n".join(targets))
    joined = "\n".join(map("\t".join, zip(sources, targets, strict=True)))
    for content, files in ((joined, []), ("\n".join(sources), [tmp_path / "targets"])):
        lines = translate(run, capsys, monkeypatch, content.encode(), "--score", *files)
        found = [float(x) for line in lines for x in line.split("\t")]
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-3)
    assert translator.n_best("ninety", alpha=0)[0][0].score == pytest.approx(expected[0], abs=1e-3)


def test_every_input_is_translated(run, capsys):
    once = run_cli(capsys, "translate", run, "--input", run.parent / "valid.words")[1]
    assert (
        run_cli(capsys, "translate", run, *["--input", run.parent / "valid.words"] * 2)[1]
        == 2 * once
    )


def test_impossible_requests_get_a_message(run, capsys, tmp_path):
    assert "alpha must be" in run_cli(capsys, "translate", run, "--alpha", 1000)[2]
    with mock.patch("torch.randn", side_effect=lambda *_: torch.empty(2**60, dtype=torch.int8)):
        code, _, error = run_cli(capsys, *train_arguments(write_text(tmp_path), tmp_path / "run"))
    assert (code, list(tmp_path.glob("run/*"))) == (1, [])
    assert "out of memory" in error


def score(capsys, tmp_path, hypothesis, *references, options=()):
    for index, text in enumerate((hypothesis, *references)):
        (tmp_path / str(index)).write_text(text)
        options = [*options, "--ref" if index else "--hyp", tmp_path / str(index)]
    return run_cli(capsys, "score", *options)[1].splitlines()


@pytest.mark.parametrize(
    ("text", "tokenisation"),
    [
        ("我们今天在 Berlin 的公园里散步。", "zh"),
        ("今日は公園を散歩しました。", "char"),
        ("วันนี้เราไปเดินเล่นที่สวน", "char"),
        ("오늘 우리는 공원에서 산책을 했다.", "13a"),
        ("Zwölf Männer üben für das Café in 北京.", "13a"),
    ],
)
def test_a_text_scores_100_against_itself(capsys, tmp_path, text, tokenisation):
    bleu, chrf = score(capsys, tmp_path, text, unicodedata.normalize("NFD", text) + "\n\n")
    assert (bleu.split()[2], chrf.split()[2]) == ("100.00", "100.00")
    assert f"tok:{tokenisation}|" in bleu


def test_every_reference_counts(capsys, tmp_path):
    texts = ["a b c d\ne f g h", "a b c d\nw x y z", "w x y z\ne f g h"]
    bleu = score(capsys, tmp_path, *texts, options=["--tokenize", "intl"])[0]
    assert bleu.startswith("BLEU = 100.00  nrefs:2|")
    assert "tok:intl" in bleu


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short", b"1\n", "short has 1;"),
        ("unmarked", "1\n2\n".encode("utf-16-le"), "unmarked, line 1: zero bytes, as in UTF-16"),
        ("unended mac", b"1\r2", "bare CR"),
        ("latin", b"1\nab\xe4\n", "latin, line 2, byte 3: not UTF-8"),
        ("wide", "1\n2\n".encode("utf-16"), "wide, line 1, byte 1: not UTF-8"),
        ("cut.gz", gzip.compress(b"1\n2\n", mtime=0)[:-9], "cut.gz is not a whole gzip file"),
        ("old mac", b"1\r2\r", "bare CR"),
        ("blank", b"\n\n", "no pair of lines with text"),
        ("missing", None, "No such file"),
    ],
)
def test_bad_files_are_named_and_leave_nothing_behind(tmp_path, capsys, name, content, message):
    (tmp_path / "source").write_text("one\ntwo\n")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    code, _, error = run_cli(
        capsys, *train_arguments((tmp_path / "source", tmp_path / name), tmp_path / "run")
    )
    assert code == 1
    assert message in error
    assert not list(tmp_path.glob("run/*"))


def test_dropped_pairs_are_counted_aloud(tmp_path, capsys):
    text = tmp_path / "source", tmp_path / "target"
    text[0].write_text("one\n\ntwo\n" + "six " * 40)
    text[1].write_text("1\n0\n2\n6")
    error = run_cli(capsys, *train_arguments(text, tmp_path / "run", max_steps=1, max_length=20))[2]
    assert "kept 2 pairs; dropped 1 with an empty side and 1 longer than 20 tokens" in error
    error = run_cli(capsys, *train_arguments(text, tmp_path / "other", vocab_size=5))[2]
    assert "need a vocab_size of" in error


def test_a_toml_file_sets_options_and_the_command_line_wins(tmp_path, capsys):
    write_text(tmp_path)
    config = tmp_path / "run.toml"
    config.write_text(
        'src = "train.words"\ntgt = "train.digits"\nout = "run"\n'
        "layers = 1\nd-ff = 8\nmax_steps = 0\n"
    )
    assert run_cli(capsys, "train", "--config", config, "--d-ff", 16)[0] == 0
    model = json.loads((tmp_path / "run" / "config.json").read_text())["model"]
    assert (model["layers"], model["d_ff"], model["d_model"]) == (1, 16, 128)
    config.write_text(config.read_text() + "layerz = 2\n")
    assert "unknown settings: layerz" in run_cli(capsys, "train", "--config", config)[2]


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    assert "has no config.json" in run_cli(capsys, "translate", tmp_path)[2]


def test_multi30k_by_name(tmp_path, capsys, monkeypatch):
    contents = dict(
        zip(("en", "de"), (path.read_bytes() for path in write_text(tmp_path, 20)), strict=True)
    )
    for stem in ("train", "val", "test_2016_flickr"):
        for language, content in contents.items():
            (tmp_path / f"{stem}.{language}.gz").write_bytes(gzip.compress(content))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv(multi30k.URL_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        try:
            assert "checksum" in run_cli(capsys, "download", "multi30k")[2]
            assert not list(tmp_path.glob("cache/*/*/*"))
            sums = {
                name: hashlib.sha256(contents[name[-2:]]).hexdigest() for name in multi30k.SHA256
            }
            monkeypatch.setattr(multi30k, "SHA256", sums)
            assert (
                run_cli(
                    capsys,
                    "train",
                    "--dataset",
                    "multi30k",
                    "--out",
                    tmp_path / "run",
                    "--max-steps",
                    0,
                )[0]
                == 0
            )
        finally:
            server.shutdown()
    assert {path.name for path in multi30k.default_folder().iterdir()} == set(sums)
