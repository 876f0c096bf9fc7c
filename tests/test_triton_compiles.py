"""The Triton kernels, compiled for real chips with the launchers' own arguments."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ahead_of_time import CASES, CHIPS, MAIN_CASES

# Every case for sm_90 would take minutes more, so the other chips take those that strain them.
STRAINING = ["causal 256", "bias 128", "fp32 512", "packed, short", "decoding", "norm", "softmax"]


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
    return launches


def test_main_hopper_kernels_use_wgmma_and_do_not_spill():
    for launch in compile_for("sm_90", MAIN_CASES):
        assert launch["spilled"] == 0, launch
        assert launch["kernel"] == "summary_kernel" or {"HGMMA", "LDGSTS"} <= set(
            launch["instructions"]
        ), launch


def test_every_other_path_compiles_for_hopper():
    assert compile_for(
        "sm_90", [case for case in CASES if case not in MAIN_CASES and "lengths" not in case]
    )


def test_new_lengths_compile_nothing_new():
    launches = compile_for("sm_90", ["first lengths", "later lengths"])
    first, later = (
        {x["hash"] for x in launches if x["case"] == case}
        for case in ("first lengths", "later lengths")
    )
    assert later <= first


@pytest.mark.parametrize("chip", ["sm_80", "sm_86", "gfx942"])
def test_other_chips_get_a_configuration_that_fits(chip):
    assert compile_for(chip, list(CASES) if os.environ.get("EVERY_CASE") else STRAINING)


def test_a_tiling_that_is_too_large_shrinks_until_it_fits(tmp_path, monkeypatch):
    (tmp_path / "table.json").write_text(
        json.dumps({"sm_86": {"forward 16-bit 128 plain": [128, 128, 128, 8, 3]}})
    )
    monkeypatch.setenv("FUSEDFORMER_TILINGS", str(tmp_path / "table.json"))
    assert compile_for("sm_86", ["decoding"])[0]["stages"] == 2
