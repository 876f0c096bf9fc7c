"""Inputs on which fused attention is known to go wrong."""

from unittest import mock

import pytest
import torch
from backends import SLOW
from helpers import LAYOUTS, check, leaf, packed, qkv, restrided
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.testing import plain
from fusedformer.testing.accuracy import differentiate, judge

LENGTHS = pytest.mark.parametrize(("queries", "keys"), [(2, 45), (20, 45), (70, 150)])


def as_bias(mask, low=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(~mask, low)


@LENGTHS
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_a_row_with_nothing_visible_is_zero(backend, dtype, kind, queries, keys):
    mask = torch.rand(queries, keys) < 0.8
    mask[1] = False
    inputs = qkv(1, 2, queries, keys, dtype=dtype) | {
        kind: mask if kind == "mask" else as_bias(mask)
    }
    check("attention", inputs, return_lse=True)
    found = differentiate(ff.attention, inputs)
    assert not found["output"][:, :, 1].any()
    assert not found["d_q"][:, :, 1].any()


def test_nothing_visible_at_all(backend):
    found = differentiate(ff.attention, qkv(1, 2, 70, 150) | {"mask": torch.tensor(False)})
    assert not any(x.any() for x in found.values())


def test_a_sink_of_minus_infinity_is_no_sink(backend):
    sinks = torch.tensor([-torch.inf, 0.5], requires_grad=True)
    check("attention", qkv(1, 2, 60, 40), sinks=sinks, causal=True)


def test_the_first_tiles_hidden(backend, dtype):
    mask = torch.arange(420) >= 300 + torch.arange(20)[:, None]
    check("attention", qkv(1, 1, 20, 420, dtype=dtype), mask=mask)
    # One row that sees them keeps those tiles from being skipped.
    mask[0] = True
    check("attention", qkv(1, 1, 20, 420, dtype=dtype), mask=mask)


@LENGTHS
@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_of_very_low_bias_is_uniform(backend, low, queries, keys):
    mask = torch.rand(queries, keys) < 0.8
    mask[1] = False
    inputs = qkv(1, 2, queries, keys) | {"bias": as_bias(mask, low).requires_grad_()}
    # In float64 the scores would survive the addition, so here the truth is plain fp32 math.
    found, rounded = differentiate(ff.attention, inputs), differentiate(plain.attention, inputs)
    exact = differentiate(plain.attention, {name: x.float() for name, x in inputs.items()})
    assert all(
        judge(found[name], rounded[name], exact[name], inputs["q"].dtype).share <= 1
        for name in exact
    )
    torch.testing.assert_close(found["output"][:, :, 1], inputs["v"].mean(2))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(backend, dtype, scale):
    check("attention", qkv(1, 2, 70, 150, dtype=dtype), scale=scale, causal=True)
    check("attention", qkv(dtype=dtype), scale=scale, mask=torch.rand(37, 53) < 0.5)


@LENGTHS
def test_very_low_scores_on_a_ragged_tile(backend, dtype, queries, keys):
    inputs = qkv(1, 2, queries, keys, dtype=dtype)
    inputs["q"] = leaf(1, 2, queries, 16, scale=0.1, mean=8, dtype=dtype)
    inputs["k"] = leaf(1, 2, keys, 16, scale=0.1, mean=-8, dtype=dtype)
    check("attention", inputs)


@LENGTHS
def test_logits_near_1e10(backend, queries, keys):
    check("attention", qkv(1, 2, queries, keys, scale=1e5), scale=0.3)
    check("attention", qkv(1, 2, queries, keys, scale=1e5), scale=0.3, bias=torch.randn(keys))


@LENGTHS
def test_dropout_with_logits_near_1e6(backend, queries, keys):
    inputs = qkv(1, 2, queries, keys, scale=1e3)
    check("attention", inputs, dropout_p=0.2)
    check("attention", inputs, dropout_p=0.2, return_lse=True)


@LENGTHS
def test_fp16_scores_past_its_range(backend, queries, keys):
    check("attention", qkv(1, 2, queries, keys, scale=300, dtype=torch.float16), scale=1.0)


@LENGTHS
def test_nan_in_a_query_stays_in_its_row(backend, dtype, queries, keys):
    q, k, v = (x.detach() for x in qkv(1, 2, queries, keys, dtype=dtype).values())
    q[0, 1, 1, 3] = torch.nan
    expected = torch.zeros(q.shape, dtype=torch.bool)
    expected[0, 1, 1] = True
    for options in ({}, {"causal": True}, {"softcap": 9.0}, {"sinks": torch.zeros(2)}):
        assert torch.equal(ff.attention(q, k, v, **options).isnan(), expected)


@pytest.mark.parametrize("shape", [(), (1,), (53,), (37, 1)])
def test_masks_with_few_axes(backend, shape):
    check("attention", qkv(), mask=torch.rand(shape) < 0.9, bias=torch.randn(shape))


@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bias_of_another_dtype(backend, dtype, bias_dtype):
    bias = torch.randn(37, 53).to(bias_dtype)
    check("attention", qkv(dtype=dtype), bias=bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [2, 60])
def test_any_strides_act_as_a_dense_copy(backend, dtype, layout, queries):
    dense = qkv(2, 2, queries, 140, dtype=dtype) | {"bias": leaf(2, queries, 140, dtype=dtype)}
    mask, d_out = torch.rand(2, 1, queries, 140) < 0.8, torch.randn_like(dense["q"])
    expected = ff.attention(**dense, mask=mask)
    expected = (expected, *torch.autograd.grad(expected, [*dense.values()], d_out))

    awkward = {name: restrided(x, layout).requires_grad_() for name, x in dense.items()}
    awkward_d_out = restrided(d_out, layout)
    out = ff.attention(**awkward, mask=restrided(mask, layout))
    found = (out, *torch.autograd.grad(out, [*awkward.values()], awkward_d_out))
    torch.testing.assert_close(found, expected)
    assert all(torch.equal(awkward[name], dense[name]) for name in dense)
    assert torch.equal(awkward_d_out, d_out)


def test_stride_zero(backend):
    inputs = qkv()
    inputs["k"] = inputs["k"][:1, :1].expand(2, 2, 53, 16)
    inputs["v"] = inputs["v"][..., :1].expand(2, 2, 53, 16)
    inputs["bias"] = leaf(37, 53).expand(2, 2, 37, 53)
    check("attention", inputs)
    out = ff.attention(**inputs)
    expected = torch.autograd.grad(out, inputs["q"], torch.ones_like(out), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs["q"]), expected)


def test_a_lazily_negated_input(backend):
    q, k, v = (x.detach() for x in qkv(dtype=torch.float32).values())
    negated = torch.complex(k, v).conj().imag
    torch.testing.assert_close(ff.attention(q, k, negated), ff.attention(q, k, -v))


@pytest.mark.parametrize("value_dim", [16, 24])
def test_the_output_is_stored_like_the_queries(backend, value_dim):
    q, k, v = (torch.randn(2, 9, 3, dim).half().transpose(1, 2) for dim in (16, 16, value_dim))
    assert ff.attention(q, k, v).transpose(1, 2).is_contiguous()
    assert ff.attention(q.contiguous(), k, v).is_contiguous()


@pytest.mark.parametrize("axis", range(6))
def test_an_axis_of_size_zero(backend, axis):
    batch, heads, queries, keys, dim, value_dim = (0 if i == axis else 3 for i in range(6))
    q, k, v = (
        leaf(batch, heads, queries, dim),
        leaf(batch, heads, keys, dim),
        leaf(batch, heads, keys, value_dim),
    )
    out, lse = ff.attention(q, k, v, causal=True, dropout_p=0.5, return_lse=True)
    assert (out.shape, lse.shape) == ((batch, heads, queries, value_dim), (batch, heads, queries))
    assert keys or not out.any()
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k, v)))


def test_only_the_bias_needs_a_gradient(backend):
    check("attention", {name: x.detach() for name, x in qkv().items()}, bias=leaf(37, 53))


def test_only_the_lse_is_used(backend):
    inputs = qkv()
    inputs["v"].requires_grad_(False)

    def lse_of(module, inputs):
        return differentiate(lambda **x: module.attention(**x, return_lse=True)[1], inputs)

    found, rounded = lse_of(ff, inputs), lse_of(plain, inputs)
    exact = lse_of(plain, {name: x.double() for name, x in inputs.items()})
    assert all(
        judge(found[name], rounded[name], exact[name], inputs["q"].dtype).share <= 1
        for name in exact
    )


@pytest.mark.parametrize("offsets", [[0, 30, 10, 40], [0, 10, 20, 4000], [-50, 10, 20, 40]])
def test_bad_offsets(kernel_backend, offsets):
    inputs = packed([10, 10, 20], [10, 10, 20])
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        bad = inputs | {name: torch.tensor(offsets, dtype=torch.int32)}
        if bad[name].is_cpu:
            with pytest.raises(ValueError, match=name):
                ff.varlen_attention(**bad)
        # On a GPU nothing checks them, and the kernels must stay in bounds: here, clear of NaN.
        for x in "qkv":
            moat = inputs[x].new_full((4000, 2, 16), torch.nan)
            bad[x] = torch.cat((moat, inputs[x], moat))[4000:-4000]
        with mock.patch("fusedformer.kernels.ops.attention.check_indices"):
            assert all(x.isfinite().all() for x in differentiate(ff.varlen_attention, bad).values())


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_2_to_the_31(kernel_backend, axis):
    inputs = qkv(3, 3, 3, 3, 3, dtype=torch.float16)
    strides = [81, 27, 9, 3]
    strides[axis] = (1 << 30) + 512
    # On the CPU, pages that are never touched cost nothing.
    storage = torch.empty((1 << 31) + 2048, dtype=torch.float16)
    for offset, name in enumerate("qkv"):
        spread = storage.as_strided((3, 3, 3, 3), strides, offset)
        inputs[name] = spread.copy_(inputs[name].detach()).detach().requires_grad_()
    check("attention", inputs)


@pytest.mark.parametrize("shape", [(66000, 1), (1, 66000)])
def test_batch_or_heads_past_65535(backend, shape):
    if backend in SLOW:
        pytest.skip("too slow without a GPU; the grid's limits are checked on compiled launches")
    check("attention", qkv(*shape, 2, 3, 4))


@pytest.mark.parametrize("shape", [(1, 2, 70, 150), (2, 1, 1, 150), (70, 1), (2, 2, 70, 150)])
def test_deterministic_mode_repeats_bitwise(backend, threads, shape):
    threads(3)
    inputs = qkv(2, 2, 70, 150) | {"bias": leaf(*shape), "sinks": leaf(2, mean=5)}
    torch.use_deterministic_algorithms(True)
    try:
        check("attention", inputs)
        first, second = (differentiate(ff.attention, inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_tolerance_rejects_wrong_answers(dtype):
    inputs = qkv(dtype=dtype)
    rounded = differentiate(plain.attention, inputs)
    exact = differentiate(plain.attention, {name: x.double() for name, x in inputs.items()})
    for name, truth in exact.items():
        assert judge(rounded[name], rounded[name], truth, dtype).share <= 0.5
        for wrong in (truth * 0, truth * 1.05, truth * torch.nan, truth.roll(1, 2)):
            assert judge(wrong, rounded[name], truth, dtype).share > 1


@pytest.mark.parametrize("with_bias", [False, True])
def test_a_window_with_a_mask_of_rows_on_a_very_long_sequence(with_bias):
    length = 200_000
    q, rows = torch.randn(1, 1, length, 4), torch.rand(length, 1) < 0.9
    options = {"window": (8, 0), "bias": torch.randn(length) if with_bias else None}
    with ff.use_backend("cpu"):
        found, unmasked = (ff.attention(q, q, q, mask=mask, **options) for mask in (rows, None))
    torch.testing.assert_close(found, unmasked * rows)


def test_the_reference_does_linear_work_on_many_packed_sequences():
    class CountElements(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            self.total += out.numel() if torch.is_tensor(out) else 0
            return out

    def work(sequences):
        inputs = packed([3] * sequences, [3] * sequences)
        with ff.use_backend("reference"), CountElements() as counted:
            ff.varlen_attention(**inputs).sum().backward()
        return counted.total

    assert work(40) < 4.1 * work(10)
