"""The ops under torch's compilers, transforms and modes."""

import io

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf, packed, qkv
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.testing import plain
from fusedformer.testing.accuracy import differentiate


def block(q, k, v, bias, weight, dropout_p=0.0, ops=ff):
    dropout = {"dropout_p": dropout_p} if dropout_p else {}
    out, lse = ops.attention(
        q, k, v, bias=bias, causal=True, sinks=weight[:2], return_lse=True, **dropout
    )
    x = ops.masked_softmax(out + lse[..., None], weight, scale=2.0, **dropout)
    x, total = ops.add_layer_norm(x, q, weight, weight, return_sum=True, **dropout)
    return ops.layer_norm(x * total, (q.shape[-1],), weight)


def plain_block(*inputs):
    return block(*inputs, ops=plain)


def block_inputs(length=9):
    return (
        *qkv(2, 2, length, length + 3, 8, dtype=torch.float32).values(),
        leaf(length, length + 3),
        leaf(8),
    )


def gradients(function, inputs, **options):
    out = function(*inputs)
    return (out, *torch.autograd.grad((out * torch.arange(8)).sum(), inputs, **options))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_opcheck_passes_for_every_op():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fusedformer":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Record():
        gradients(lambda *inputs: block(*inputs, dropout_p=0.2), block_inputs())
        differentiate(ff.varlen_attention, packed([3, 4], [5, 2]))
        ff.linear_cross_entropy(leaf(3, 4), leaf(5, 4), torch.tensor([0, 1, 2]))
    assert len({op for op, _ in calls}) == 7
    for op, args in calls:
        differentiable = op.name().endswith("forward")
        copies = [
            x.detach().requires_grad_(differentiable and x.is_floating_point())
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        torch.library.opcheck(op, copies)


def test_compile_with_dynamic_lengths_and_dropout():
    def function(*inputs):
        return block(*inputs, dropout_p=0.2)

    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, options={"fallback_random": True}
    )
    for index, length in enumerate((11, 17, 60)):
        inputs, results = block_inputs(length), []
        for run in (compiled, function):
            torch.manual_seed(length)
            with torch._dynamo.config.patch(error_on_recompile=index > 0):
                results.append(gradients(run, inputs))
        assert_close(*results)


def test_compiled_dropout_differs_per_call_and_follows_the_seed():
    compiled = torch.compile(lambda x: ff.masked_softmax(x, dropout_p=0.5), fullgraph=True)
    x = torch.zeros(4, 64)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)


def test_compile_the_other_entry_points():
    attention = ff.MultiheadAttention(16, 2, batch_first=True)

    def function(x, q, k, v, **offsets):
        y = attention(x, x, x, key_padding_mask=x[..., 0] > 1)[0]
        y = ff.scaled_dot_product_attention(y, y, y, is_causal=True)
        z = ff.varlen_attention(q, k, v, **offsets, window=(2, 2))
        return ff.linear_cross_entropy(y, z.flatten(0, 1), (x[..., 0] > 0).long())

    inputs = packed([3, 4], [5, 2]) | {"x": leaf(3, 6, 16)}
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(differentiate(compiled, inputs), differentiate(function, inputs))


def test_compile_a_patched_transformer_in_training():
    model = ff.patch(torch.nn.Transformer(16, 2, 1, 1, 32, batch_first=True))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    x, results = leaf(3, 7, 16), []
    for run in (compiled, model):
        torch.manual_seed(0)
        out = run(x, x, src_key_padding_mask=x[..., 0] > 1)
        results.append((out, torch.autograd.grad(out[..., 0].sum(), x)))
    assert_close(*results)


def test_compile_follows_use_backend():
    graphs = []
    compiled = torch.compile(
        ff.masked_softmax,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )
    compiled(torch.zeros(3))
    with ff.use_backend("reference"):
        compiled(torch.zeros(3))
    assert ["fusedformer.softmax_forward" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ff.layer_norm(
                ff.masked_softmax(ff.scaled_dot_product_attention(x, x, x, is_causal=True)), (8,)
            )

    shapes = ({2: torch.export.Dim("length", min=2)},)
    program = torch.export.export(
        Model(), (torch.randn(2, 3, 5, 8),), dynamic_shapes=shapes, strict=strict
    )
    assert "fusedformer.attention_forward" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    x = torch.randn(2, 3, 70, 8)
    assert_close(torch.export.load(file).module()(x), Model()(x))


def test_double_backward(backend):
    def second_derivatives(function, inputs):
        firsts = gradients(function, inputs, create_graph=True)[1:]
        return torch.autograd.grad(sum(x.square().mean() for x in firsts), inputs)

    inputs = block_inputs()
    assert_close(second_derivatives(block, inputs), second_derivatives(plain_block, inputs))


def test_double_backward_through_dropout_and_shared_inputs():
    x, weight = leaf(1, 2, 6, 8), leaf(8)

    def second_derivatives():
        torch.manual_seed(0)
        firsts = gradients(
            lambda x, w: block(x, x, x, None, w, 0.2), (x, weight), create_graph=True
        )[1:]
        return torch.autograd.grad(sum(first.square().mean() for first in firsts), (x, weight))

    found = second_derivatives()
    with ff.use_backend("reference"):
        assert_close(found, second_derivatives())


def test_torch_func():
    inputs = tuple(x.detach() for x in block_inputs())
    tangents, stacked = tuple(map(torch.randn_like, inputs)), torch.randn(3, *inputs[0].shape)

    def transformed(function):
        def of_q(q):
            return function(q, *inputs[1:])

        per_example = torch.func.vmap(torch.func.grad(lambda q: of_q(q)[..., 0].sum()))
        return (
            torch.func.jvp(function, inputs, tangents),
            torch.func.vmap(of_q)(stacked),
            per_example(stacked),
        )

    assert_close(transformed(block), transformed(plain_block))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(
            block(*map(forward_ad.make_dual, inputs, tangents))
        ).tangent
    assert_close(tangent, transformed(plain_block)[0][1])


def test_batched_gradients():
    inputs = block_inputs()
    d_outs = torch.randn(3, *inputs[0].shape)
    found, expected = (
        torch.autograd.grad(f(*inputs), inputs, d_outs, is_grads_batched=True)
        for f in (block, plain_block)
    )
    assert_close(found, expected)


def test_inference_mode_and_meta_tensors():
    inputs = block_inputs()
    with torch.inference_mode():
        assert_close(block(*(x.clone() for x in inputs)), plain_block(*inputs))
    meta = [x.detach().to("meta").requires_grad_() for x in inputs]
    out = block(*meta, dropout_p=0.1)
    assert [x.shape for x in torch.autograd.grad(out.sum(), meta)] == [x.shape for x in inputs]


def test_autocast_gives_torchs_dtypes():
    x = leaf(2, 2, 5, 8)
    with torch.autocast("cpu"):
        for y in (x, x.bfloat16(), x.double()):
            pairs = [
                (
                    ff.scaled_dot_product_attention(y, y, y, x[0, 0, :, :5]),
                    F.scaled_dot_product_attention(y, y, y),
                ),
                (ff.masked_softmax(y), y.softmax(-1)),
                (ff.layer_norm(y, (8,)), F.layer_norm(y, (8,))),
            ]
            assert all(ours.dtype == theirs.dtype for ours, theirs in pairs)
        with ff.use_backend("reference"):
            expected = ff.attention(x, x, x)
        torch.testing.assert_close(ff.attention(x, x, x), expected)


def test_changing_a_saved_input_is_noticed():
    q, k, v = (x * 1 for x in qkv().values())
    out = ff.attention(q, k, v)
    k.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()
