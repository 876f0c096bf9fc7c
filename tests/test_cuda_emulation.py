"""Whether the emulation can be trusted, and the CUDA kernels under its strictest settings."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import backends
import numpy as np
import pytest
import torch
import tvm_ffi
from helpers import check, qkv

from csrc import build
from fusedformer.kernels.backends import native
from fusedformer.transformer import Packed, Transformer, TransformerConfig

PROBE = [Path(__file__).with_name("probe.cu")]


def probe_inputs(dtype):
    """Small integers, whose products are exact, and then two floats to round."""
    halves = torch.randint(-8, 9, (32, 12)).to(dtype)
    return torch.cat((halves.view(torch.int32), torch.randn(32, 2).view(torch.int32)), 1)


def run_probe(library, inputs, dtype):
    output = inputs.new_zeros(32, 16)
    tvm_ffi.load_module(str(backends.build_once(library))).probe(
        inputs.data_ptr(), output.data_ptr(), dtype == torch.bfloat16
    )
    return output.cpu()


def places(lane_strides, value_strides):
    """A CuTe layout from (lane, value) to an index. Lanes have shape (4, 8), values (2, 2, ...)."""
    lanes = np.arange(32) % 4 * lane_strides[0] + np.arange(32) // 4 * lane_strides[1]
    values = [
        sum((value >> bit & 1) * stride for bit, stride in enumerate(value_strides))
        for value in range(1 << len(value_strides))
    ]
    return torch.tensor(lanes[:, None] + values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_emulated_wrappers_have_cutes_layouts(dtype):
    """The strides are those of CuTe's SM80_16x8x16 and SM75 LDSM traits, a second source."""
    inputs = probe_inputs(dtype)
    output = run_probe(backends.emulated_library("probe_emulated", PROBE), inputs, dtype)
    halves = inputs[:, :6].contiguous().view(dtype).float()

    a, b = torch.zeros(256), torch.zeros(128)
    a[places((32, 1), (16, 8, 128))], b[places((16, 1), (8, 64))] = halves[:, :8], halves[:, 8:]
    product = (a.view(16, 16).T @ b.view(16, 8)).T.flatten()
    expected = product[places((32, 1), (16, 8))] + torch.arange(1, 5)
    assert torch.equal(output[:, 8:12].contiguous().view(torch.float32), expected)

    shared = halves[:, :8].index_fill(0, torch.tensor(5), 0).flatten()
    loaded = output[:, :8].contiguous().view(dtype).float()
    assert torch.equal(loaded[:, :8], shared[places((2, 8), (1, 64, 128))])
    assert torch.equal(loaded[:, 8:], shared[places((16, 1), (8, 64, 128))])
    rounded = inputs[:, 6:].contiguous().view(torch.float32).to(dtype)
    assert torch.equal(output[:, 12:13].contiguous().view(dtype), rounded)


def test_the_probe_builds_for_a_gpu():
    if not shutil.which(build.NVCC):
        pytest.skip("needs nvcc")
    assert backends.build_once(build.cuda_library("probe", PROBE)).stat().st_size


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("__syncthreads();  // this stage has arrived", "//"),
        ("await_copies<0>();", ""),
        ("v.from(16 * part)", "v.from(8 * part)"),
    ],
    ids=["a removed barrier", "a removed wait", "a wrong index"],
)
def test_the_emulation_catches(old, new, request):
    original = build.CSRC / "cuda" / "attention_forward.cu"
    name = "mutant_" + re.sub(r"\W", "_", request.node.callspec.id)
    mutant = backends.BUILD_DIRECTORY / name / original.name
    mutant.parent.mkdir(parents=True, exist_ok=True)
    assert original.read_text().count(old) == 1
    mutant.write_text(original.read_text().replace(old, new))
    # Only the forward kernel is built; the others are never called.
    library = backends.emulated_library(name, [build.BINDINGS, mutant])
    library = replace(library, compile=[x for x in library.compile if x != "-fvisibility=hidden"])

    inputs = {key: x.detach() for key, x in qkv(1, 1, 64, 200, dtype=torch.float16).items()}
    with backends.activate("cuda-emulated"):
        check("attention", inputs)
    with backends.activate("cuda-emulated", native.load_library(backends.build_once(library))):  # noqa: SIM117
        with pytest.raises((AssertionError, RuntimeError), match=r"output|copies in flight"):
            check("attention", inputs)


def test_the_shared_suite_under_address_sanitizer():
    backends.build_once(backends.sanitised_library())
    runtimes = [
        subprocess.check_output([build.CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "BACKENDS": "cuda-sanitised",
        "EXAMPLES": "4",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    files = [
        Path(__file__).with_name(f"test_{name}.py")
        for name in ("attention", "attention_hard_inputs", "softmax", "layer_norm")
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "sanitised and not 2_to_the_31",
        *files,
    ]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-3000:]
    assert int(re.search(r"(\d+) passed", process.stdout)[1]) > 150


def test_a_model_with_bases_head_size_trains_a_step():
    model = Transformer(
        TransformerConfig(
            vocab_size=50, layers=1, d_model=128, d_ff=64, heads=2, attention_dropout=0.1
        )
    )
    source, target = (
        Packed.of([torch.randint(50, (n,)).tolist() for n in lengths])
        for lengths in ((9, 20), (18, 5))
    )

    def step(backend):
        torch.manual_seed(0)
        with backends.activate(backend), torch.autocast("cpu", torch.bfloat16):
            loss = model.loss(source, target, target.tokens, 0.1)
            return loss, torch.cat(
                [x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]
            )

    (loss, gradient), (expected_loss, expected) = step("cuda-emulated"), step("reference")
    torch.testing.assert_close(loss, expected_loss, rtol=0.01, atol=0)
    assert (gradient - expected).norm() < 0.03 * expected.norm()
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(model.parameters()) - 1e-3 * gradient,
        model.parameters(),
    )
    assert step("cuda-emulated")[0] < loss
