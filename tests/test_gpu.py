"""What only a GPU can show. The shared suite runs there too."""

import backends
import pytest
import torch
from helpers import check, qkv

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate

pytestmark = pytest.mark.skipif(not backends.GPU, reason="needs a GPU")


@pytest.fixture(params=["triton", "cuda"])
def gpu_backend(request):
    with backends.activate(request.param):
        yield


def all_ops(q, k, v, dropout_p=0.0):
    x = ff.masked_softmax(ff.attention(q, k, v, dropout_p=dropout_p))
    return ff.add_layer_norm(x, q, dropout_p=dropout_p)


def test_a_side_stream(gpu_backend):
    inputs = qkv(dtype=torch.bfloat16)
    expected = differentiate(all_ops, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run before these inputs are filled.
        late = {name: torch.zeros_like(x) for name, x in inputs.items()}
        torch.cuda._sleep(200_000_000)
        found = differentiate(
            all_ops,
            {name: x.copy_(inputs[name].detach()).requires_grad_() for name, x in late.items()},
        )
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_than_the_current(gpu_backend):
    with torch.device("cuda:1"):
        check("attention", qkv(dtype=torch.bfloat16))
    assert torch.cuda.current_device() == 0


def test_a_cuda_graph_replays_with_new_dropout(gpu_backend):
    inputs = list(qkv(dtype=torch.bfloat16).values())

    def step():
        return torch.autograd.grad(all_ops(*inputs, 0.3).square().sum(), inputs)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        gradients = step()
    replays = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        replays.append(gradients[2].clone())
    assert not torch.equal(replays[0], replays[1])
    assert torch.equal(replays[0], replays[2])


def test_long_sequences(gpu_backend):
    check("attention", qkv(1, 2, 4100, 4100, 128, dtype=torch.bfloat16), causal=True)


def test_fp32_uses_tf32_only_when_torch_allows():
    with backends.activate("triton"):
        inputs = qkv(1, 2, 256, 256, 64)
        precise = ff.attention(**inputs)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            assert 1e-5 < (ff.attention(**inputs) - precise).abs().max() < 1e-2
        finally:
            torch.backends.cuda.matmul.fp32_precision = "none"
