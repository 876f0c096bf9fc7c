"""`enable` and `disable`: torch's own functions on the kernels."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import fusedformer as ff


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    ff.disable()


def switch(routed):
    (ff.enable if routed else ff.disable)()


def block(x, dropout_p=0.2):
    x = scaled_dot_product_attention(x, x, x, dropout_p=dropout_p, is_causal=True)
    return F.rms_norm(F.layer_norm(x, (8,)) + x, (8,)) * x


def gradient(out, x):
    x.grad = None
    out.square().sum().backward()
    return x.grad


def test_a_model_needs_no_edit_and_disable_restores_torch():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    x = leaf(2, 9, 16)
    before = model(x)
    ff.enable()
    ff.enable()
    with ff.use_backend("cpu"), ff.report() as found:
        routed = model(x)
    assert (found.calls["attention", "cpu"], found.calls["layer_norm", "cpu"]) == (1, 2)
    torch.testing.assert_close(routed, before)
    torch.testing.assert_close(gradient(routed[..., 0], x), gradient(before[..., 0], x))
    ff.disable()
    with ff.report() as found:
        assert torch.equal(model(x), before)
    assert not found.calls
    assert not torch.compiler.config.cache_key_tag


def test_it_reaches_threads_inference_mode_autocast_and_compilers():
    x = torch.randn(1, 2, 5, 8)
    expected = block(x, 0.0)
    ff.enable()
    with ff.report() as found:
        thread = threading.Thread(target=block, args=(x,))
        thread.start()
        thread.join()
        with torch.inference_mode():
            torch.testing.assert_close(block(x, 0.0), expected)
        with torch.autocast("cpu"):
            assert F.scaled_dot_product_attention(x, x, x).dtype == torch.bfloat16
        compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x, 0.0), expected)
    assert found.calls["attention", "cpu"] == 4


def test_a_compiler_that_has_run_before_follows_each_switch():
    for routed in (False, True, False, True):
        switch(routed)
        torch.compiler.reset()
        with ff.report() as found:
            torch.compile(block, fullgraph=True, backend="aot_eager")(torch.randn(1, 2, 5, 8), 0.0)
        assert found.calls["attention", "cpu"] == routed


def test_what_no_kernel_serves_stays_with_torch():
    x = torch.randn(3, 2, 5, 8)
    calls = [
        lambda: block(x.double(), 0.0),
        lambda: torch.func.vmap(torch.func.grad(lambda x: F.layer_norm(x, (8,))[0, 0, 0]))(x),
        lambda: F.linear(x, x[0, 0, 0]),
        lambda: F.linear(x.long(), x[0, 0].long()),
        lambda: F.linear(x[0, 0].to_sparse(), x[0, 0]),
    ]
    expected = [call() for call in calls]
    ff.enable()
    with ff.report() as found:
        assert all(torch.equal(call(), y) for call, y in zip(calls, expected, strict=True))
    assert {backend for _, backend in found.calls} == {"torch"}
    with pytest.raises(RuntimeError, match="Given normalized_shape"):
        F.layer_norm(x, (7,))
    with ff.use_backend("torch"), ff.report() as found:
        ff.scaled_dot_product_attention(x, x, x)
    assert found.calls == {("attention", "torch"): 1}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [*itertools.product([False, True], repeat=2)])
def test_a_checkpoint_replays_what_its_forward_pass_used(reentrant, nested, forward, backward):
    x = leaf(1, 2, 9, 8)

    def once(x):
        return checkpoint(block, x, use_reentrant=reentrant)

    def twice(x):
        return checkpoint(once, x, use_reentrant=not reentrant)

    found = []
    for function in (block, twice if nested else once):
        torch.manual_seed(0)
        switch(forward)
        out = function(x)
        switch(backward)
        found.append(gradient(out, x))
    assert torch.equal(*found)


@pytest.mark.parametrize("reentrant", [True, False])
def test_switching_inside_a_checkpointed_function(reentrant):
    def function(x):
        x = block(x)
        ff.enable()
        try:
            return block(x)
        finally:
            ff.disable()

    x, found = leaf(1, 2, 9, 8), []
    for run in (function, lambda x: checkpoint(function, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        found.append(gradient(run(x), x))
    assert torch.equal(*found)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_replays_on_the_forced_backend(reentrant):
    x = leaf(1, 2, 9, 8)
    with ff.use_backend("reference"):
        out = checkpoint(lambda x: ff.attention(x, x, x), x, use_reentrant=reentrant)
        expected = gradient(ff.attention(x, x, x), x)
    assert torch.equal(gradient(out, x), expected)
