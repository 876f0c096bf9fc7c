"""From raw text to scores."""

import gzip
import hashlib
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from runs import run_cli, train_arguments, write_text

from fusedformer.cli import main
from fusedformer.transformer import Translator
from fusedformer.transformer.data import multi30k
from fusedformer.transformer.data.text import read_lines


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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", b"a b\n\nc\n"),
        ("bom", b"\xef\xbb\xbfa b\n\nc\n"),
        ("crlf", b"a b\r\n\r\nc\r\n"),
        ("unended", b"a b\n\nc"),
        ("zipped.gz", gzip.compress(b"a b\n\nc\n", mtime=0)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name)) == ["a b", "", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short", b"1\n", "short has 1;"),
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
