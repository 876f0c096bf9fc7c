"""What nvcc made of the CUDA kernels, read from the installed library."""

import re
import subprocess
from itertools import product
from unittest import mock

import pytest
import torch
from backends import GPU
from cuda_counts import KERNELS, LIBRARY, disassemble, dump, our_kernel, resources
from torch._subclasses.fake_tensor import FakeTensorMode

import fusedformer as ff
from csrc import build
from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.triton import wgmma_descriptors

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="built without nvcc")


def test_it_holds_code_for_ampere_and_hopper_and_ptx_for_later_chips():
    # Some releases of cuobjdump list sm_90a as sm_90.
    assert set(re.findall(r"sm_\d+", dump("-lelf"))) >= {"sm_80", "sm_90"}
    assert set(re.findall(r"\.target (\w+)", dump("-ptx"))) == {"sm_80", "sm_90a"}


def test_it_loads_without_a_cuda_runtime():
    assert "libcudart" not in subprocess.check_output(["ldd", LIBRARY], text=True)
    assert callable(BACKENDS["cuda"].library.attention_forward)


@pytest.mark.skipif(GPU, reason="a real GPU runs the real thing")
def test_it_declines_when_the_driver_cannot_run_it():
    """The library's own runtime answers, and to it no driver is too old a driver."""
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.dict(vars(BACKENDS["cuda"]), _obstacles={}),
        FakeTensorMode(),
        ff.use_backend("cuda"),
        pytest.raises(ff.BackendError, match=r"update the driver.*CUDA failed"),
    ):
        ff.masked_softmax(torch.empty(2, 3, device="cuda"))


def test_an_nvcc_without_sm_90a_builds_the_rest(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\ncase "$*" in *90a*) echo unsupported >&2; exit 1;; esac\n')
    nvcc.chmod(0o755)
    monkeypatch.setattr(build, "NVCC", str(nvcc))
    monkeypatch.delenv("FUSEDFORMER_CUDA_ARCHS", raising=False)
    with pytest.warns(UserWarning, match="without the Hopper kernels: unsupported"):
        library = build.cuda_library()
    left_out = {source.name for source in {*build.cuda_sources()} - {*library.sources}}
    assert left_out == {"hopper_forward.cu", "hopper_backward.cu"}
    assert "-DFF_HOPPER" not in library.compile


@pytest.mark.parametrize(
    ("arch", "known"), [("sm_80", "$^"), ("sm_90", r"attention_forward_kernel\w+Li128ELb0")]
)
def test_registers_do_not_spill(arch, known):
    """docs/cuda.md names the one exception."""
    assert len(resources(arch)) >= 56
    spilling = [name for name, (_, stack) in resources(arch).items() if stack]
    assert [name for name in spilling if not re.search(known, name)] == []


# The forward limits are FlashAttention-2's counts on sm_80.
@pytest.mark.parametrize(("arch", "direction"), KERNELS)
@pytest.mark.parametrize(("size", "forward_limit"), [(64, 6.3), (128, 4.5)])
def test_instructions_per_product(arch, direction, size, forward_limit):
    limit = forward_limit if direction == "forward" else 7
    assert our_kernel(arch, direction, size)[1].plain_step() <= limit


def test_hoppers_kernels_stay_asynchronous():
    for direction, size in product(("forward", "backward"), (64, 128)):
        ((name, sass),) = disassemble("sm_90a", KERNELS["sm_90a", direction].format(size)).items()
        # Where ptxas serialises products, it waits after each.
        assert 0 < 3 * sass.count("WARPGROUP.DEPBAR") <= sass.count("HGMMA"), name
        assert sass.count("USETMAXREG") == 2, name
        assert "UTMALDG" in sass, name
        assert wgmma_descriptors.miscompiled(sass) == [], name


def test_row_kernels_use_wide_accesses():
    kernels = disassemble("sm_80", r"(softmax|norm)\w*_kernelILNS_5DTypeE1ELb1")
    assert len(kernels) == 4
    assert all("LDG.E.128" in sass and "STG.E.128" in sass for sass in kernels.values())
