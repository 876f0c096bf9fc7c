"""The adapters for code that was written for flash-attn, against the plain formulas."""

import pytest
import torch
from helpers import leaf
from torch.testing import assert_close

import fusedformer as ff
from fusedformer import flash_attn as fa
from fusedformer.testing import plain

THEIRS = {"softmax_scale": 0.3, "causal": True, "window_size": (4, -1), "softcap": 5.0}
OURS = {"scale": 0.3, "causal": True, "window": (4, None), "softcap": 5.0}
SLOPES = {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.0])}


def expected(q, k, v, **options):
    return plain.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("theirs", "ours"), [({}, {}), (THEIRS | SLOPES, OURS | SLOPES)])
def test_every_form_agrees_with_plain_attention(theirs, ours):
    qkv = leaf(2, 9, 3, 4, 8)
    (q, k, v), tokens, offsets = qkv.unbind(2), qkv.flatten(0, 1), int32(0, 9, 18)
    sequences = (offsets, offsets, 9, 9)
    truth = expected(q, k, v, **ours)
    (d_truth,) = torch.autograd.grad(truth.square().sum(), qkv)
    for out in (
        fa.flash_attn_func(q, k, v, **theirs),
        fa.flash_attn_qkvpacked_func(qkv, **theirs),
        fa.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.0, **theirs),
        fa.flash_attn_varlen_func(*tokens.unbind(1), *sequences, **theirs),
        fa.flash_attn_varlen_qkvpacked_func(tokens, offsets, 9, **theirs),
        fa.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], *sequences, **theirs),
    ):
        assert out.is_contiguous()
        assert_close(out.view(truth.shape), truth)
        assert_close(torch.autograd.grad(out.square().sum(), qkv)[0], d_truth)


@pytest.mark.parametrize("layout", ["rows", "chosen rows", "pages"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("turned", [False, True])
def test_a_cache_is_appended_to_and_attended_over(layout, causal, turned):
    past, new, lengths = torch.randn(2, 2, 12, 2, 8), torch.randn(2, 2, 3, 2, 8), int32(7, 0)
    q, angles = torch.randn(2, 3, 4, 8), torch.randn(12, 3)
    table = {"rows": int32([0], [1]), "chosen rows": int32([2], [0])}.get(
        layout, int32([4, 0, 2], [1, 5, 3])
    )
    size = 12 // table.shape[1]
    caches = torch.full((2, 6, size, 2, 8), torch.nan)
    for place in range(7):
        caches[:, table[0, place // size], place % size] = past[:, 0, place]
    options = {
        "rows": {},
        "chosen rows": {"cache_batch_idx": table[:, 0]},
        "pages": {"block_table": table},
    }[layout] | ({"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if turned else {})
    out, lse = fa.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=lengths, causal=causal, return_softmax_lse=True, **options
    )
    assert lse.shape == (2, 4, 3)

    def turn(x, places):
        at = angles[places, None]
        return plain.rotary(x, at.cos(), at.sin(), interleaved=True) if turned else x

    for row, length in enumerate(lengths.tolist()):
        places = torch.arange(length, length + 3)
        keys = torch.cat((past[0, row, :length], turn(new[0, row], places)))
        values = torch.cat((past[1, row, :length], new[1, row]))
        queries = turn(q[row], places if causal else places[:1])
        assert_close(out[row], expected(queries[None], keys[None], values[None], causal=causal)[0])
        assert_close(caches[0, table[row]].flatten(0, 1)[: length + 3], keys)


def test_a_cache_without_new_keys():
    q, k, v = torch.randn(2, 1, 4, 8), torch.randn(2, 12, 2, 8), torch.randn(2, 12, 2, 8)
    assert_close(fa.flash_attn_with_kvcache(q, k, v), expected(q, k, v))
    assert_close(
        fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=5), expected(q, k[:, :5], v[:, :5])
    )


def test_what_is_not_implemented_or_does_not_fit_is_refused():
    x, cache = torch.ones(2, 3, 1, 8), torch.zeros(2, 4, 1, 8)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        fa.flash_attn_func(x, x, x, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="cache_leftpad"):
        fa.flash_attn_with_kvcache(x, cache, cache, cache_leftpad=int32(0, 0))
    with pytest.raises(ff.ArgumentError, match="no room"):
        fa.flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=int32(0, 2))
    assert not cache.any()
