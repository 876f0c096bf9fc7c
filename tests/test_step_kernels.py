"""The CPU kernels of a decoding step, one at a time, on every instruction set."""

import pytest
import torch
import torch.nn.functional as F
from helpers import on_backends
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.kernels.backends import step_formulas
from fusedformer.kernels.backends.step_calls import (
    PRECISIONS,
    AdvanceBeamsCall,
    Beams,
    EmbedCall,
    StoreTokensCall,
)
from fusedformer.kernels.ops.packed_linear import PackedWeight
from fusedformer.kernels.ops.step import ADVANCE_BEAMS, EMBED, STORE_TOKENS

pytestmark = [on_backends("cpu"), pytest.mark.usefixtures("backend")]


def rounding_bound(x, weight, precision):
    """The most by which rounding both factors can move each product's sum."""
    sizes = x.abs() @ weight.abs().T
    if precision != "int8":
        return sizes * (2**-7 if precision == "bf16" else 1e-5)
    x_error = (x.amax(1, True) - x.amin(1, True)).expand_as(x) / 254
    weight_error = weight.abs().amax(1, True).expand_as(weight) / 254
    return x_error @ (weight.abs() + weight_error).T + x.abs() @ weight_error.T + sizes * 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
@given(
    rows=st.integers(1, 14) | st.integers(90, 200),
    width=st.integers(1, 200),
    depth=st.integers(1, 150) | st.just(3000),
    relu=st.booleans(),
    thread_count=st.sampled_from([1, 3]),
)
def test_packed_linear_is_within_its_rounding(
    threads, precision, rows, width, depth, relu, thread_count
):
    threads(thread_count)
    x, weight = torch.randn(rows, depth + 3)[:, :depth], torch.randn(width, depth)
    bias = torch.randn(width) if rows % 3 else None
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    found = PackedWeight.of(weight, bias, precision)(x, relu)
    error = (found - (exact.relu() if relu else exact)).abs()
    assert (error <= rounding_bound(x, weight, precision) + 1e-6).all()


@given(seed=st.integers(0, 1000), depth=st.integers(2, 1000), extreme=st.booleans())
def test_int8_sums_are_exact_and_never_saturate(seed, depth, extreme):
    torch.manual_seed(seed)
    x, weight = torch.randint(128, (7, depth)), torch.randint(-127, 128, (70, depth))
    if extreme:
        x[:], weight[::2], weight[1::2] = 127, 127, -127
    # These make both scales 1.
    x[:, 0], x[:, 1], weight[:, 0] = 0, 127, 127
    found = PackedWeight.of(weight.float(), None, "int8")(x.float())
    assert torch.equal(found, (x @ weight.T).float())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_zero_rows_stay_zero_and_nan_stays_in_its_row(precision):
    x, weight = torch.randn(4, 37), torch.randn(20, 37)
    x[0], x[1, 36], weight[3] = 0, torch.nan, 0
    found = PackedWeight.of(weight, None, precision)(x, relu=True)
    assert not found[0].any()
    assert found[1].isnan().all()
    assert found[2:].isfinite().all()
    assert not found[2:, 3].any()


def test_packed_linear_refuses_other_inputs():
    packed = PackedWeight.of(torch.randn(5, 8), None, "int8")
    for x in (torch.randn(2, 9), torch.randn(2, 8).half(), torch.randn(2, 2, 8)):
        with pytest.raises(ff.ArgumentError, match=r"^x "):
            packed(x)
    with pytest.raises(ff.ArgumentError, match="weight"):
        packed._replace(width=500)(torch.randn(2, 8))


@given(
    batch=st.integers(1, 9),
    queries=st.integers(1, 5),
    heads=st.sampled_from([(1, 1), (4, 4), (6, 2)]),
    sizes=st.sampled_from([(16, 16), (32, 80), (64, 32)]),
    slots=st.integers(1, 70),
    thread_count=st.sampled_from([1, 3]),
)
def test_attention_over_one_token_pages(threads, batch, queries, heads, sizes, slots, thread_count):
    threads(thread_count)
    q = torch.randn(batch, queries, heads[0], sizes[0]).transpose(1, 2)
    k, v = (torch.randn(50, heads[1], 1, size) for size in sizes)
    k[0], v[0] = torch.nan, torch.nan
    lengths = torch.randint(slots + 1, (batch,), dtype=torch.int32)
    table = torch.randint(1, 50, (batch, slots), dtype=torch.int32)
    table[torch.arange(slots) >= lengths[:, None]] = 0
    found = ff.attention(q, k, v, key_lengths=lengths, block_table=table)
    for row, length in enumerate(lengths):
        keys, values = (x[table[row, :length], :, 0].transpose(0, 1).double() for x in (k, v))
        keys, values = (x.repeat_interleave(heads[0] // heads[1], 0) for x in (keys, values))
        exact = (q[row].double() @ keys.mT * sizes[0] ** -0.5).softmax(-1) @ values
        torch.testing.assert_close(found[row], exact.float())


def test_embeddings_and_stored_tokens():
    tokens, positions = torch.randint(9, (2, 6))
    call = EmbedCall(torch.randn(9, 21), torch.randn(11, 21), tokens, positions, 1.5)
    torch.testing.assert_close(EMBED.on("cpu", call), step_formulas.embed(call))

    table, lengths = torch.randperm(12).view(3, 4).int(), torch.tensor([1, 4, 2]).int()
    call = StoreTokensCall(torch.randn(3, 40)[:, 5:26], torch.zeros(12, 21), table, lengths)
    plain = call._replace(cache=torch.zeros(12, 21))
    STORE_TOKENS.on("cpu", call)
    step_formulas.store_tokens(plain)
    assert torch.equal(call.cache, plain.cache)
    assert torch.equal(call.cache[table[1, 3]], call.fresh[1])
    with pytest.raises(ff.ArgumentError, match="lengths must be"):
        STORE_TOKENS.on("cpu", call._replace(lengths=lengths[:2]))


@given(
    seed=st.integers(0, 1000),
    beam=st.integers(1, 6),
    vocabulary=st.integers(10, 1500),
    alpha=st.sampled_from([0.0, 0.6, 3.0]),
)
def test_beams_advance_as_by_the_formula(seed, beam, vocabulary, alpha):
    torch.manual_seed(seed)
    count, n_best, steps, end = 3, 1 + seed % beam, 6, 2
    ones = torch.ones(count, beam, dtype=torch.int64)
    plain = Beams(
        going=torch.ones(count).int(),
        limits=torch.tensor([5, 2, 4]).int(),
        endings=torch.zeros(count).int(),
        log_p=F.pad(torch.zeros(count, 1), (0, beam - 1), value=-torch.inf),
        tokens=ones.clone(),
        positions=ones - 1,
        lengths=ones.int(),
        block_table=torch.arange(count * beam * steps).view(count, beam, steps).int(),
        history=torch.zeros(count, beam, steps).int(),
        best_scores=torch.full((count, n_best), -torch.inf),
        best_tokens=torch.zeros(count, n_best, steps).int(),
    )
    fused = Beams(*(x.clone() for x in plain))
    for _ in range(steps):
        logits = torch.randn(count * beam, vocabulary) * 3
        logits[:, end] += 6
        ADVANCE_BEAMS.on("cpu", AdvanceBeamsCall(logits, *fused, end, alpha))
        step_formulas.advance_beams(AdvanceBeamsCall(logits, *plain, end, alpha))
        going = plain.going.bool()
        assert torch.equal(fused.going, plain.going)
        torch.testing.assert_close([x[going] for x in fused[:-2]], [x[going] for x in plain[:-2]])
    assert not going.any()
    scores, order = fused.best_scores.sort(descending=True)
    torch.testing.assert_close(scores, plain.best_scores)
    assert torch.equal(fused.best_tokens.take_along_dim(order[..., None], 1), plain.best_tokens)
