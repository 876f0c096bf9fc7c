"""Choosing a backend, and refusing bad arguments before any kernel runs."""

import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import leaf, packed, qkv
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS, cpu


def test_explain_names_the_backend_and_the_reasons():
    inputs = qkv()
    before = torch.get_rng_state()
    found = ff.explain(ff.attention, **inputs, dropout_p=0.1)
    assert (found.backend, set(found.declined)) == ("cpu", {"triton", "cuda"})
    assert "not on an NVIDIA GPU" in found.declined["cuda"]
    assert found.startswith("backend: cpu\n")
    assert torch.equal(torch.get_rng_state(), before)
    assert ff.explain("layer_norm", leaf(2, 3), (3,)).backend == "cpu"
    assert (
        ff.explain("linear_cross_entropy", leaf(2, 3), leaf(5, 3), torch.tensor([0, 1])).backend
        == "cpu"
    )
    with pytest.raises(ValueError, match="op must be"):
        ff.explain("nonsense")


@pytest.mark.parametrize(
    ("options", "reason"), [({"dtype": torch.float64}, "float64"), ({"dim": 513}, "up to 512")]
)
def test_the_reference_serves_what_kernels_cannot(options, reason):
    inputs = qkv(**options)
    found = ff.explain(ff.attention, **inputs)
    assert found.backend == "reference"
    assert reason in found.declined["cpu"]
    with ff.use_backend("cpu"):
        assert ff.explain(ff.attention, **inputs).backend is None
        with pytest.raises(ff.BackendError, match=reason):
            ff.attention(**inputs)


def test_use_backend_nests_and_stays_in_its_thread():
    def chosen():
        return ff.explain(ff.masked_softmax, torch.zeros(2)).backend

    elsewhere = []
    with ff.use_backend("reference"):
        with ff.use_backend("cpu"):
            assert chosen() == "cpu"
        thread = threading.Thread(target=lambda: elsewhere.append(chosen()))
        thread.start()
        thread.join()
        assert chosen() == "reference"
    assert [chosen(), *elsewhere] == ["cpu", "cpu"]
    with pytest.raises(ValueError, match="unknown backend"), ff.use_backend("tpu"):
        pass


def test_a_backward_pass_uses_the_backend_of_its_forward():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op.name(), args[-1]) if op.namespace == "fusedformer" else None)
            return op(*args, **kwargs or {})

    with ff.use_backend("triton"):
        out = ff.masked_softmax(leaf(2, 3).to("cuda" if torch.cuda.is_available() else "cpu"))
    with Record():
        out.sum().backward()
    assert [call for call in seen if call] == [("fusedformer::softmax_backward", "triton")]


def test_a_library_that_fails_to_load_is_not_passed_over():
    broken = cpu.CpuBackend()
    broken.library_path = lambda: Path("missing.so")
    with mock.patch.dict(BACKENDS, cpu=broken), pytest.raises(ImportError, match=r"missing\.so"):
        ff.masked_softmax(torch.zeros(3))


BAD_ATTENTION = {
    "k and v must have the same length": lambda: {"v": leaf(2, 2, 52, 16)},
    "same batch size": lambda: {"k": leaf(1, 2, 53, 16)},
    "same head size": lambda: {"k": leaf(2, 2, 53, 8)},
    "same number of heads": lambda: {"k": leaf(2, 1, 53, 16)},
    "must divide": lambda: {"q": leaf(2, 3, 37, 16)},
    r"must be \(batch": lambda: {"q": leaf(2, 37, 16)},
    "v has dtype": lambda: {"v": leaf(2, 2, 53, 16).half()},
    "k is on meta": lambda: {"k": leaf(2, 2, 53, 16).to("meta")},
    "q must be float32": lambda: {"q": leaf(2, 2, 37, 16).long()},
    "mask must be bool": lambda: {"mask": torch.ones(53)},
    "mask has shape": lambda: {"mask": torch.ones(52, dtype=torch.bool)},
    "bias must be float": lambda: {"bias": torch.ones(53, dtype=torch.bool)},
    "bias has shape": lambda: {"bias": torch.ones(1, 1, 1, 1, 53)},
    "sinks must have shape": lambda: {"sinks": torch.ones(3)},
    "window must be": lambda: {"window": (-1, 0)},
    "softcap must be": lambda: {"softcap": 0.0},
    "dropout_p must be": lambda: {"dropout_p": -0.1},
    "the limit is": lambda: dict.fromkeys("kv", leaf(2, 2, 1, 16).expand(2, 2, 1 << 30, 16)),
}


@pytest.mark.parametrize("message", BAD_ATTENTION)
def test_bad_attention_arguments(backend, message):
    with pytest.raises(ff.ArgumentError, match=message):
        ff.attention(**qkv(dtype=torch.float32) | BAD_ATTENTION[message]())


BAD_CALLS = {
    "cu_seqlens_q must hold": lambda: ff.varlen_attention(
        **packed([2], [2]) | {"cu_seqlens_q": torch.tensor([0, 2])}
    ),
    "cu_seqlens_k has 3": lambda: ff.varlen_attention(**packed([2], [1, 1])),
    "max_seqlen_k": lambda: ff.varlen_attention(**packed([2], [2]) | {"max_seqlen_k": -1}),
    "mask has shape": lambda: ff.masked_softmax(leaf(2, 3), leaf(2, 2, 3)),
    "mask must be float": lambda: ff.masked_softmax(leaf(2, 3), leaf(3).long()),
    "normalized_shape": lambda: ff.layer_norm(leaf(2, 3), (2,)),
    "weight must have shape": lambda: ff.layer_norm(leaf(2, 3), (3,), leaf(2)),
    "bias has dtype": lambda: ff.layer_norm(leaf(2, 3), (3,), None, leaf(3).double()),
    "x and residual": lambda: ff.add_layer_norm(leaf(2, 3), leaf(3)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_other_bad_arguments(backend, message):
    with pytest.raises(ff.ArgumentError, match=message):
        BAD_CALLS[message]()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale", lambda x, value: ff.attention(x, x, x, scale=value)),
        ("scale", lambda x, value: ff.scaled_dot_product_attention(x, x, x, scale=value)),
        ("scale", lambda x, value: ff.masked_softmax(x, scale=value)),
        ("softcap", lambda x, value: ff.attention(x, x, x, softcap=value)),
        ("dropout_p", lambda x, value: ff.masked_softmax(x, dropout_p=value)),
    ],
)
@pytest.mark.parametrize("value", [torch.nn.Parameter(torch.tensor(0.5)), 1e38, 1e39, torch.nan])
def test_odd_scalars_are_refused(name, call, value):
    with pytest.raises(ff.ArgumentError, match=name):
        call(leaf(1, 1, 4, 8), value)


def test_report_and_explain_see_every_call_of_a_model():
    model = ff.patch(torch.nn.Transformer(16, 2, 1, 1, 32, batch_first=True))
    x = leaf(2, 5, 16)
    with ff.report() as outer:
        with ff.report() as found:
            model(x, x).sum().backward()
        ff.layer_norm(x.double(), 16)
    assert (found.calls["attention", "cpu"], found.calls["layer_norm", "cpu"]) == (3, 7)
    assert outer.calls - found.calls == {("layer_norm", "reference"): 1}
    assert re.search(r"layer_norm +reference +1 +no kernel computes in torch.float64", str(outer))
    explanation = ff.explain(model, x, x)
    assert (explanation.backend, explanation.calls) == ("cpu", found.calls)
    assert "(attention, 3 of" in explanation
