"""Faults planted in the CUDA backend, each of which would be silent or rare on a GPU."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import backends
import pytest
import torch
from building import BUILD_DIRECTORY
from helpers import check, leaf, qkv
from tvm_ffi import libinfo

import ptx
from csrc import build
from ptx import cuda_library


def attend():
    """Several tiles of queries and of keys, with a bias whose gradient all of them add to."""
    check("attention", qkv(2, 1, 70, 300, dtype=torch.float16), bias=leaf(1, 300))


def attend_to_huge_scores():
    """If scale * score - maximum is fused, exp overflows on the product's rounding error."""
    check("attention", qkv(1, 1, 40, 70, dtype=torch.bfloat16, scale=1e5), scale=0.3)


PLAIN_ADD = (
    r"{ .reg .f32 sum; ld.global.f32 sum, \1; add.f32 sum, sum, \2; st.global.f32 \1, sum; }"
)


@pytest.mark.parametrize(
    ("pattern", "replacement", "run", "message"),
    [
        (
            r"(?:atom|red)\.\S*add\.f32\s+(?:\S+, )?(\[\S+\]), (\S+);",
            PLAIN_ADD,
            attend,
            "race in global",
        ),
        (r"mul\.rn\.f32", "mul.f32", attend_to_huge_scores, "Verdict"),
        (r"bar\.sync\s+0;", "", attend, "race in shared|before the wait"),
        (r"cp\.async\.wait_(group|all)[^;]*;", "", attend, "before the wait"),
    ],
    ids=["an atomic made plain", "a contracted multiply", "a removed barrier", "a removed wait"],
)
def test_in_a_kernel_the_executor_catches(pattern, replacement, run, message):
    with backends.activate("cuda-sm_80"):
        run()
        with (
            ptx.editing(lambda text: re.sub(pattern, replacement, text)),
            pytest.raises((RuntimeError, AssertionError), match=message),
        ):
            run()


def launch_probe(folder, pattern, replacement):
    """Launches a kernel through an edited copy of launch.cuh, and returns the error."""
    (folder / "cuda").mkdir(parents=True, exist_ok=True)
    header, edits = re.subn(pattern, replacement, (build.CSRC / "cuda/launch.cuh").read_text())
    assert edits
    (folder / "cuda/launch.cuh").write_text(header)
    includes = [folder, build.CSRC, libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    command = [build.NVCC, "-std=c++20", "-Xcompiler=-fPIC", "-arch=compute_80", "-c"]
    command += [*(f"-I{path}" for path in includes), Path(__file__).with_name("probe.cu")]
    subprocess.run(command, cwd=folder, check=True)

    probe = ctypes.CDLL(str(cuda_library.relink([folder / "probe.o"], "sm_80"))).probe
    probe.restype, place = ctypes.c_char_p, torch.zeros(1, dtype=torch.int32)
    ptx.executor.choose_chip("sm_80", cuda_library.DEVICE)
    error = cuda_library.checked(lambda x: probe(ctypes.c_void_p(x.data_ptr())))(place)
    assert place == (error is None)
    return error and error.decode()


@pytest.mark.skipif(not shutil.which(build.NVCC), reason="needs nvcc")
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("^", "", None),
        (r"TVMFFIEnvGetStream\(.*?\)", "nullptr", "another stream"),
        (r"const OnDevice \w+\(.*;", "", "another device"),
    ],
    ids=["no fault", "a null stream", "a missing device guard"],
)
def test_in_a_launch_the_executor_catches(pattern, replacement, message):
    error = launch_probe(
        BUILD_DIRECTORY / f"probe {message}".replace(" ", "_"), pattern, replacement
    )
    assert message in error if message else error is None
