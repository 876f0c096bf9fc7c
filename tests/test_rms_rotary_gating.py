"""RMS norm, the rotary embedding and the gated activations, against float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, check, leaf, on_backends, restrided
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing import plain

with_rms = on_backends("reference", "cpu", "triton", "cuda")
with_elementwise = on_backends("reference", "cpu", "triton")


def angles(*shape, dtype=torch.float32):
    turn = torch.rand(shape) * 6
    return {"cos": turn.cos().to(dtype), "sin": turn.sin().to(dtype)}


@with_rms
@pytest.mark.parametrize("shape", [(3, 1), (2, 5, 33), (300, 768), (2, 20001)], ids=str)
def test_rms_norm(backend, dtype, shape):
    x, weight = leaf(*shape, dtype=dtype, mean=1), leaf(shape[-1], dtype=dtype)
    check("rms_norm", {"input": x, "weight": weight}, normalized_shape=shape[-1:], eps=0.1)
    inputs = {"x": x, "residual": leaf(*shape, dtype=dtype), "weight": leaf(shape[-1])}
    check("add_rms_norm", inputs, eps=0.1, dropout_p=0.2, return_sum=True)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("weight_dtype", [None, torch.float32, torch.bfloat16, torch.float64])
def test_rms_norm_takes_what_torchs_takes(dtype, weight_dtype):
    x = torch.randn(3, 4, 5).to(dtype) / 1000
    weight = None if weight_dtype is None else torch.randn(4, 5).to(weight_dtype)
    torch.testing.assert_close(ff.rms_norm(x, (4, 5), weight), F.rms_norm(x, (4, 5), weight))


@with_elementwise
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(64, 32), (80, 10), (7, 3), (2, 1)])
def test_rotary(backend, dtype, interleaved, width, pairs):
    x = leaf(2, 9, 3, width, dtype=dtype).transpose(1, 2)
    check("rotary", {"x": x} | angles(9, pairs), interleaved=interleaved)
    check("rotary", {"x": x} | angles(2, 1, 9, pairs, dtype=dtype), interleaved=interleaved)
    assert ff.rotary(x, **angles(pairs)).transpose(1, 2).is_contiguous()


@with_elementwise
@given(
    shape=st.lists(st.integers(1, 4), max_size=4),
    pairs=st.integers(1, 20),
    layout=st.sampled_from(LAYOUTS),
    interleaved=st.booleans(),
    learned=st.booleans(),
)
def test_rotary_on_any_shape_and_layout(backend, shape, pairs, layout, interleaved, learned):
    torch.manual_seed(0)
    table_shape = [size if axis % 2 else 1 for axis, size in enumerate(shape)]
    tables = angles(*table_shape, pairs).items()
    inputs = {"x": restrided(leaf(*shape, 2 * pairs + 3), layout).requires_grad_()}
    inputs |= {name: restrided(x, layout).requires_grad_(learned) for name, x in tables}
    check("rotary", inputs, interleaved=interleaved)


@with_elementwise
@pytest.mark.parametrize("shape", [(50, 1), (3, 5, 33), (40, 1100)], ids=str)
@pytest.mark.parametrize("scale", [0.01, 3, 50])
def test_gated_activations(backend, dtype, shape, scale):
    gate, up = leaf(2, *shape, dtype=dtype, scale=scale)
    check("swiglu", {"gate": gate, "up": up})
    for approximate in ("none", "tanh"):
        check("geglu", {"gate": gate, "up": up}, approximate=approximate)


@with_elementwise
def test_swiglu_on_the_halves_of_one_projection(backend):
    gate, up = leaf(2, 7, 90).chunk(2, -1)
    check("swiglu", {"gate": gate, "up": up})
    for layout in LAYOUTS:
        check("swiglu", {"gate": restrided(gate, layout).requires_grad_(), "up": up})
    check("swiglu", {"gate": leaf(), "up": leaf()})
    extremes = torch.tensor([torch.nan, torch.inf, -1e30, 1e30, 0.0])
    torch.testing.assert_close(
        ff.swiglu(extremes, torch.ones(5)), plain.swiglu(extremes, torch.ones(5)), equal_nan=True
    )


@pytest.mark.parametrize(
    ("message", "call"),
    {
        "need twice as many": lambda: ff.rotary(leaf(2, 8), **angles(8)),
        "cos has shape": lambda: ff.rotary(leaf(2, 8), **angles(3, 4)),
        "sin must have shape": lambda: ff.rotary(leaf(2, 8), leaf(4), leaf(3)),
        "up must have shape": lambda: ff.swiglu(leaf(2, 8), leaf(8)),
        "approximate must be": lambda: ff.geglu(leaf(2), leaf(2), "fast"),
        "activation must be": lambda: ff.linear(leaf(2, 2), leaf(2, 2), activation="tanh"),
    }.items(),
)
def test_bad_arguments(message, call):
    with pytest.raises(ff.ArgumentError, match=message):
        call()
