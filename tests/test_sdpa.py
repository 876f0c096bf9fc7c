"""The drop-in against torch's math backend."""

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate, judge


@pytest.fixture(autouse=True)
def _math_in_the_same_dtype():
    """The tolerance rule compares with that. By default the math backend widens to fp32."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    yield
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def assert_matches_math(shapes, dtype=torch.float16, their_mask=None, **options):
    inputs = {
        name: leaf(*shape, dtype=dtype)
        for name, shape in zip(("query", "key", "value"), shapes, strict=True)
    }
    found = differentiate(ff.scaled_dot_product_attention, inputs | options)
    if their_mask is not None:
        options |= {"attn_mask": their_mask, "is_causal": False}
    with sdpa_kernel(SDPBackend.MATH):
        rounded = differentiate(F.scaled_dot_product_attention, inputs | options)
        wide = {name: x.double() for name, x in inputs.items()}
        exact = differentiate(F.scaled_dot_product_attention, wide | options)
    for name in exact:
        assert found[name].dtype == rounded[name].dtype
        assert judge(found[name], rounded[name], exact[name], dtype).share <= 1, name


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4)],
        [(3, 5, 8), (3, 7, 8), (3, 7, 4)],
        [(2, 2, 2, 5, 8), (2, 2, 2, 7, 8), (2, 2, 2, 7, 8)],
        [(2, 3, 5, 8), (1, 3, 7, 8), (2, 1, 7, 8)],
        [(1, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
        [(2, 3, 5, 8), (7, 8), (7, 8)],
        [(2, 1, 2, 5, 8), (2, 1, 7, 8), (2, 7, 8)],
    ],
    ids=str,
)
def test_any_batch_axes(backend, shapes):
    assert_matches_math(shapes, is_causal=True)
    batch = torch.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
    assert_matches_math(shapes, attn_mask=leaf(*batch[:1], *[1] * len(batch[1:]), 5, 7))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 1), (2, 3)])
def test_grouped_heads(backend, key_heads, value_heads):
    assert_matches_math(
        [(1, 6, 5, 8), (1, key_heads, 7, 8), (1, value_heads, 7, 8)], enable_gqa=True
    )


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_both_causal_alignments(backend, queries, keys):
    shapes = [(1, 2, queries, 8), (1, 2, keys, 8), (1, 2, keys, 8)]
    ones, mask = torch.ones(queries, keys, dtype=torch.bool), torch.rand(queries, keys) < 0.8
    assert_matches_math(shapes, their_mask=ones.tril() & mask, attn_mask=mask, is_causal=True)
    assert_matches_math(shapes, their_mask=ones.tril(), attn_mask=causal_upper_left(queries, keys))
    assert_matches_math(
        shapes, their_mask=ones.tril(keys - queries), attn_mask=causal_lower_right(queries, keys)
    )


@pytest.mark.parametrize("shape", [(), (7,), (5, 7)])
def test_float64_takes_an_fp32_mask(shape):
    assert_matches_math(
        [(2, 5, 8), (2, 7, 8), (2, 7, 8)], torch.float64, attn_mask=torch.randn(shape)
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"key": torch.zeros(2, 4, 7, 9)},
        {"key": torch.zeros(2, 2, 7, 8), "value": torch.zeros(2, 2, 7, 8)},
        {"key": torch.zeros(2, 3, 7, 8), "value": torch.zeros(2, 3, 7, 8), "enable_gqa": True},
        {"value": torch.zeros(3, 4, 7, 8)},
        {"value": torch.zeros(2, 4, 6, 8)},
        {"value": torch.zeros(2, 4, 7, 8).half()},
        {"query": torch.zeros(8)},
        {"query": [1.0]},
        {"attn_mask": torch.zeros(5, 6)},
        {"attn_mask": torch.zeros(5, 7).long()},
        {"attn_mask": torch.zeros(5, 7).double()},
        {"dropout_p": 1.5},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_errors_have_torchs_type_and_name_the_argument(changes):
    inputs = {
        "query": torch.zeros(2, 4, 5, 8),
        "key": torch.zeros(2, 4, 7, 8),
        "value": torch.zeros(2, 4, 7, 8),
    }
    with sdpa_kernel(SDPBackend.MATH), pytest.raises((RuntimeError, TypeError)) as theirs:
        F.scaled_dot_product_attention(**inputs | changes)
    with pytest.raises(theirs.type, match=next(iter(changes))):
        ff.scaled_dot_product_attention(**inputs | changes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dropout_p": 0.1},
        {"attn_mask": torch.zeros(5, 5)},
        {"attn_mask": torch.zeros(3, 5, 5)},
        {"attn_mask": torch.zeros(5, 5, requires_grad=True)},
        {"value": torch.zeros(2, 3, 5, 4)},
        {"key": torch.zeros(1, 3, 5, 8), "value": torch.zeros(1, 3, 5, 8)},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_the_output_has_torchs_strides(options, order):
    x = torch.empty_permuted((2, 3, 5, 8), order).normal_()
    arguments = {"query": x, "key": x, "value": x} | options
    found, expected = (module.scaled_dot_product_attention(**arguments) for module in (ff, F))
    assert found.stride() == expected.stride()


def test_jagged_nested_tensors():
    parts = [torch.randn(length, 2, 8) for length in (3, 7)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    out = ff.scaled_dot_product_attention(x, x, x)
    for found, part in zip(out.unbind(), parts, strict=True):
        torch.testing.assert_close(
            found, F.scaled_dot_product_attention(*[part.transpose(0, 1)] * 3)
        )
