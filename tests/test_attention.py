"""Every option of attention, on every backend, against float64."""

import pytest
import torch
from helpers import check, leaf, packed, qkv
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing import plain
from fusedformer.testing.accuracy import differentiate

OPTIONS = {
    "dense": lambda: {},
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (40, 7)},
    "causal window": lambda: {"causal": True, "window": (33, None)},
    "mask": lambda: {"mask": torch.rand(2, 1, 150, 200) < 0.7},
    "padding": lambda: {"mask": torch.arange(200) < torch.tensor([30, 171]).view(2, 1, 1, 1)},
    "bias": lambda: {"bias": leaf(2, 150, 200)},
    "dropout": lambda: {"dropout_p": 0.3},
    "softcap": lambda: {"softcap": 2.0},
    "sinks": lambda: {"sinks": leaf(2, mean=3)},
    "lse": lambda: {"return_lse": True},
}


def everything(heads, queries, keys):
    return {
        "mask": torch.rand(queries, keys) < 0.8,
        "bias": leaf(heads, queries, keys),
        "causal": True,
        "scale": 0.4,
        "dropout_p": 0.2,
        "softcap": 5.0,
        "sinks": leaf(heads),
        "return_lse": True,
    }


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(backend, dtype, option):
    check("attention", qkv(2, 2, 150, 200, 32, dtype=dtype), **OPTIONS[option]())


@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (3, 140), (20, 30), (70, 170), (90, 40)])
def test_all_options_together(backend, dtype, queries, keys):
    inputs = qkv(2, 4, queries, keys, 24, kv_heads=2, value_dim=40, dtype=dtype)
    check("attention", inputs, **everything(4, queries, keys))


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (3, 70), (64, 64), (80, 8), (128, 128), (300, 20), (17, 512), (512, 512)],
)
def test_head_sizes(backend, dtype, dim, value_dim):
    check("attention", qkv(1, 2, 35, 45, dim, value_dim=value_dim, dtype=dtype), causal=True)


@pytest.mark.parametrize("length", [40, 150])
@pytest.mark.parametrize("broadcast", range(16))
def test_bias_gradient_has_the_shape_of_the_bias(backend, broadcast, length):
    full = (2, 4, length - 5, length)
    shape = [1 if broadcast >> axis & 1 else size for axis, size in enumerate(full)]
    # Without a sink, a bias that is constant along the keys has a gradient of zero.
    inputs = qkv(*full, kv_heads=2) | {"bias": leaf(*shape), "sinks": leaf(4, mean=5)}
    sizes = {}
    if shape[3] == 1:
        # Each row's terms then nearly cancel, so the floor goes by the terms and not by their sum.
        terms = differentiate(plain.attention, inputs | {"bias": inputs["bias"].expand(full)})[
            "d_bias"
        ]
        sizes["d_bias"] = terms.square().sum_to_size(shape).mean().sqrt().item()
    check("attention", inputs, sizes)


@pytest.mark.parametrize("queries", [1, 2, 9])
@pytest.mark.parametrize("options", [{}, {"window": (700, 0)}, {"dropout_p": 0.1}], ids=str)
def test_decoding_splits_long_keys(backend, threads, queries, options):
    threads(3)
    inputs = qkv(1, 4, queries, 1300, 32, kv_heads=1)
    check("attention", inputs, sinks=leaf(4), return_lse=True, causal=True, **options)


def test_decoding_from_a_cache_with_heads_side_by_side(backend):
    inputs = qkv(2, 4, 1, 400, kv_heads=2)
    inputs |= {name: inputs[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "kv"}
    check("attention", inputs, window=(300, 0), mask=torch.rand(2, 1, 1, 400) < 0.7)


def test_a_mask_per_head_in_a_tile_of_grouped_heads(backend):
    mask = torch.arange(400) // 100 == torch.arange(4).view(4, 1, 1)
    check("attention", qkv(1, 4, 2, 400, kv_heads=1), mask=mask)


def test_masks_with_holes(backend):
    blocks = torch.rand(5, 9) < 0.5
    mask = blocks.repeat_interleave(64, 0).repeat_interleave(64, 1)[:300, :560]
    check("attention", qkv(1, 1, 300, 560), mask=mask)
    bias = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf).requires_grad_()
    check("attention", qkv(1, 1, 300, 560), bias=bias, causal=True)


@pytest.mark.parametrize(("dim", "hint"), [(64, 300), (128, 300), (64, 20)])
def test_more_keys_than_one_gpu_block_holds(backend, dim, hint):
    inputs = packed([40, 3], [300, 9], heads=2, kv_heads=1, dim=dim)
    check("varlen_attention", inputs, max_seqlen_k=hint, window=(270, 0), dropout_p=0.1)


def test_more_tiles_than_one_pass_takes(backend):
    check("attention", qkv(1, 1, 1200, 140, 8), window=(1100, 30))
    check("attention", qkv(1, 1, 20, 2300, 8), mask=torch.arange(2300) % 1100 < 900)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (9, 2), "softcap": 3.0},
        {"dropout_p": 0.25, "return_lse": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("longest", [30, 170])
def test_packed_sequences(backend, dtype, options, longest):
    inputs = packed([5, 0, longest, 1, 17], [9, 4, longest - 3, 0, 17], heads=4, dtype=dtype)
    check("varlen_attention", inputs, sinks=leaf(4), **options)


@pytest.mark.parametrize("hint", [0, 4, 100, 5000])
def test_the_longest_length_is_only_a_hint(backend, hint):
    inputs = packed([150, 3], [140, 70])
    check("varlen_attention", inputs, max_seqlen_q=hint, max_seqlen_k=hint, causal=True)


def test_tokens_outside_every_sequence_get_zeros(backend):
    offsets = torch.tensor([3, 10, 18], dtype=torch.int32)
    inputs = packed([90], [90]) | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    check("varlen_attention", inputs, max_seqlen_q=8, max_seqlen_k=8)
    assert not ff.varlen_attention(**inputs)[18:].any()


@given(data=st.data())
def test_random_calls(kernel_backend, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(draw(0, 1000))
    kv_heads, queries, keys = draw(1, 2), draw(1, 110), draw(8, 180)
    heads = kv_heads * draw(1, 3)
    inputs = qkv(
        draw(1, 2), heads, queries, keys, draw(4, 40), kv_heads=kv_heads, value_dim=draw(4, 40)
    )
    options = everything(heads, queries, keys) | {"window": (draw(4, 150), draw(0, 150))}
    chosen = data.draw(st.sets(st.sampled_from(sorted(options))))
    # A sink's gradient sums terms of either sign and of about this size.
    check("attention", inputs, {"d_sinks": 1}, **{name: options[name] for name in chosen})
