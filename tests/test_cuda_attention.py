"""The paths of the CUDA attention kernels that the shared suite's small shapes do not reach."""

import pytest
import torch
from helpers import check, leaf, on_backends, packed, qkv
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate

pytestmark = on_backends("cuda")

LONG = {
    "plain": dict,
    "causal": lambda: {"causal": True},
    "padding": lambda: {"mask": torch.arange(512) < 400},
    "bias": lambda: {"bias": leaf(300, 512, dtype=torch.bfloat16)},
    "fp32 bias and a mask": lambda: {"bias": leaf(512), "mask": torch.rand(300, 512) < 0.9},
    "dropout": lambda: {"dropout_p": 0.2, "alibi_slopes": torch.rand(2) / 16},
}


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("option", LONG)
def test_runs_of_whole_tiles(backend, dtype, dim, option):
    check("attention", qkv(1, 2, 300, 512, dim, kv_heads=1, dtype=dtype), **LONG[option]())


def test_more_tiles_than_a_warp_classifies_at_once(backend):
    check("attention", qkv(1, 1, 50, 4400), mask=torch.arange(4400) // 256 != 3)
    check("attention", qkv(1, 2, 4400, 130, kv_heads=1), window=(None, 100))


def test_a_block_that_stays_for_several_tiles(backend):
    check("attention", qkv(3, 3, 200, 260))


def test_a_batch_and_heads_that_broadcast(backend):
    inputs = qkv(2, 2, 70, 150)
    check("attention", inputs | {name: inputs[name][:1, :1].expand(2, 2, -1, -1) for name in "kv"})


def test_a_packed_sequence_never_reads_the_next(backend):
    inputs = packed([150, 70], [140, 90], dim=64)
    clean = differentiate(ff.varlen_attention, inputs)
    for name, first in (("q", 150), ("k", 140), ("v", 140)):
        inputs[name].detach()[first:] = torch.nan
    found = differentiate(ff.varlen_attention, inputs)
    for name, end in (("output", 150), ("d_q", 150), ("d_k", 140), ("d_v", 140)):
        torch.testing.assert_close(found[name][:end], clean[name][:end])


@pytest.mark.parametrize("hint", [0, 100, 200])
def test_a_low_hint_rounds_the_queries_gradient_once(backend, hint):
    inputs = packed([5, 3], [6000, 9], heads=1, kv_heads=1)
    expected = differentiate(ff.varlen_attention, inputs)["d_q"].float()
    found = differentiate(ff.varlen_attention, inputs | {"max_seqlen_k": hint})["d_q"].float()
    # Less than one rounding, where each of 47 or more tiles could have added its own.
    assert (found - expected).norm() < 2**-9 * expected.norm()


@pytest.mark.parametrize("softcap", [2.0**-60, 0.3, 50.0, 1e4, 2.0**60])
def test_softcaps_of_any_size(backend, softcap):
    inputs = qkv(1, 2, 70, 150, scale=2.0, dtype=torch.float16)
    check("attention", inputs, {"d_q": 1e-3, "d_k": 1e-3}, softcap=softcap)


@pytest.mark.parametrize(("queries", "keys"), [(2, 45), (70, 150)])
def test_a_key_with_all_the_weight_passes_on_no_gradient(backend, queries, keys):
    torch.manual_seed(1)
    inputs = qkv(1, 2, queries, keys, scale=1e3) | {"dropout_p": 0.3}
    found = differentiate(ff.attention, inputs)
    assert found["d_v"].any()
    assert not found["d_q"].any()
    assert not found["d_k"].any()


@pytest.mark.parametrize("p", [1e-7, 1 - 1e-7, 1.0])
def test_dropout_rates_at_the_ends_of_the_range(backend, p):
    check("attention", qkv(1, 1, 70, 150), dropout_p=p)


@given(data=st.data())
def test_random_long_calls(backend, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(draw(0, 1000))
    queries, keys, group = draw(1, 300), draw(60, 450), draw(1, 3)
    inputs = qkv(1, group, queries, keys, 8 * draw(1, 16), kv_heads=1, value_dim=8 * draw(1, 16))
    blocks = (torch.rand(group, 5, 8) < 0.7).repeat_interleave(64, 1).repeat_interleave(64, 2)
    options = {
        "mask": blocks[:, :queries, :keys],
        "bias": torch.zeros(keys).masked_fill(torch.arange(keys) < draw(0, 200), -torch.inf),
        "window": (draw(30, 400), draw(0, 400)),
        "key_lengths": torch.tensor([draw(30, keys)], dtype=torch.int32),
        "dropout_p": 0.1,
        "return_lse": True,
    }
    chosen = data.draw(st.sets(st.sampled_from(sorted(options)), max_size=3))
    check("attention", inputs, **{name: options[name] for name in chosen})
