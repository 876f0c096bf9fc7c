"""The Python around the GPU kernels, on fake CUDA tensors, so that a real GPU meets no typo."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from backends import GPU
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from triton.runtime.interpreter import InterpretedFunction

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS, cuda, dispatch, native
from fusedformer.kernels.backends.triton import launch
from fusedformer.kernels.ops import kernel
from fusedformer.testing.check import CASES

pytestmark = pytest.mark.skipif(GPU, reason="a real GPU runs the real thing")
H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132)


def index_by_ops(x, index):
    """The two forms of index that the ops use: a plane, and a new last axis."""
    assert isinstance(index, int) or index == (slice(None), None)
    return x.select(0, index) if isinstance(index, int) else x.unsqueeze(1)


@pytest.fixture
def launched():
    """Fakes an H100, and collects the kernels that reach it."""
    names = []

    def triton_launch(kernel, *arguments, grid, warmup, enable_fp_fusion, **options):
        assert set(options) <= {"num_warps", "num_stages"}
        assert all(isinstance(size, int) and size > 0 for size in grid)
        inspect.signature(kernel.fn).bind(*arguments)
        names.append(kernel.fn.__name__)

    library = SimpleNamespace(
        **{name: lambda *_, name=name: names.append(name) for name in native.KERNEL_NAMES}
    )
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=H100),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(InterpretedFunction, "run", triton_launch),
        mock.patch.object(launch, "_on_device", return_value=nullcontext()),
        mock.patch.dict(vars(BACKENDS["cuda"]), library=library),
        mock.patch.object(cuda, "_BUILT", True),
        mock.patch.object(kernel.Kernel, "on", kernel.Kernel._run),
        # These two methods ask the driver for the device before they reach the fake mode.
        mock.patch.object(
            FakeTensor, "copy_", lambda x, y: torch.ops.aten.copy_(x, y), create=True
        ),
        mock.patch.object(FakeTensor, "__getitem__", index_by_ops, create=True),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield names
    launch.chip_of.cache_clear()


def fake(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def forward_and_backward(op, arguments):
    """Autograd's engine needs a real GPU, so each op's rule is called by hand."""
    rules = []

    def record(self, call):
        backend = dispatch.choose(self.name, call)
        context = SimpleNamespace(
            needs_input_grad=[
                x is not None and x.is_floating_point() for x in call[: self.differentiable]
            ]
        )
        context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
        context.set_materialize_grads = context.mark_non_differentiable = lambda *_: None
        with torch.no_grad():
            outputs = self.function.forward(context, call, backend)
        rules.append(
            lambda: self.function.backward(context, outputs[0], *[None] * (len(outputs) - 1))
        )
        return outputs

    with mock.patch.object(kernel.Op, "__call__", record):
        result = getattr(ff, op)(**arguments)
    with torch.no_grad():
        return result, rules[0]()


@pytest.mark.parametrize("backend_name", ["triton", "cuda"])
@pytest.mark.parametrize("case", CASES)
def test_every_launcher_runs(launched, backend_name, case):
    op, make = CASES[case]
    arguments = {
        name: fake(*x.shape, dtype=x.dtype).requires_grad_(name == "x") if torch.is_tensor(x) else x
        for name, x in make(fake).items()
    }
    with ff.use_backend(backend_name):
        _, gradients = forward_and_backward(op, arguments)
    first = next(iter(arguments.values()))
    assert (gradients[0].shape, gradients[0].device) == (first.shape, first.device)
    assert len(launched) >= 2


def test_triton_is_the_default_and_cuda_says_what_it_declines(launched):
    assert ff.explain(ff.attention, *[fake(1, 2, 8, 64)] * 3).backend == "triton"
    for x, reason in (
        (fake(1, 2, 8, 64, dtype=torch.float32), "float16 only"),
        (fake(1, 2, 8, 256), "up to 128"),
    ):
        assert reason in ff.explain(ff.attention, x, x, x).declined["cuda"]


def test_autocast_gives_torchs_gpu_dtypes(launched):
    x, wide = fake(1, 2, 8, 64), fake(1, 2, 8, 64, dtype=torch.float32)
    torch.set_autocast_enabled("cuda", True)
    try:
        assert ff.attention(wide, x, x).dtype == torch.get_autocast_dtype("cuda")
        results = ff.masked_softmax(x), ff.layer_norm(x, 64, fake(64)), ff.add_layer_norm(x, x)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [result.dtype for result in results] == [torch.float32] * 3
