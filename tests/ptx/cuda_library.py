"""Runs the CUDA library's own host code and PTX.

The installed library holds a static CUDA runtime, which nothing can replace at run time. So the
same object files are linked once more, with stubs/runtime.cpp in its place.
"""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tvm_ffi
from building import build_once

from csrc import build
from fusedformer.kernels.backends import BACKENDS
from ptx import executor

# DLPack gives CPU tensors this index.
DEVICE = 0
# Only kernels launched with <<<>>> call these, and ours never are.
UNUSED = ["__cudaPopCallConfiguration", "__cudaGetKernel", "__cudaLaunchKernel", "cudaLaunchKernel"]


def installed_objects():
    """The object files that the last build left, or none if it had no nvcc."""
    found = (build.CSRC.parent / "build" / "native").rglob("cuda_kernels/*.o")
    stems = {source.stem for source in build.cuda_sources()}
    return sorted(path for path in found if path.stem in stems)


def embedded_ptx(path, chip):
    """All the PTX that the chip could run, with that for the latest target last."""
    with tempfile.TemporaryDirectory() as folder:
        command = [executor.TOOLKIT / "bin" / "cuobjdump", "-xptx", "all", path]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        texts = [file.read_text() for file in Path(folder).iterdir()]
    targets = {text: int(re.search(r"\.target sm_(\d+)", text)[1]) for text in texts}
    fitting = [text for text in texts if targets[text] <= executor.CHIPS[chip].capability]
    return "\n".join(sorted(fitting, key=targets.get))


def relink(objects, chip):
    """Each chip gets a library of its own, since host code may remember what it found."""
    # The digest changes the command, which makes ninja link again.
    digest = hashlib.sha1(b"".join(path.read_bytes() for path in objects)).hexdigest()
    link = [*objects, "-Wl,--no-as-needed", executor.library_path(), f"-Wl,--build-id=0x{digest}"]
    link += [f"-Wl,--defsym={symbol}=0" for symbol in UNUSED]
    stub = [executor.FOLDER / "stubs" / "runtime.cpp"]
    # -Bsymbolic keeps its calls from a real runtime that torch may have loaded.
    flags, link = ["-O0"], [*link, "-Wl,-Bsymbolic"]
    name = hashlib.sha1(repr(objects).encode()).hexdigest()[:8]
    path = build_once(executor.host_library(f"cuda_{chip}_{name}", stub, flags, link))
    ctypes.CDLL(str(path)).ptx_load_module(embedded_ptx(path, chip).encode())
    return path


def checked(function):
    def call(*arguments):
        executor.expose(arguments)
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", DEVICE), executor.STREAM):
            result = function(*arguments)
        assert executor.settings().current_device == executor.OTHER_DEVICE, "device not restored"
        return result

    return call


@cache
def _library(chip, objects):
    loaded = BACKENDS["cuda"].load(relink(objects, chip))
    kernels = {name: checked(value) for name, value in vars(loaded).items() if name != "module"}
    return SimpleNamespace(module=loaded.module, **kernels)


@contextmanager
def activate(chip, objects=None):
    """Makes the "cuda" backend take CPU tensors, as if they were on that chip."""
    if not (objects := tuple(objects or installed_objects())):
        pytest.skip("the package was built without nvcc")
    executor.choose_chip(chip, DEVICE)
    # A small chip, so that small inputs take the paths that share work between blocks.
    changes = {"declines_device": lambda like: None, "workers": lambda like: 4}
    with mock.patch.dict(vars(BACKENDS["cuda"]), changes, library=_library(chip, objects)):
        yield
