"""The Triton kernels, compiled for real chips with the launchers' own arguments."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ahead_of_time import CASES, CHIPS

EVERY_CASE = bool(os.environ.get("EVERY_CASE"))
MAIN = ["causal 128", "mask 64", "dropout 64", "bias 128", "deterministic 64"]
SLOW = ["deterministic 128", "deterministic 256", "fp32 128", "fp32 512"]
# Every case would take minutes more, so the other chips take those that strain them.
STRAINING = {
    "sm_80": ["causal 128", "fp32"],
    "sm_89": ["causal 256", "bias 128", "fp32 512", "packed, short", "decoding"],
    "sm_100": ["causal 128", "paged"],
    "gfx942": ["causal 256", "bias 128", "packed, short", "paged", "norm", "softmax", "loss"],
}


def compile_for(chip, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), chip, *cases]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    launches = [json.loads(line) for line in process.stdout.splitlines()]
    assert {launch["case"] for launch in launches} == set(cases)
    for launch in launches:
        assert launch["shared"] <= CHIPS[chip][1]
        assert launch["grid"][0] < 2**31
        assert max(launch["grid"][1:], default=1) <= 65535
        assert not launch.get("miscompiled"), launch
    return launches


def assert_tight_loops(launches, tensor_cores):
    for launch in launches:
        if "loops" in launch:
            assert {tensor_cores, "LDGSTS"} <= set(launch["uses"]), launch
            assert not any(loop["spills"] for loop in launch["loops"]), launch


@pytest.mark.parametrize("size", [32, 40, 64, 72, 80, 96])
def test_head_sizes_load_vectors_and_do_not_spill_on_hopper(size):
    launches = compile_for("sm_90", [f"dense {size}"])
    assert_tight_loops(launches, "HGMMA")
    for launch in launches:
        assert launch["spilled"] == 0, launch
        assert "LDG.E.U16" not in launch.get("uses", []), launch
    partial, whole = launches[0]["loops"]
    assert partial["instructions"] <= 1.4 * whole["instructions"]


def test_main_hopper_kernels_use_wgmma_and_keep_their_loops_in_registers():
    assert_tight_loops(compile_for("sm_90", MAIN), "HGMMA")


def test_the_widest_whole_head_uses_wgmma_in_both_passes():
    launches = [launch for launch in compile_for("sm_90", ["causal 256"]) if "uses" in launch]
    assert ["HGMMA" in launch["uses"] for launch in launches] == [True, True]


def test_every_other_path_compiles_for_hopper():
    elsewhere = re.compile("|".join(["dense", "causal", "lengths", *MAIN]))
    others = [case for case in CASES if not elsewhere.search(case)]
    assert compile_for("sm_90", [case for case in others if EVERY_CASE or case not in SLOW])


def test_new_lengths_compile_nothing_new():
    launches = compile_for("sm_90", ["first lengths", "later lengths"])
    first, later = (
        {x["hash"] for x in launches if x["case"] == case}
        for case in ("first lengths", "later lengths")
    )
    assert later <= first


@pytest.mark.parametrize("chip", STRAINING)
def test_other_chips_get_a_configuration_that_fits(chip):
    assert compile_for(chip, list(CASES) if EVERY_CASE else STRAINING[chip])


def test_a_miscompiled_kernel_is_never_launched():
    script = """
import ahead_of_time
from fusedformer.kernels.backends.triton import launch
verdicts = iter([["a wrong descriptor"]])
launch._PTXAS_CAN_MISCOMPILE, launch.miscompiled = True, lambda sass: next(verdicts, [])
ahead_of_time.attention = lambda size: ahead_of_time.ff.attention(
    *ahead_of_time.leaf(3, 8, 16, 1024, size).detach()
)
ahead_of_time.main("sm_90", ["dense 64"])
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent, text=True
    )
    assert [json.loads(line)["stages"] for line in printed.splitlines()] == [2]


def test_a_tiling_that_is_too_large_shrinks_until_it_fits(tmp_path, monkeypatch):
    (tmp_path / "table.json").write_text(
        json.dumps({"sm_89": {"forward 16-bit 128 plain": [128, 128, 128, 8, 3]}})
    )
    monkeypatch.setenv("FUSEDFORMER_TILINGS", str(tmp_path / "table.json"))
    assert compile_for("sm_89", ["decoding"])[0]["stages"] == 2
