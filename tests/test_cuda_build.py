"""What nvcc made of the CUDA kernels, read from the installed library."""

import re
import subprocess

import pytest
import triton

from fusedformer.kernels.backends import BACKENDS

LIBRARY = BACKENDS["cuda"].library_path()
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="built without nvcc")


def dump(*options):
    return subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, *options, LIBRARY], text=True
    )


def test_it_holds_code_for_ampere_and_hopper_and_ptx_for_later_chips():
    assert set(re.findall(r"sm_\d+", dump("-lelf"))) >= {"sm_80", "sm_90"}
    assert "sm_90" in dump("-lptx")


def test_it_loads_without_a_cuda_runtime():
    assert "libcudart" not in subprocess.check_output(["ldd", LIBRARY], text=True)
    assert callable(BACKENDS["cuda"].library.attention_forward)


def test_registers_do_not_spill():
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", dump("-res-usage"))
    assert len(usage) == 2 * 36
    assert [name for name, stack in usage if int(stack)] == []


def test_kernels_use_tensor_cores_async_copies_and_wide_accesses():
    kernels = re.split(r"Function : ", dump("-sass", "-arch", "sm_90"))[1:]
    assert len(kernels) == 36
    for code in kernels:
        name = code.partition("\n")[0]
        attention = "attention" in name.rpartition("_cu_")[2]
        wanted = (
            ("HMMA", "LDSM", r"LDGSTS\S*\.128", r"STG\.E\.128")
            if attention
            else (r"LDG\.E\.128", r"STG\.E\.128")
        )
        assert [pattern for pattern in wanted if not re.search(pattern, code)] == [], name
