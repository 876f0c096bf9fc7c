"""The backend "torch", and the table that sends it the calls which it serves best."""

import json
from unittest import mock

import pytest
import torch
from helpers import check, leaf, packed, qkv
from torch.testing import assert_close

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS, table
from fusedformer.testing import plain

H100, T4 = ("cuda", "sm_90"), ("cuda", "sm_75", "before sm_80")
AMX, APPLE = ("cpu", "amx"), ("mps",)


@pytest.fixture
def on_torch():
    with ff.use_backend("torch"):
        yield


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (30, 30), (20, 45), (45, 20)])
@pytest.mark.parametrize(
    "options",
    [
        lambda dtype: {},
        lambda dtype: {"causal": True},
        lambda dtype: {"window": (7, 2), "scale": 0.3},
        lambda dtype: {"mask": torch.tensor([True, False]).view(2, 1, 1, 1)},
        lambda dtype: {"bias": leaf(4, 1, 1, dtype=dtype).detach(), "causal": True},
    ],
)
def test_attention(on_torch, dtype, options, queries, keys):
    check("attention", qkv(2, 4, queries, keys, kv_heads=2, dtype=dtype), **options(dtype))


def test_the_other_ops(on_torch):
    x, weight = leaf(9, 40), leaf(40)
    check("masked_softmax", {"x": x, "mask": torch.rand(9, 1) < 0.7}, causal=True)
    check("add_layer_norm", {"x": x, "residual": leaf(9, 40), "weight": weight}, return_sum=True)
    check("rms_norm", {"input": x, "weight": weight}, normalized_shape=(40,))
    check("swiglu", {"gate": x, "up": leaf(9, 40)})


def test_second_derivatives(on_torch):
    inputs = qkv()

    def second(module):
        out = module.attention(**inputs, causal=True)
        (slope,) = torch.autograd.grad(out.square().sum(), inputs["q"], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*inputs.values()])

    assert_close(second(ff), second(plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("dropout", lambda: ff.attention(**qkv(), dropout_p=0.1)),
        ("scale", lambda: ff.attention(**qkv(), scale=0.0, causal=True)),
        ("another dtype", lambda: ff.attention(**qkv(dtype=torch.float16), bias=leaf(37, 53))),
        ("packed", lambda: ff.varlen_attention(**packed([2], [2]))),
        ("width of 1", lambda: ff.layer_norm(leaf(3, 1), 1)),
        ("16 bits", lambda: ff.layer_norm(leaf(3, 8).bfloat16(), 8, leaf(8).bfloat16())),
    ],
)
def test_it_gets_nothing_that_it_is_known_to_get_wrong(on_torch, reason, call):
    with pytest.raises(ff.BackendError, match=reason):
        call()


@pytest.mark.parametrize(
    ("device", "dtype", "length", "options", "backend"),
    [
        (H100, torch.bfloat16, 600, {}, "torch"),
        (H100, torch.float16, 600, {"causal": True}, "torch"),
        (H100, torch.bfloat16, 60, {}, "cpu"),
        (H100, torch.float32, 600, {}, "cpu"),
        (H100, torch.bfloat16, 600, {"dropout_p": 0.1}, "cpu"),
        (H100, torch.bfloat16, 600, {"window": (9, 0)}, "cpu"),
        (H100, torch.bfloat16, 600, {"scale": -1.0}, "cpu"),
        (T4, torch.float16, 60, {"mask": torch.tensor(True)}, "torch"),
        (T4, torch.float16, 60, {"dropout_p": 0.1}, "cpu"),
        (AMX, torch.bfloat16, 600, {}, "torch"),
        (AMX, torch.float32, 600, {}, "cpu"),
    ],
)
def test_the_table(device, dtype, length, options, backend):
    """The CPU's kernel stands in for the device's own."""
    x = torch.zeros(1, 1, length, 8, dtype=dtype)
    with mock.patch.object(table, "device_traits", return_value=device):
        assert ff.explain(ff.attention, x, x, x, **options).backend == backend


def test_a_device_without_kernels_gets_torchs_fused_ops():
    x = torch.zeros(1, 1, 9, 8)
    with (
        mock.patch.object(table, "device_traits", return_value=APPLE),
        mock.patch.object(BACKENDS["cpu"], "declines", return_value="the tensors are on mps"),
        mock.patch.object(BACKENDS["triton"], "declines", return_value="no GPU"),
        ff.report() as found,
    ):
        ff.layer_norm(ff.scaled_dot_product_attention(x, x, x, is_causal=True), 8)
        ff.linear_cross_entropy(x[0, 0], x[0, 0], torch.arange(9))
    assert {backend for _, backend in found.calls} == {"torch"}
    assert "the tensors are on mps" in str(found)


def test_a_users_rules_come_first(tmp_path, monkeypatch):
    path = tmp_path / "dispatch.json"
    path.write_text(json.dumps([{"when": ["layer_norm", "small"], "use": ["torch"]}]))
    monkeypatch.setenv(table.VARIABLE, str(path))
    monkeypatch.setattr(table, "rules", table.rules.__wrapped__)
    found = [ff.explain(ff.layer_norm, torch.ones(rows, 64), 64).backend for rows in (2, 2000)]
    assert found == ["torch", "cpu"]
    for text in ("[", '[{"when": []}]', '[{"when": [], "use": ["tpu"]}]'):
        path.write_text(text)
        with pytest.raises(ImportError, match=r"dispatch\.json"):
            table.rules()
