"""What only the Triton kernels could get wrong."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import check, leaf, on_backends, qkv, restrided
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.calls import CrossEntropyCall
from fusedformer.kernels.backends.triton import launch
from fusedformer.testing.accuracy import differentiate, judge

pytestmark = on_backends("triton")


def test_a_low_hint_rounds_the_queries_gradient_once(backend):
    """The tiles' shares cancel, but for a remainder that is too small to survive in a bf16 sum."""
    q, k, v = (torch.ones(rows, 1, 16, dtype=torch.bfloat16) for rows in (1, 128, 128))
    k[0] += 2.0**-7
    v[64:] = -1
    offsets = [torch.tensor([0, rows], dtype=torch.int32) for rows in (1, 128)]
    q.zero_().requires_grad_()
    for hint in (128, 1):
        out = ff.varlen_attention(q, k, v, *offsets, 1, hint, scale=1.0)
        (d_q,) = torch.autograd.grad(out.sum(), q)
        assert (d_q == 16 / 128 * 2.0**-7).all()


@pytest.mark.parametrize("softcap", [2.0**60, 1e-9])
def test_a_softcap_at_either_extreme(backend, softcap):
    # Under a tiny cap, the gradients are zero but for rounding.
    check("attention", qkv(1, 1, 9, 20), {"d_q": 1, "d_k": 1}, softcap=softcap)


def test_a_plan_serves_other_tensors_of_its_signature_only(backend):
    x, y = torch.randn(2, 4, 32).unbind()
    launch.forget_plans()
    with mock.patch.object(launch, "_make_plan", wraps=launch._make_plan) as make_plan:
        calls = [(x, x), (x, y), (y, x), (restrided(x, "odd offset"), y), (x.half(), y.half())]
        for (gate, up), plans in zip(calls, (1, 1, 1, 2, 3), strict=True):
            torch.testing.assert_close(ff.swiglu(gate, up), F.silu(gate) * up, atol=2e-3, rtol=2e-3)
            assert make_plan.call_count == plans


def test_masks_that_broadcast_are_summarised_in_linear_time(backend):
    length, programs = 200_000, []
    q = torch.zeros(1, 1, length, 16, dtype=torch.float16)
    options = {"mask": torch.ones(length, 1, dtype=torch.bool), "bias": torch.zeros(length)}
    with (
        mock.patch.object(launch, "_plans", {}),
        mock.patch.object(launch.Plan, "launch", lambda _, __, grid, **k: programs.append(grid)),
    ):
        ff.attention(q, q, q, window=(8, 8), **options)
    assert len(programs) == 3
    assert max(map(math.prod, programs)) <= length / 16


def plain_loss(logits, target, scales, smoothing, softcap):
    capped = softcap * (logits / softcap).tanh() if softcap else logits
    losses = F.cross_entropy(capped, target, reduction="none", label_smoothing=smoothing)
    return losses, *torch.autograd.grad(losses, logits, scales.to(losses))


@settings(max_examples=8)
@given(
    classes=st.integers(2, 40) | st.integers(8000, 9000),
    options=st.sampled_from([(0.0, 0.0), (0.1, 3.0)]),
)
def test_the_loss_on_rows_of_any_alignment(backend, dtype, classes, options):
    torch.manual_seed(classes)
    logits, scales = leaf(5, classes, dtype=dtype, scale=3), torch.rand(5)
    target = torch.tensor([0, classes - 1, classes // 2, 1, classes - 2])
    gradient, losses = logits.detach().clone(), torch.empty(5)
    BACKENDS["triton"].cross_entropy(CrossEntropyCall(gradient, target, scales, *options), losses)
    rounded = plain_loss(logits, target, scales, *options)
    exact = plain_loss(logits.double(), target, scales, *options)
    for results in zip((losses, gradient), rounded, exact, strict=True):
        assert judge(*results, dtype).share <= 1


def test_the_loss_of_hidden_classes_and_of_targets_that_are_none(backend):
    logits, losses = torch.randn(3, 50), torch.empty(3)
    logits[:, :30] = -torch.inf
    target = torch.tensor([33, -1, 2**40])
    expected = F.cross_entropy(logits[0], target[0])
    BACKENDS["triton"].cross_entropy(CrossEntropyCall(logits, target, torch.ones(3), 0, 0), losses)
    torch.testing.assert_close(losses[0], expected)
    assert not logits[0, :30].any()
    assert losses[1:].isnan().all()
    assert logits[1:].isnan().all()


def test_the_whole_loss(backend):
    inputs = {"hidden": leaf(6, 8), "weight": leaf(37, 8), "bias": leaf(37)}
    options = {"target": torch.tensor([0, 36, -100, 5, 5, 9]), "label_smoothing": 0.1}

    def unfused(hidden, weight, bias, **options):
        return F.cross_entropy(F.linear(hidden, weight, bias), **options)

    with ff.report() as found:
        results = differentiate(ff.linear_cross_entropy, inputs | options)
    assert found.calls["linear_cross_entropy", "triton"] == 1
    torch.testing.assert_close(results, differentiate(unfused, inputs | options))
