"""The backends that the shared suite runs over, and how to switch to each."""

import os
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from aarch64 import remote
from building import build_once
from ptx import cuda_library

import fusedformer as ff
from csrc import build
from fusedformer.kernels.backends import BACKENDS, dispatch, native

GPU = torch.cuda.is_available()

# Between them, "cpu" and this build cover both 8 and 16 lanes on any x86 processor.
OTHER_WIDTH = "cpu-avx2" if BACKENDS["cpu"].instruction_set == "avx512" else "cpu-16-lanes"

# A name such as "cuda-sm_90" is that backend's PTX for that chip, on the executor. Without a GPU,
# "triton" is Triton's interpreter, which cannot share a process with its compiler.
ON_GPU = ["triton", "cuda"] if GPU else ["triton", "cuda-sm_80", "cuda-sm_90"]
DEFAULT = ["reference", "cpu", "cpu-baseline", OTHER_WIDTH, *ON_GPU]
ALL = os.environ["BACKENDS"].split(",") if "BACKENDS" in os.environ else DEFAULT
KERNELS = [name for name in ALL if name != "reference"]
SLOW = [name for name in ALL if "-sm_" in name or (name == "triton" and not GPU)]
NEED_TRITONS_COMPILER = ["ptx/test_calibration.py", "ptx/test_triton.py"]
# For attention on the active backend, where a test names none.
attention_dtype = torch.float32


@cache
def _other_library(variant):
    if variant in ("baseline", "avx2"):
        return native.load_library(Path(native.__file__).with_name(f"cpu_{variant}.so"))
    if variant == "aarch64":
        return remote.load_library()
    # AVX-512's vector width, compiled for whatever this processor has.
    flags = [
        "-DFF_LANES=16",
        "-O1",
        "-Wno-psabi",
        f'-DFF_PAIRS="{Path(__file__).with_name("pairs.h")}"',
    ]
    return native.load_library(build_once(build.cpu_library("cpu_16_lanes", flags)))


def _variant(family, variant):
    if family == "cpu":
        return mock.patch.dict(vars(BACKENDS["cpu"]), library=_other_library(variant))
    if family == "triton":
        from ptx import triton_jit

        return triton_jit.activate(variant)
    return cuda_library.activate(variant)


def device_of(name):
    return "cuda" if GPU and name in ("triton", "cuda") else "cpu"


@contextmanager
def activate(name):
    family, _, variant = name.partition("-")
    with ExitStack() as stack, ff.use_backend(family):
        if variant:
            stack.enter_context(_variant(family, variant))
            # A plan may hold another variant's library, or what another chip declined.
            stack.enter_context(mock.patch.dict(dispatch.plans, clear=True))
        # Triton takes three times as long to compile its fp32 attention.
        if family == "cuda" or variant.startswith("sm_"):
            stack.enter_context(mock.patch.dict(globals(), attention_dtype=torch.bfloat16))
        if device_of(name) != "cpu":
            stack.enter_context(torch.device(device_of(name)))
        yield
