import pytest
import torch
from helpers import LAYOUTS, check, leaf, restrided
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing import plain
from fusedformer.testing.accuracy import differentiate

OPTIONS = {
    "plain": lambda: {},
    "bool mask": lambda: {"mask": torch.rand(2, 1, 19, 75) < 0.7, "scale": 0.3},
    "additive mask": lambda: {"mask": leaf(3, 1, 75), "scale": -2.0},
    "scale 0": lambda: {"mask": leaf(19, 75), "scale": 0.0, "causal": True},
    "causal": lambda: {"causal": True},
    "dropout": lambda: {"dropout_p": 0.3, "causal": True, "mask": torch.rand(75) < 0.9},
    "0-D mask": lambda: {"mask": torch.tensor(True)},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(backend, dtype, option):
    check("masked_softmax", {"x": leaf(2, 3, 19, 75, dtype=dtype, scale=3)}, **OPTIONS[option]())


@pytest.mark.parametrize("width", [1, 7, 32, 128, 1000, 1025, 4100, 70000])
def test_any_width(backend, dtype, width):
    x = leaf(3, width, dtype=dtype, scale=3)
    check("masked_softmax", {"x": x}, mask=torch.rand(width) < 0.9, dropout_p=0.1, causal=True)
    check("masked_softmax", {"x": x})


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [((9,), (9,)), ((2, 3, 2, 5, 9), (2, 1, 1, 5, 9)), ((2, 3, 2, 2, 5, 9), (1, 1, 1, 2, 1, 9))],
)
def test_any_number_of_axes(backend, shape, mask_shape):
    check("masked_softmax", {"x": leaf(*shape)}, mask=leaf(*mask_shape), dropout_p=0.2)


def test_no_axes_and_no_elements(backend):
    assert ff.masked_softmax(torch.tensor(3.0)) == 1
    for shape in ((0, 4), (4, 0)):
        assert differentiate(ff.masked_softmax, {"x": leaf(*shape)})["d_x"].shape == shape


def test_rows_with_nothing_visible_are_zero(backend, dtype):
    x = leaf(40, 9, dtype=dtype)
    mask = torch.arange(40)[:, None] >= 31
    for options in ({"causal": True}, {"mask": mask}, {"mask": mask.float().log()}):
        check("masked_softmax", {"x": x}, **options)
        assert not any(
            y[:31].any() for y in differentiate(ff.masked_softmax, {"x": x} | options).values()
        )


@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_of_very_low_values_is_uniform(backend, low):
    inputs = {"x": leaf(3, 50), "mask": torch.tensor([[0], [low], [0]])}
    torch.testing.assert_close(
        differentiate(ff.masked_softmax, inputs), differentiate(plain.masked_softmax, inputs)
    )


def test_extreme_values(backend):
    check("masked_softmax", {"x": leaf(5, 45, scale=1e10)}, scale=0.3)
    check("masked_softmax", {"x": leaf(5, 45, mean=-500)})
    check("masked_softmax", {"x": leaf(5, 45, scale=1e4, dtype=torch.float16)}, scale=50.0)


def test_nan_stays_in_its_row(backend, dtype):
    x = torch.randn(40, 40).to(dtype)
    x[2, 1] = torch.nan
    nan = ff.masked_softmax(x, causal=True).isnan()
    assert torch.equal(nan, (torch.arange(40) == 2)[:, None].expand(40, 40))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_act_as_a_dense_copy(backend, dtype, layout):
    x, mask = leaf(2, 3, 9, 48, dtype=dtype), torch.rand(3, 9, 48) < 0.8
    d_out = torch.randn_like(x)
    expected = ff.masked_softmax(x, mask)
    awkward = restrided(x, layout).requires_grad_()
    found = ff.masked_softmax(awkward, restrided(mask, layout))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, awkward, restrided(d_out, layout)),
        torch.autograd.grad(expected, x, d_out),
    )
    assert torch.equal(awkward, x)


def test_offsets_past_2_to_the_31(kernel_backend):
    storage = torch.empty((1 << 31) + 2048, dtype=torch.float16)
    x = storage.as_strided((3, 40), ((1 << 30) + 512, 1)).normal_().detach().requires_grad_()
    check("masked_softmax", {"x": x})
    check("layer_norm", {"input": x}, normalized_shape=(40,))


@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    width=st.integers(2, 300),
    causal=st.booleans(),
    p=st.sampled_from([0.0, 0.5]),
)
def test_random_calls(kernel_backend, shape, width, causal, p):
    torch.manual_seed(width)
    mask = torch.rand(shape[-1], width) < 0.8
    check("masked_softmax", {"x": leaf(*shape, width)}, mask=mask, causal=causal, dropout_p=p)
