"""torch.nn's modules and `patch`."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import kernels_run, leaf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusedformer as ff

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested|mismatched).*")


def test_pytorchs_own_samples():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("torch_samples.py"),
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:]


@settings(max_examples=150)
@given(data=st.data())
def test_multihead_attention_equals_torchs(data):
    def either(*choices):
        return data.draw(st.sampled_from(choices or (False, True)))

    sharing = either("all", "key and value", "none", "other widths")
    options = {name: either() for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    options |= {"kdim": 5, "vdim": 7} if sharing == "other widths" else {}
    theirs, ours = nn.MultiheadAttention(12, 3, **options), ff.MultiheadAttention(12, 3, **options)
    nn.utils.vector_to_parameters(
        torch.randn(sum(x.numel() for x in theirs.parameters())) / 3, theirs.parameters()
    )
    ours.load_state_dict(theirs.state_dict())
    batch, keys = either((), (2,)), 4 if sharing == "all" else 6

    def sequence(length, width):
        return (
            leaf(*batch, length, width) if options["batch_first"] else leaf(length, *batch, width)
        )

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.3) & (torch.arange(keys) > 0)
        return either(None, hidden, leaf(*shape))

    query = sequence(4, 12)
    key = query if sharing == "all" else sequence(keys, options.get("kdim", 12))
    value = key if sharing in ("all", "key and value") else sequence(keys, options.get("vdim", 12))
    call = {
        "key_padding_mask": mask(*batch, keys),
        "attn_mask": mask(*either((), (3 * (len(batch) + 1),)), 4, keys),
    }
    call |= {"need_weights": either(), "average_attn_weights": either()}
    if either():
        call |= {"attn_mask": torch.ones(4, keys, dtype=torch.bool).triu(1), "is_causal": True}

    def results(module):
        outputs = module(query, key, value, **call)
        loss = sum(x.square().sum() for x in outputs if x is not None)
        leaves = [
            x for x in (query, key, value, *call.values()) if torch.is_tensor(x) and x.requires_grad
        ]
        return outputs, torch.autograd.grad(loss, [*leaves, *module.parameters()])

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_wholly_padded_sequence_gives_zeros(need_weights):
    module, x = ff.MultiheadAttention(8, 2, batch_first=True), leaf(2, 3, 8)
    out, weights = module(x, x, x, torch.tensor([[False] * 3, [True] * 3]), need_weights)
    out.sum().backward()
    assert not out[1].any()
    assert not x.grad[1].any()
    assert weights is None or not weights[1].any()


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_patched_transformer_runs_our_kernels(norm_first, mode):
    stock = nn.Transformer(16, 2, 2, 1, 32, 0.0, batch_first=True, norm_first=norm_first).train(
        mode == "train"
    )
    patched = ff.patch(copy.deepcopy(stock))
    padding = torch.arange(7) >= torch.tensor([[7], [3]])
    inputs = (
        torch.randn(2, 7, 16),
        torch.randn(2, 5, 16),
        None,
        stock.generate_square_subsequent_mask(5),
    )
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.set_grad_enabled(mode == "train"):
        with kernels_run() as counts:
            found = patched(*inputs, **masks)
        torch.testing.assert_close(found, stock(*inputs, **masks))
    assert counts == {"attention_forward": 4, "layer_norm_forward": 9}


@pytest.mark.parametrize("subclass", [False, True])
def test_float_masks_are_read_rightly_in_eval(subclass):
    kind = (
        type("Own", (nn.TransformerEncoderLayer,), {}) if subclass else nn.TransformerEncoderLayer
    )
    encoder = nn.TransformerEncoder(kind(16, 2, 32, batch_first=True), 2).eval()
    x, soft_padding = torch.randn(2, 5, 16), torch.tensor([[0, 0, 0, -0.5, -1.0]] * 2)
    for masks in ({"mask": torch.randn(5, 5)}, {"src_key_padding_mask": soft_padding}):
        expected = encoder(x, **masks)
        with torch.no_grad(), kernels_run() as counts:
            torch.testing.assert_close(ff.patch(copy.deepcopy(encoder))(x, **masks), expected)
        assert counts["attention_forward"] == 2


def test_patch_keeps_parameters_hooks_and_the_optimiser():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    optimiser, before, calls = (
        torch.optim.SGD(model.parameters(), 0.1),
        copy.deepcopy(model.state_dict()),
        [],
    )
    hooks = [
        part.register_forward_hook(lambda *_: calls.append(1))
        for part in (model.self_attn, model.norm1, model.dropout2)
    ]
    assert ff.patch(ff.patch(model)) is model
    assert (type(model.self_attn), type(model.norm1)) == (ff.MultiheadAttention, ff.LayerNorm)
    torch.testing.assert_close(model.state_dict(), before)
    x = torch.randn(3, 2, 8)
    (model(x) * x).sum().backward()
    optimiser.step()
    assert len(calls) == 3
    assert not torch.equal(model.self_attn.in_proj_weight, before["self_attn.in_proj_weight"])

    for hook in hooks:
        hook.remove()
    model.eval()
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert type(twin.self_attn) is ff.MultiheadAttention
        assert torch.equal(twin(x), model(x))


def test_patch_leaves_a_subclasss_own_forward():
    class Doubling(nn.LayerNorm):
        def forward(self, x):
            return 2 * x

    assert ff.patch(Doubling(1))(torch.ones(1)) == 2
