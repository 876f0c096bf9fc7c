import pytest
import torch
from helpers import leaf, qkv
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels.backends.dropout import philox


def dropped_by_each_op(p, rows=8, width=96):
    """Each op's dropout pattern for the next seed, as (rows, width) with True where kept."""
    half = {"dtype": torch.float16}
    zeros, state = torch.zeros(rows, width, **half), torch.initial_seed()
    q, k, v = (
        zeros[None, None, :, :4],
        torch.zeros(1, 1, width, 4, **half),
        torch.eye(width, **half),
    )
    for op in (
        lambda: ff.attention(q, k, v[None, None], dropout_p=p)[0, 0],
        lambda: ff.masked_softmax(zeros, dropout_p=p),
        lambda: ff.add_layer_norm(zeros + 1, zeros, dropout_p=p, return_sum=True)[1],
    ):
        torch.manual_seed(state)
        yield op() != 0


def test_philox_gives_the_published_answer():
    """The vector for an all-zero counter and key at seven rounds, from Random123."""
    zero = torch.tensor(0)
    assert [int(word) for word in philox(zero, [zero] * 4)] == [
        0x5F6FB709,
        0x0D893F64,
        0x4F121F81,
        0x4F730A48,
    ]


@pytest.mark.parametrize("count", [1, 3])
def test_one_seed_gives_one_mask_everywhere(backend, threads, count):
    threads(count)
    with ff.use_backend("reference"):
        expected = next(dropped_by_each_op(0.4, rows=100))
    assert all(torch.equal(kept, expected) for kept in dropped_by_each_op(0.4, rows=100))
    assert 0.55 < expected.float().mean() < 0.65


def test_each_call_differs_and_a_seed_repeats(backend):
    x = torch.zeros(4, 64)
    first, second = (ff.masked_softmax(x, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(ff.masked_softmax(x, dropout_p=0.5), first)
    assert not torch.equal(first, second)


def test_zero_draws_nothing_and_one_drops_everything(backend):
    before = torch.get_rng_state()
    assert all(kept.all() for kept in dropped_by_each_op(0.0))
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(kept.any() for kept in dropped_by_each_op(1.0))


@pytest.mark.parametrize("p", [2**-16, 0.001, 0.1, 0.9])
def test_the_rate_is_exact(p):
    x = torch.zeros(4096, 4096)
    dropped = (ff.masked_softmax(x, dropout_p=p) == 0).sum().item()
    expected = round(p * 2**16) / 2**16 * x.numel()
    assert abs(dropped - expected) < 4 * (expected * (1 - p)) ** 0.5


def test_rows_and_columns_are_uncorrelated():
    signs = (ff.masked_softmax(torch.zeros(4096, 64), dropout_p=0.5) > 0) * 2.0 - 1
    for x in (signs, signs.view(64, 4096).T):
        assert (x.T @ x / 4096 - torch.eye(64)).abs().max() < 5 / 64


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(backend, reentrant):
    def block(q, k, v):
        # On a GPU the replay runs in autograd's own thread.
        with ff.use_backend(backend.partition("-")[0]):
            x = ff.masked_softmax(ff.attention(q, k, v, dropout_p=0.3), dropout_p=0.3)
            return ff.add_layer_norm(x, q, dropout_p=0.3)

    inputs, d_out = (
        list(qkv(1, dtype=torch.float16).values()),
        leaf(1, 2, 37, 16, dtype=torch.float16),
    )
    torch.manual_seed(1)
    expected = torch.autograd.grad(block(*inputs), inputs, d_out)
    torch.manual_seed(1)
    checkpoint(block, *inputs, use_reentrant=reentrant).backward(d_out)
    torch.testing.assert_close([x.grad for x in inputs], list(expected))
