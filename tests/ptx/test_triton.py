"""The quick part of Triton on the executor. `make ptx` runs the whole shared suite there."""

import re
from unittest import mock

import backends
import pytest
import torch
from helpers import check, qkv

import ptx
from fusedformer.testing.check import CASES, run_check
from ptx import executor, triton_jit

# Attention compiles to other instructions on each chip, and the rest to nearly the same.
RUNS = [("sm_90", case, torch.bfloat16) for case in CASES if case != "linear"]
RUNS += [("sm_80", case, torch.float16) for case in ("attention, causal", "attention, packed")]


@pytest.mark.parametrize(("chip", "case", "dtype"), RUNS)
def test_the_cases_of_the_check_command(chip, case, dtype):
    with backends.activate(f"triton-{chip}"):
        verdict = run_check(case, "triton", torch.device("cpu"), dtype)
    assert verdict.startswith("ok"), verdict


def attend():
    """A negative scale is applied before the maximum is taken off, where fusing would be fatal."""
    inputs = qkv(1, 1, 64, 128, dtype=torch.bfloat16, scale=1e5)
    check("attention", {name: x.detach() for name, x in inputs.items()}, scale=-0.3)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"\b(mul|add|sub)\.rn\.f32", r"\1.f32", "Verdict"),
        (r"bar\.sync\s+0;", "", "race in shared|before the wait"),
        (r"wgmma\.wait_group[^;]*;", "", "before (its|the) wait"),
    ],
    ids=["a contracted multiply", "a removed barrier", "a removed wait"],
)
def test_in_a_kernel_the_executor_catches(pattern, replacement, message):
    with backends.activate("triton-sm_90"):
        attend()
        with (
            ptx.editing(lambda text: re.sub(pattern, replacement, text)),
            pytest.raises((RuntimeError, AssertionError), match=message),
        ):
            attend()


@pytest.mark.parametrize(
    ("method", "message"),
    [("get_current_stream", "another stream"), ("set_current_device", "another device")],
    ids=["a null stream", "a missing device guard"],
)
def test_in_a_launch_the_executor_catches(method, message):
    with backends.activate("triton-sm_90"):
        attend()
        assert executor.settings().current_device == executor.OTHER_DEVICE
        with (
            mock.patch.object(triton_jit.driver(), method, return_value=0),
            pytest.raises(RuntimeError, match=message),
        ):
            attend()
