"""Starts the tests of Triton's PTX. Its compiler cannot share a process with its interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from backends import GPU, NEED_TRITONS_COMPILER


@pytest.mark.skipif(GPU, reason="a real GPU runs the real thing")
@pytest.mark.parametrize("file", NEED_TRITONS_COMPILER)
def test_in_a_process_of_its_own(file):
    environment = os.environ | {"BACKENDS": "triton-sm_90", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent / file]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]
