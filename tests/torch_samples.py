"""PyTorch's own sample inputs for the functions and modules that we replace.

Importing them changes global settings, so test_modules.py runs this file in a process of its own.
"""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import fusedformer as ff

MODULES = [
    "MultiheadAttention",
    "LayerNorm",
    "TransformerEncoderLayer",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "Transformer",
]
# torch's samples hold values up to 9, so logits reach the hundreds.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def with_gradients(function, args, kwargs, parameters=()):
    leaves = [
        x for x in (*args, *kwargs.values(), *parameters) if torch.is_tensor(x) and x.requires_grad
    ]
    result = function(*args, **kwargs)
    outputs = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
    if not outputs[0].requires_grad:
        return outputs
    cotangents = [
        torch.arange(x.numel()).cos().view(x.shape).bfloat16().to(x.dtype) for x in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)]


def assert_close(found, expected, dtype):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        size = max(theirs.abs().nan_to_num().max().item(), 1) if theirs.numel() else 1
        # Where a query sees nothing, torch's weights are NaN and ours are zero.
        ours = ours.where(~theirs.isnan(), theirs)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=TOLERANCE[dtype] * size, equal_nan=True, check_dtype=False
        )


def widened(x):
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "layer_norm"])
def test_function(name, dtype):
    (info,) = (info for info in op_db if info.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 4
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        out = getattr(ff, name)(*args, **kwargs)
        if kwargs.get("dropout_p"):
            kwargs = kwargs | {"dropout_p": 0.0}
        with sdpa_kernel(SDPBackend.MATH):
            wide = [widened(x) for x in args], {key: widened(x) for key, x in kwargs.items()}
            expected = with_gradients(getattr(torch.nn.functional, name), *wide)
        assert (out.shape, out.dtype) == (expected[0].shape, dtype)
        if dtype.itemsize > 2:
            assert_close(with_gradients(getattr(ff, name), args, kwargs), expected, dtype)
        else:
            assert_close([getattr(ff, name)(*args, **kwargs)], expected[:1], dtype)
    for bad in info.error_inputs("cpu") if info.error_inputs_func else ():
        with pytest.raises(bad.error_type):
            getattr(ff, name)(
                bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs
            )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_module(name, dtype, training):
    (info,) = (info for info in module_db if info.module_cls is getattr(torch.nn, name))
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=training, training=training
    )
    assert samples
    for sample in samples:
        torch.manual_seed(0)
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(dtype).train(training)
        for part in module.modules():
            if isinstance(part, torch.nn.Dropout):
                part.p = 0.0
            if isinstance(part, torch.nn.MultiheadAttention):
                part.dropout = 0.0
        inputs = (sample.forward_input.args, sample.forward_input.kwargs, list(module.parameters()))
        # With gradients on, torch stays off its fast path, which misreads float masks.
        # For a whole Transformer that path also zeroes the memory's padding, which we keep doing.
        with torch.set_grad_enabled(training or name != "Transformer"):
            expected = with_gradients(module, *inputs)
        with torch.set_grad_enabled(training):
            found = with_gradients(ff.patch(module), *inputs)
        assert_close(found, expected[: None if training else len(found)], dtype)
