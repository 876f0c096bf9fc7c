import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, check, leaf, restrided
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate


def parameters(*shape, dtype=torch.float32):
    return {"weight": leaf(*shape, dtype=dtype, mean=1), "bias": leaf(*shape, dtype=dtype)}


def added(*shape, dtype=torch.float32):
    inputs = {"x": leaf(*shape, dtype=dtype), "residual": leaf(*shape, dtype=dtype)}
    return inputs | parameters(shape[-1], dtype=dtype)


@pytest.mark.parametrize("width", [1, 7, 64, 768, 1000, 4100, 9000, 70000])
def test_any_width(backend, dtype, width):
    inputs = {"input": leaf(5, width, dtype=dtype, mean=3)} | parameters(width, dtype=dtype)
    check("layer_norm", inputs, normalized_shape=(width,))
    check("add_layer_norm", added(3, width, dtype=dtype), dropout_p=0.2, return_sum=True)


@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
@pytest.mark.parametrize("row", [(40,), (3, 4, 5)])
def test_optional_parameters_and_several_axes(backend, absent, row):
    inputs = {"input": leaf(2, 3, *row)} | parameters(*row) | dict.fromkeys(absent)
    check("layer_norm", inputs, normalized_shape=row, eps=0.1)


@pytest.mark.parametrize("width", [768, 20000])
def test_a_mean_that_dwarfs_the_deviation(backend, width):
    x = leaf(4, width, mean=1e4)
    found = differentiate(ff.layer_norm, {"input": x, "normalized_shape": (width,)})
    exact = differentiate(F.layer_norm, {"input": x.double(), "normalized_shape": (width,)})
    # Far closer than plain fp32, which errs by 1e-3 here.
    torch.testing.assert_close(found, exact, check_dtype=False, atol=5e-6, rtol=0)


def test_parameter_gradients_are_summed_in_fp32(backend):
    x = leaf(4000, 16, dtype=torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32):
        inputs = parameters(16, dtype=dtype)
        check("layer_norm", {"input": x} | inputs, normalized_shape=(16,))
        out = ff.layer_norm(x, (16,), **inputs)
        out.backward(torch.ones_like(out))
        assert out.dtype == torch.bfloat16
        assert torch.equal(inputs["bias"].grad, torch.full((16,), 4000, dtype=dtype))


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("return_sum", [False, True])
def test_residual_and_dropout(backend, dtype, p, return_sum):
    check("add_layer_norm", added(3, 11, 96, dtype=dtype), dropout_p=p, return_sum=return_sum)


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_a_narrow_x_on_an_fp32_residual(backend, dtype, p):
    inputs = added(9, 50) | {"x": leaf(9, 50, dtype=dtype)}
    check("add_layer_norm", inputs, dropout_p=p, return_sum=True)
    assert ff.add_layer_norm(**inputs).dtype == torch.float32


@pytest.mark.parametrize("only", ["x", "residual", "weight", "bias"])
def test_one_input_needs_a_gradient(backend, only):
    inputs = {name: x.detach().requires_grad_(name == only) for name, x in added(9, 50).items()}
    check("add_layer_norm", inputs, dropout_p=0.2)


def test_only_the_sum_is_used(backend):
    inputs = added(9, 50)
    ff.add_layer_norm(**inputs, return_sum=True)[1].sum().backward()
    assert torch.equal(inputs["x"].grad, torch.ones(9, 50))
    assert torch.equal(inputs["residual"].grad, torch.ones(9, 50))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(48,), (9, 48), (1, 1, 48), (2, 1, 48), (2, 5, 48)])
def test_any_strides_act_as_a_dense_copy(backend, dtype, layout, shape):
    dense = added(*shape, dtype=dtype)
    awkward = {name: restrided(x, layout).requires_grad_() for name, x in dense.items()}
    d_outs = [torch.randn_like(dense["x"]) for _ in range(2)]
    expected, found = (ff.add_layer_norm(**x, return_sum=True) for x in (dense, awkward))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, [*awkward.values()], [restrided(x, layout) for x in d_outs]),
        torch.autograd.grad(expected, [*dense.values()], d_outs),
    )
    assert all(torch.equal(awkward[name], dense[name]) for name in dense)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_no_elements(backend, shape):
    found = differentiate(ff.add_layer_norm, added(*shape))
    assert found["output"].shape == shape
    assert not found["d_weight"].any()


def test_16_bit_values_convert_as_in_torch(kernel_backend, dtype):
    """Adding zero passes every bit pattern through the conversions; adding 1/3 tests rounding."""
    x = torch.arange(1 << 16).to(torch.int16).view(torch.float16 if dtype.itemsize == 4 else dtype)
    x = x[(x.abs() > 1e-37) | x.isnan()][:64000].view(-1, 64).to(dtype)
    for other in (torch.zeros_like(x), torch.full_like(x, 1 / 3), x):
        total = ff.add_layer_norm(x, other, return_sum=True)[1]
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


@given(rows=st.integers(1, 70), width=st.integers(4, 600), p=st.sampled_from([0.0, 0.5]))
def test_random_calls(kernel_backend, rows, width, p):
    torch.manual_seed(width)
    check("add_layer_norm", added(rows, width), dropout_p=p, return_sum=True)
