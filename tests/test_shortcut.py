"""A repeated call skips most of its Python, and must give what the whole way gives."""

import math
from unittest import mock

import pytest
import torch
from helpers import LAYOUTS, on_backends, restrided

import fusedformer as ff
from fusedformer.kernels.backends import dispatch
from fusedformer.kernels.ops.kernel import Op

ROW, SQUARE, HEADS = (8,), (8, 8), (2, 2, 8, 8)
CALLS = {
    "attention": (lambda *x: ff.attention(*x[:3], bias=x[3], causal=True), [HEADS] * 3 + [SQUARE]),
    "sdpa": (ff.scaled_dot_product_attention, [HEADS] * 3 + [SQUARE]),
    "softmax": (ff.masked_softmax, [HEADS, ROW]),
    "layer_norm": (lambda x, *rest: ff.layer_norm(x, 8, *rest), [HEADS, ROW, ROW]),
    "rms_norm": (lambda x, weight: ff.rms_norm(x, (8,), weight), [HEADS, ROW]),
    "sum": (lambda *x: ff.add_layer_norm(*x, return_sum=True), [HEADS, HEADS, ROW, ROW]),
    "linear": (lambda *x: ff.linear(*x, activation="gelu"), [HEADS, SQUARE, ROW]),
    "rotary": (ff.rotary, [HEADS, (8, 4), (8, 4)]),
    "swiglu": (ff.swiglu, [HEADS, HEADS]),
}


@pytest.fixture(params=CALLS)
def repeated(request):
    """A function that has been called often, with one tensor for all inputs of a shape."""
    function, shapes = CALLS[request.param]
    alike = {shape: torch.randn(shape) for shape in shapes}
    with ff.use_backend("cpu"):
        for _ in range(3):
            function(*(alike[shape] for shape in shapes))
        yield function, [torch.randn(shape) for shape in shapes]


def outcome(function, inputs):
    try:
        return function(*inputs)
    except (RuntimeError, TypeError):
        return None


def the_whole_way(function, inputs):
    with ff.report():
        return outcome(function, inputs)


def test_new_tensors_of_the_same_kind_reach_no_op(repeated):
    function, inputs = repeated
    expected = the_whole_way(function, inputs)
    with mock.patch.object(Op, "__call__", side_effect=AssertionError):
        found = function(*inputs)
    assert "impossible" not in dispatch.plans.values()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_any_other_tensor_goes_the_whole_way(repeated):
    function, inputs = repeated
    changes = [
        *(lambda x, layout=layout: restrided(x, layout) for layout in LAYOUTS),
        lambda x: x.mT if x.dim() > 1 else x.flip(0),
        lambda x: x[..., :3],
        lambda x: x.view(torch.int32),
        lambda x: x.half(),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: x.tolist(),
        lambda x: torch._neg_view(x),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.clone().requires_grad_(),
        lambda x: None,
    ]
    for place, x in enumerate(inputs):
        for change in changes:
            changed = [*inputs[:place], change(x), *inputs[place + 1 :]]
            expected = the_whole_way(function, changed)
            for found in [outcome(function, changed) for _ in range(3)]:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
                assert getattr(found, "requires_grad", 0) == getattr(expected, "requires_grad", 0)


def test_values_that_change_are_not_remembered():
    x, scale = torch.randn(3, 50), torch.tensor(1.0)
    for value in range(5):
        found = ff.masked_softmax(x, scale=scale.fill_(value))
        torch.testing.assert_close(found, (x * value).softmax(-1))
    dropped = [ff.masked_softmax(x, dropout_p=0.5) for _ in range(5)]
    assert not torch.equal(dropped[-1], dropped[-2])


@on_backends("triton", "cuda")
@pytest.mark.parametrize("name", [name for name in CALLS if name != "linear"])
def test_on_a_gpu_backend(backend, name):
    """A plan depends on strides and alignment, so other ones must not meet its shortcut."""
    function, shapes = CALLS[name]

    def fresh(offset=0):
        flat = [torch.randn(offset + math.prod(x), dtype=torch.bfloat16) for x in shapes]
        return [x[offset:].view(shape) for x, shape in zip(flat, shapes, strict=True)]

    for inputs in (fresh(), fresh(1), [x.mT if x.dim() == 4 else x for x in fresh()]):
        expected = the_whole_way(function, inputs)
        assert expected is not None
        for _ in range(3):
            torch.testing.assert_close(function(*inputs), expected, rtol=0, atol=0)
    inputs = fresh()
    expected = the_whole_way(function, inputs)
    with mock.patch.object(Op, "__call__", side_effect=AssertionError):
        torch.testing.assert_close(function(*inputs), expected, rtol=0, atol=0)
