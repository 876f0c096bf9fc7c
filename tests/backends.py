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

ALL = os.environ.get("BACKENDS", "reference,cpu,cpu-baseline,cpu-16-lanes,triton").split(",")
KERNELS = [name for name in ALL if name != "reference"]
SLOW = [] if GPU else ["triton"]


def build_once(library):
    directory = BUILD_DIRECTORY / library.name
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build.build([library], directory)[0]


@cache
def _other_library(name):
    if name == "cpu-baseline":
        return native.load_library(Path(native.__file__).with_name("cpu_baseline.so"))
    # AVX-512's vector width, compiled for whatever this processor has.
    flags = ["-DFF_LANES=16", "-O1", "-Wno-psabi"]
    return native.load_library(build_once(build.cpu_library("cpu_16_lanes", flags)))


def device_of(name):
    return "cuda" if GPU and name in ("triton", "cuda") else "cpu"


@contextmanager
def activate(name):
    family, _, variant = name.partition("-")
    with ExitStack() as stack, ff.use_backend(family):
        if variant:
            stack.enter_context(mock.patch.dict(vars(BACKENDS[family]), library=_other_library(name)))
        if device_of(name) != "cpu":
            stack.enter_context(torch.device(device_of(name)))
        yield
