"""`fusedformer tune` promotes a backend only if it is right, and faster."""

from unittest import mock

import backends
import numpy as np
import pytest
import torch
from helpers import qkv
from runs import run_cli

import fusedformer as ff
from fusedformer.benchmarks import ranking
from fusedformer.benchmarks.timing import Session
from fusedformer.kernels.backends import BACKENDS, dispatch, table

SESSION = Session(torch.device("cpu"), quick=True)


@pytest.fixture
def rules_file(tmp_path, monkeypatch):
    yield tmp_path / "dispatch.json"
    monkeypatch.undo()
    table.rules.cache_clear()


def rank(monkeypatch, path, seconds, *traits):
    """Ranks one class, with made-up times, and puts the rules in force."""
    kind = next(x for x in ranking.call_classes(True) if {*traits} <= {*x.traits})
    with (
        mock.patch.object(ranking, "call_classes", return_value=[kind]),
        mock.patch.object(ranking, "candidates", return_value=tuple(seconds)),
        mock.patch.object(
            ranking, "interleaved", lambda works, *_: {x: np.array([seconds[x]]) for x in works}
        ),
    ):
        (found,) = ranking.rank_backends(SESSION, 600, path)
    monkeypatch.setenv(table.VARIABLE, str(path))
    table.rules.cache_clear()
    dispatch.plans.clear()
    return found


@pytest.mark.parametrize("on_gpu", [False, True])
def test_samples_have_the_traits_of_their_class(on_gpu):
    def leaf(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def traits_of(kind, sample):
        dispatch.plans.clear()
        with mock.patch.object(table, "order", side_effect=LookupError) as order:
            with pytest.raises(LookupError):
                getattr(ff, kind.op)(**sample(leaf, 16 if on_gpu else 1))
            return {*order.call_args.args[1]}

    for kind in ranking.call_classes(on_gpu):
        if (kind.dtype, kind.mode) == ("bf16", "training"):
            assert all(traits_of(kind, sample) >= {*kind.traits} for sample in kind.samples), kind


@pytest.mark.parametrize(("torchs_time", "winner"), [(0.5, "torch"), (0.97, "cpu"), (2, "cpu")])
def test_only_a_clear_win_changes_the_choice(monkeypatch, rules_file, torchs_time, winner):
    rank(monkeypatch, rules_file, {"cpu": 1, "torch": torchs_time}, "fp32", "plain", "short")
    assert ff.explain(ff.attention, **qkv(dtype=torch.float32)).backend == winner
    assert ff.explain(ff.attention, **qkv(queries=1, dtype=torch.float32)).backend == "cpu"


def test_torch_is_timed_but_never_promoted_for_options(monkeypatch, rules_file):
    found = rank(monkeypatch, rules_file, {"cpu": 1, "torch": 0.1}, "fp32", "with options", "short")
    assert found.use == ["cpu"]
    assert found.seconds["torch"] < found.seconds["cpu"]


@pytest.mark.parametrize("spoiled", [False, True])
def test_cuda_is_promoted_only_if_it_is_right(monkeypatch, rules_file, spoiled):
    backward = BACKENDS["cuda"].attention_backward

    def wrong_backward(call, *rest):
        backward(call._replace(scale=1.1 * call.scale), *rest)

    with backends.cuda_library.activate("sm_80"):
        if spoiled:
            monkeypatch.setitem(vars(BACKENDS["cuda"]), "attention_backward", wrong_backward)
        found = rank(monkeypatch, rules_file, {"cpu": 1, "cuda": 0.5}, "bf16", "plain", "short")
        chosen = ff.explain(ff.attention, **qkv(dtype=torch.bfloat16)).backend
        monkeypatch.undo()
    assert (chosen, "cuda" in found.faults) == ("cpu" if spoiled else "cuda", spoiled)


def test_a_second_run_adds_to_the_first(monkeypatch, rules_file):
    for size in ("up to 128", "up to 64"):
        rank(monkeypatch, rules_file, {"cpu": 1}, "fp32", "plain", "short", size)
    assert [rule["when"][5] for rule in table.read_rules(rules_file)] == ["up to 64", "up to 128"]


def test_the_command(rules_file, capsys):
    kinds = [
        x for x in ranking.call_classes(False) if x.traits[1:] == ["fp32", "training", "small"]
    ]
    with mock.patch.object(ranking, "call_classes", return_value=kinds):
        code, out, _ = run_cli(capsys, "tune", "--device=cpu", f"--dispatch={rules_file}")
    assert code == 0
    assert len(table.read_rules(rules_file)) == len(kinds) == out.count("; torch ")
    assert f"{table.VARIABLE}={rules_file}" in out

    rules_file.write_text("notes")
    code, _, error = run_cli(capsys, "tune", "--device=cpu", f"--dispatch={rules_file}")
    assert (code, rules_file.read_text()) == (1, "notes")
    assert "not a dispatch table" in error
