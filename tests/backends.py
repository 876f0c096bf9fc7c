"""The backends that the shared suite runs over, and how to switch to each."""

import fcntl
import os
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import fusedformer as ff
from csrc import build
from fusedformer.kernels.backends import BACKENDS, native

GPU = torch.cuda.is_available()
BUILD_DIRECTORY = Path(__file__).parents[1] / "build" / "tests"

# Between them, "cpu" and this build cover both 8 and 16 lanes on any x86 processor.
OTHER_WIDTH = "cpu-avx2" if BACKENDS["cpu"].instruction_set == "avx512" else "cpu-16-lanes"

ALL = os.environ.get(
    "BACKENDS", f"reference,cpu,cpu-baseline,{OTHER_WIDTH},triton,cuda-emulated" + ",cuda" * GPU
).split(",")
KERNELS = [name for name in ALL if name != "reference"]
SLOW = ["cuda-emulated", "cuda-sanitised"] + ["triton"] * (not GPU)
EMULATION = Path(__file__).parent / "emulation"
# The widest dtype in which the active backend has attention.
attention_dtype = torch.float32


def build_once(library):
    directory = BUILD_DIRECTORY / library.name
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build.build([library], directory)[0]


def emulated_library(name, sources, flags=()):
    """Compiles CUDA sources for the host, with the emulation's headers ahead of the real ones."""
    command = [build.CXX, "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-march=native"]
    command += ["-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none", *flags]
    sources = [*sources, EMULATION / "fibers.cpp"]
    return build.Library(name, sources, [*command, f"-I{EMULATION}", "-x", "c++"], command)


def sanitised_library():
    # Fibers switch stacks behind the sanitiser's back, so it watches the heap and array bounds.
    flags = ["-fsanitize=address,bounds,alignment", "--param=asan-stack=0", "-fno-sanitize-recover"]
    return emulated_library("cuda_sanitised", build.cuda_sources(), flags)


@cache
def _other_library(name):
    if name in ("cpu-baseline", "cpu-avx2"):
        return native.load_library(Path(native.__file__).with_name(name.replace("-", "_") + ".so"))
    if name == "cuda-emulated":
        return native.load_library(
            build_once(emulated_library("cuda_emulated", build.cuda_sources()))
        )
    if name == "cuda-sanitised":
        return native.load_library(build_once(sanitised_library()))
    # AVX-512's vector width, compiled for whatever this processor has.
    flags = ["-DFF_LANES=16", "-O1", "-Wno-psabi"]
    return native.load_library(build_once(build.cpu_library("cpu_16_lanes", flags)))


def device_of(name):
    return "cuda" if GPU and name in ("triton", "cuda") else "cpu"


@contextmanager
def activate(name, library=None):
    family, _, variant = name.partition("-")
    with ExitStack() as stack, ff.use_backend(family):
        if variant:
            changes = {"library": library or _other_library(name)}
            if family == "cuda":
                changes |= {"declines_device": lambda like: None, "workers": lambda like: 4}
            stack.enter_context(mock.patch.dict(vars(BACKENDS[family]), changes))
        if family == "cuda":
            stack.enter_context(mock.patch.dict(globals(), attention_dtype=torch.bfloat16))
        if device_of(name) != "cpu":
            stack.enter_context(torch.device(device_of(name)))
        yield
