from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf

import fusedformer as ff
from fusedformer.kernels.backends import torch_ops
from fusedformer.kernels.ops import loss_sweep
from fusedformer.testing.accuracy import differentiate, judge


def unfused(hidden, weight, target, **options):
    logits = (hidden @ weight.T).flatten(0, -2)
    loss = F.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(loss_sweep, "_CPU_CHUNK", 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_against_float64(dtype, reduction, smoothing):
    target = torch.randint(301, (2, 300)).masked_fill(torch.rand(2, 300) < 0.2, 7)
    inputs = {
        "hidden": leaf(2, 300, 24, dtype=dtype),
        "weight": leaf(301, 24, dtype=dtype, scale=0.5),
    }
    options = {
        "target": target,
        "label_smoothing": smoothing,
        "ignore_index": 7,
        "reduction": reduction,
    }
    found, rounded = (
        differentiate(loss, inputs | options) for loss in (ff.linear_cross_entropy, unfused)
    )
    exact = differentiate(unfused, {name: x.double() for name, x in inputs.items()} | options)
    assert all(judge(found[name], rounded[name], exact[name], dtype).share <= 1 for name in exact)


def unfused_twins(hidden, weight, target, consistency, **options):
    log_p = (hidden @ weight.T).log_softmax(-1)
    divergences = F.kl_div(log_p, log_p.detach().flip(0), reduction="none", log_target=True)
    scored = divergences.sum(-1)[:, target != options["ignore_index"]]
    return unfused(hidden, weight, torch.stack((target, target)), **options) + (
        consistency * scored.mean()
    )


@pytest.mark.parametrize("trained", ["hidden", "weight", "both"])
def test_consistency_against_float64(dtype, trained):
    inputs = {
        "hidden": leaf(2, 90, 24, dtype=dtype),
        "weight": leaf(61, 24, dtype=dtype, scale=0.5),
    }
    inputs = {name: x.requires_grad_(trained in (name, "both")) for name, x in inputs.items()}
    target = torch.randint(61, (90,)).masked_fill(torch.rand(90) < 0.2, 7)
    options = {"target": target, "label_smoothing": 0.1, "ignore_index": 7, "consistency": 1.5}
    found, rounded = (
        differentiate(loss, inputs | options) for loss in (ff.linear_cross_entropy, unfused_twins)
    )
    exact = differentiate(unfused_twins, {name: x.double() for name, x in inputs.items()} | options)
    assert all(judge(found[name], rounded[name], exact[name], dtype).share <= 1 for name in exact)


def test_consistency_is_the_same_under_torch_func():
    hidden, weight = leaf(2, 3, 4, dtype=torch.float64), leaf(5, 4, dtype=torch.float64)

    def loss(hidden):
        return ff.linear_cross_entropy(hidden, weight, torch.tensor([1, -100, 0]), consistency=2)

    eager = loss(hidden)
    torch.testing.assert_close(
        torch.func.grad_and_value(loss)(hidden), (*torch.autograd.grad(eager, hidden), eager)
    )


def test_a_hopeless_target_has_a_finite_loss():
    loss = ff.linear_cross_entropy(
        torch.tensor([[1000.0]]), torch.tensor([[1.0], [-1.0]]), torch.tensor([1])
    )
    assert loss == 2000


@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_score_acts_as_in_torch(rows):
    inputs = {"hidden": leaf(rows, 4), "weight": leaf(5, 4), "target": torch.full((rows,), -100)}
    torch.testing.assert_close(
        differentiate(ff.linear_cross_entropy, inputs),
        differentiate(unfused, inputs),
        equal_nan=True,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_higher_derivatives(reduction):
    def loss(hidden, weight):
        return ff.linear_cross_entropy(
            hidden, weight, torch.tensor([1, -100, 0]), label_smoothing=0.1, reduction=reduction
        )

    inputs = (leaf(3, 4, dtype=torch.float64), leaf(5, 4, dtype=torch.float64))
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, inputs)


def test_bad_arguments():
    hidden, weight = leaf(2, 4), leaf(5, 4)
    with pytest.raises(IndexError, match="outside the 5 classes"):
        ff.linear_cross_entropy(hidden, weight, torch.tensor([0, 5]))
    with pytest.raises(ValueError, match="target"):
        ff.linear_cross_entropy(hidden, weight, torch.tensor([0]))
    with pytest.raises(ValueError, match="consistency needs"):
        ff.linear_cross_entropy(hidden[:1], weight, torch.tensor([0]), consistency=1)
    with pytest.raises(ValueError, match="reduction"):
        ff.linear_cross_entropy(hidden, weight, torch.tensor([0, 1]), reduction="max")


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_bias_and_a_softcap(dtype, name, reduction, softcap):
    def capped(hidden, weight, bias, target, softcap, **options):
        logits = F.linear(hidden, weight, bias)
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        return F.cross_entropy(logits, target, **options)

    inputs = {
        "hidden": leaf(100, 24, dtype=dtype),
        "weight": leaf(61, 24, dtype=dtype, scale=0.5),
        "bias": leaf(61, dtype=dtype),
    }
    target = torch.randint(61, (100,)).masked_fill(torch.rand(100) < 0.2, -100)
    options = {"target": target, "label_smoothing": 0.1, "softcap": softcap, "reduction": reduction}
    with ff.use_backend(name):
        found = differentiate(ff.linear_cross_entropy, inputs | options)
    rounded = differentiate(capped, inputs | options)
    exact = differentiate(capped, {name: x.double() for name, x in inputs.items()} | options)
    assert all(judge(found[name], rounded[name], exact[name], dtype).share <= 1 for name in exact)


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_sum_is_held_in_fp16(monkeypatch, name, reduction):
    monkeypatch.setattr(loss_sweep, "_CPU_CHUNK", 1 << 20)
    hidden = torch.full((4096, 1), 64.0, dtype=torch.float16)
    weight = torch.zeros(2, 1, dtype=torch.float16, requires_grad=True)
    with ff.use_backend(name):
        loss = ff.linear_cross_entropy(
            hidden, weight, torch.zeros(4096).long(), reduction=reduction
        )
    (loss.mean() * 1024).backward()  # as a GradScaler would
    assert weight.grad.flatten().tolist() == [-32 * 1024, 32 * 1024]


def test_the_backward_pass_keeps_the_backend_of_the_forward():
    with ff.use_backend("torch"):
        losses = ff.linear_cross_entropy(leaf(3, 4), leaf(5, 4), torch.arange(3), reduction="none")
    with mock.patch.object(torch_ops, "cross_entropy", wraps=torch_ops.cross_entropy) as spy:
        losses.sum().backward()
    spy.assert_called_once()


def test_a_second_backward_pass_gives_the_same():
    inputs = leaf(6, 4), leaf(5, 4)
    loss = ff.linear_cross_entropy(*inputs, torch.arange(6) % 5) * 3
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, inputs, retain_graph=True) for _ in "12")
    )
