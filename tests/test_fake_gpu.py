"""Dispatch and autocast, on fake CUDA tensors. The PTX executor only ever sees CPU tensors."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from backends import GPU
from torch._subclasses.fake_tensor import FakeTensorMode

import fusedformer as ff
from fusedformer.integrations import payoff
from fusedformer.kernels.backends import BACKENDS

pytestmark = pytest.mark.skipif(GPU, reason="a real GPU runs the real thing")
H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132)


@pytest.fixture(autouse=True)
def _fake_h100():
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=H100),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.dict(vars(BACKENDS["cuda"]), _obstacles={torch.device("cuda", 0): None}),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def fake(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_triton_is_the_default_and_cuda_says_what_it_declines():
    assert ff.explain(ff.attention, *[fake(1, 2, 8, 64)] * 3).backend == "triton"
    for x, reason in (
        (fake(1, 2, 8, 64, dtype=torch.float32), "float16 only"),
        (fake(1, 2, 8, 256), "up to 128"),
    ):
        assert reason in ff.explain(ff.attention, x, x, x).declined["cuda"]


def test_autocast_gives_torchs_gpu_dtypes():
    x, wide = fake(1, 2, 8, 64), fake(1, 2, 8, 64, dtype=torch.float32)
    torch.set_autocast_enabled("cuda", True)
    try:
        assert ff.attention(wide, x, x).dtype == torch.get_autocast_dtype("cuda")
        results = ff.masked_softmax(x), ff.layer_norm(x, 64, fake(64)), ff.add_layer_norm(x, x)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [result.dtype for result in results] == [torch.float32] * 3


def ops_of(model, *inputs):
    with ff.report() as found:
        model(*inputs)
    return {op for op, backend in found.calls if backend in BACKENDS}, str(found)


@pytest.mark.parametrize("training", [False, True])
def test_a_patched_model_leaves_small_inputs_to_its_own_code(training):
    options = {"batch_first": True, "device": "cuda", "dtype": torch.bfloat16}
    layer = ff.patch(torch.nn.TransformerDecoderLayer(64, 1, **options)).train(training)
    layer.requires_grad_(False)
    small, large = fake(2, 8, 64), fake(payoff.FEWEST_ELEMENTS // 512, 8, 64)
    ops, text = ops_of(layer, small, small)
    assert ops == {"attention"}
    assert payoff.HOST_BOUND in text
    assert ops_of(layer, large, large)[0] == {"attention", "layer_norm"}
    with ff.use_backend("triton"):
        assert ops_of(layer, small, small)[0] == {"attention", "layer_norm"}


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("rows", [1, payoff.FEWEST_ELEMENTS])
def test_a_checkpoints_two_runs_choose_alike(fuses, rows):
    """The first has no gradients, and the two choices have different dropout."""
    choices = set()
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            choices.add(payoff.stock_is_faster(torch.nn.Dropout(), fake(rows, 1), fuses=fuses))
    assert choices == {rows == 1}
