"""`patch` on torch.nn's Transformer: overrides, torch's tools and padding."""

import copy
import io
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff

pytestmark = pytest.mark.filterwarnings("ignore")


def pair(**options):
    stock = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)
    return stock, ff.patch(copy.deepcopy(stock), **options)


def sequences(length=5):
    return torch.randn(2, length, 16), torch.randn(2, 3, 16)


METHODS = [
    *(("encoder.layers.0", name) for name in ("forward", "_sa_block", "_ff_block")),
    *(("decoder.layers.0", name) for name in ("forward", "_sa_block", "_mha_block", "_ff_block")),
    *(
        (f"encoder.layers.0.{part}", "forward")
        for part in ("norm1", "linear1", "linear2", "dropout1")
    ),
    ("encoder", "forward"),
    ("decoder.layers.0.multihead_attn", "forward"),
]


@pytest.mark.parametrize("where", ["instance", "class"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("path", "method"), METHODS)
def test_an_overridden_method_is_kept(path, method, when, where, monkeypatch):
    stock = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)
    patched, inputs = copy.deepcopy(stock), sequences()
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    plain, kind = stock(*inputs, **padding), type(stock.get_submodule(path))
    original = getattr(kind, method)

    def bent(*args, **kwargs):
        out = original(*args, **kwargs)
        return (out[0].sin(), out[1]) if isinstance(out, tuple) else out.sin()

    if when == "after":
        ff.patch(patched, skip_padding=True)
    if where == "class":
        monkeypatch.setattr(kind, method, bent)
    for model in (stock, patched) if where == "instance" else ():
        setattr(model.get_submodule(path), method, bent.__get__(model.get_submodule(path)))
    ff.patch(patched)
    padding["memory_key_padding_mask"] = padding["src_key_padding_mask"]
    assert not torch.allclose(stock(*inputs, **padding), plain)
    torch.testing.assert_close(patched(*inputs, **padding), stock(*inputs, **padding))


def test_jit_trace_gives_a_portable_model():
    stock, patched = pair()
    traced, inputs = torch.jit._trace.trace(patched, sequences(), check_trace=False), sequences(9)
    assert "fusedformer::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(*inputs), stock(*inputs))


class Caller(nn.Module):
    """The older exporter turns the defaults of the outermost `forward` into tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, src, tgt):
        return self.model(src, tgt)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo):
    import onnxruntime

    (stock, patched), file, inputs = pair(), io.BytesIO(), sequences()
    options = {"input_names": ["src", "tgt"], "dynamo": dynamo}
    program = torch.onnx.export(
        Caller(patched).eval(), sequences(), None if dynamo else file, **options
    )
    model = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    feed = {"src": inputs[0].numpy(), "tgt": inputs[1].numpy()}
    (found,) = onnxruntime.InferenceSession(model).run(None, feed)
    torch.testing.assert_close(torch.from_numpy(found), stock.eval()(*inputs))


def test_fx_sees_the_same_leaves():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0)
    stock = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.TransformerEncoder(layer, 1))
    stock[1].register_forward_hook(lambda module, inputs, out: out + 1)
    traced = [torch.fx.symbolic_trace(x) for x in (stock, ff.patch(copy.deepcopy(stock)))]
    assert traced[0].code == traced[1].code
    x = torch.randn(3, 2, 16)
    with ff.report() as found:
        torch.testing.assert_close(traced[1](x), stock(x))
    assert found.calls["attention", "cpu"] == 1
    own = nn.Sequential(ff.Linear(16, 16), ff.LayerNorm(16), ff.RMSNorm(16))
    torch.testing.assert_close(torch.fx.symbolic_trace(own)(x), own(x))


def test_flops_are_counted():
    def flops(model):
        with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(MATH):
            model(*sequences())
        return counter.get_total_flops()

    MATH = nn.attention.SDPBackend.MATH  # torch has no formula for its own fused CPU kernel
    assert len(set(map(flops, pair()))) == 1


def test_tensor_and_sequence_parallelism():
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, parallel

    stock = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    patched, x = ff.patch(copy.deepcopy(stock)), torch.randn(2, 6, 16)
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "3": parallel.RowwiseParallel(),
    }
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel.parallelize_module(patched, init_device_mesh("cpu", (1,)), plan)
        for model in (stock, patched):
            model(x).square().sum().backward()
        torch.testing.assert_close(patched[0].weight.grad.full_tensor(), stock[0].weight.grad)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_batch_that_is_all_padding(hooked):
    encoder = pair()[1].encoder.eval()
    if hooked:
        encoder.layers[0].register_forward_hook(lambda *_: None)
    with torch.no_grad():
        out = encoder(
            torch.randn(2, 4, 16), src_key_padding_mask=torch.ones(2, 4, dtype=torch.bool)
        )
    assert out.shape == (2, 4, 16)
    assert not out.any()


def test_nested_tensors_are_taken():
    stock, patched = (model.encoder.eval() for model in pair())
    x = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(5, 16)])
    with torch.no_grad():
        torch.testing.assert_close(patched(x).unbind(), stock(x).unbind())


def test_fp16_weights_overflow_no_sooner_than_torchs():
    stock = nn.MultiheadAttention(64, 1, bias=False, dtype=torch.float16)
    with torch.no_grad():
        stock.in_proj_weight.copy_(torch.eye(64).repeat(3, 1))
    x = torch.full((3, 1, 64), 40.0, dtype=torch.float16)  # 64 * 40 * 40 is past 65504
    torch.testing.assert_close(ff.patch(copy.deepcopy(stock))(x, x, x), stock(x, x, x))


@given(data=st.data())
def test_skip_padding_keeps_real_positions_and_gradients(data):
    batch_first, norm_first, causal, floats = (data.draw(st.booleans()) for _ in range(4))
    activation = data.draw(st.sampled_from(["relu", "gelu", nn.SiLU()]))
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0.0, activation, batch_first=batch_first, norm_first=norm_first
    )
    stock = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16))
    nn.init.normal_(stock.norm.bias)
    patched = ff.patch(copy.deepcopy(stock), skip_padding=True)
    padding = (torch.rand(3, 6) < 0.5) & (torch.arange(6) > 0)
    masks = [torch.ones(6, 6, dtype=torch.bool).triu(1) if causal else None, padding]
    if floats:
        masks = [x if x is None else torch.zeros(x.shape).masked_fill(x, -torch.inf) for x in masks]
    real = ~padding if batch_first else ~padding.T
    x, slope = torch.randn(2, *real.shape, 16)

    def results(model):
        out = model(x, *masks)
        return out, torch.autograd.grad(out[real], list(model.parameters()), slope[real])

    expected = results(stock)
    with mock.patch.object(
        type(patched.layers[0]), "forward", side_effect=AssertionError
    ):  # padded
        out, gradients = results(patched)
    assert not out[~real].any()
    torch.testing.assert_close(
        (out[real], gradients), (expected[0][real], expected[1]), rtol=1e-4, atol=1e-4
    )
