"""ALiBi, and attention over a cache with lengths and pages."""

from unittest import mock

import pytest
import torch
from helpers import check, leaf, on_backends, packed, qkv
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate

pytestmark = on_backends("reference", "cpu", "triton", "cuda")


def slopes(*shape):
    return torch.rand(shape) / 4


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def in_pages(x, lengths, table, size):
    """Every slot that holds no key of any row is NaN."""
    pages = x.new_full((table.numel() + 1, x.shape[1], size, x.shape[3]), torch.nan)
    for row, length in enumerate(lengths.tolist()):
        places = torch.arange(length)
        pages[table[row, places // size], :, places % size] = x[row, :, :length].transpose(0, 1)
    return pages


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (70, 150), (60, 40)])
def test_alibi(backend, dtype, shape, queries, keys):
    inputs = qkv(2, 4, queries, keys, kv_heads=2, dtype=dtype)
    check("attention", inputs, alibi_slopes=slopes(*shape), causal=len(shape) == 1)


@pytest.mark.parametrize("shape", [(2,), (4, 2)])
def test_alibi_on_packed_sequences(backend, shape):
    inputs = packed([5, 0, 150, 17], [9, 4, 140, 17])
    check("varlen_attention", inputs, alibi_slopes=slopes(*shape), softcap=4.0, return_lse=True)


OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True, "alibi_slopes": slopes(4), "softcap": 5.0},
    "window": lambda: {"window": (140, 1), "sinks": leaf(4, mean=3), "return_lse": True},
    "mask": lambda: {"mask": torch.rand(320) < 0.8, "bias": leaf(4, 1, 320), "dropout_p": 0.1},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("queries", [1, 3, 50])
def test_key_lengths(backend, dtype, option, queries):
    inputs, lengths = qkv(4, 4, queries, 320, kv_heads=2, dtype=dtype), int32(320, 0, 131, 2)
    unused = (torch.arange(320) >= lengths[:, None])[:, None, :, None]
    inputs |= {x: inputs[x].detach().masked_fill(unused, torch.nan).requires_grad_() for x in "kv"}
    check("attention", inputs, key_lengths=lengths, **OPTIONS[option]())


@given(data=st.data())
def test_pages_equal_a_contiguous_cache(backend, threads, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(pick(0, 1, 2))
    threads(pick(1, 3))
    size, queries, batch = pick(1, 5, 16, 160, 320), pick(1, 2, 20), pick(1, 3)
    q, k, v = (x.detach() for x in qkv(batch, 4, queries, 320, kv_heads=pick(1, 2, 4)).values())
    lengths, options = torch.randint(321, (batch,)).int(), OPTIONS[pick(*OPTIONS)]()
    table = torch.randperm(batch * 320 // size).view(batch, -1).int()
    pages = [in_pages(x, lengths, table, size) for x in (k, v)]
    if pick(False, True):  # heads side by side, as flash-attn stores them
        pages = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pages]
    table.masked_fill_(torch.arange(table.shape[1]) * size >= lengths[:, None], -1)
    results = []
    for cache, given_table in (((k, v), None), (pages, table)):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(
                ff.attention(q, *cache, key_lengths=lengths, block_table=given_table, **options)
            )
    torch.testing.assert_close(*results)


def test_gradients_reach_shared_pages(backend):
    inputs = qkv(5, 2, 6, 8)
    inputs["q"] = inputs["q"][:2].detach().requires_grad_()
    table = torch.stack((int32(3, 1, 0), int32(3, 4, 0)))
    check("attention", inputs, block_table=table, key_lengths=int32(24, 13), causal=True)
    check("attention", inputs, block_table=table)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("key_lengths", (9000, 3)),
        ("key_lengths", (-4, 3)),
        ("block_table", ((0, 700), (1, 1))),
        ("block_table", ((-700, 0), (1, 1))),
    ],
)
def test_lengths_and_pages_out_of_range(backend, name, bad):
    inputs = qkv(2, 2, 3, 8) | {"key_lengths": int32(16, 3), "block_table": int32((0, 1), (1, 0))}
    inputs[name] = int32(*bad)
    if inputs[name].is_cpu:
        with pytest.raises(ff.ArgumentError, match=name):
            ff.attention(**inputs)
    # On a GPU nothing checks them, and the kernels must stay in bounds: here, clear of NaN.
    for x in "kv":
        moat = inputs[x].new_full((1200, 2, 8, 16), torch.nan)
        inputs[x] = torch.cat((moat, inputs[x], moat))[1200:-1200]
    with mock.patch("fusedformer.kernels.ops.attention.check_indices"):
        assert all(x.isfinite().all() for x in differentiate(ff.attention, inputs).values())
