"""A wheel built from the source distribution works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys, torch, fusedformer as ff
from fusedformer.cli import main
from fusedformer.kernels.backends.triton import tuning
assert ff.__file__.startswith(sys.argv[1]) and tuning.table()
assert main(["check", "--backend=cpu", "--dtype=fp32"]) == 0
"""


def test_a_wheel_from_the_sdist(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    unwanted = shutil.ignore_patterns(
        ".*", "build", "*.so", "*.egg-info", "results", "runs", "wheels"
    )
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    # Without nvcc and optimisation, because only the packaging is in question here.
    (tmp_path / "c++").write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    (tmp_path / "c++").chmod(0o755)
    environment = os.environ | {
        "NVCC": "none",
        "CXX": str(tmp_path / "c++"),
        "PYTHONPATH": str(site),
    }

    def run(*arguments, cwd=tmp_path):
        subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, check=True)

    run("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=source)
    (sdist,) = tmp_path.glob("*.tar.gz")
    run(
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-cache-dir",
        f"--target={site}",
        sdist,
    )
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "fusedformer"}
    assert "Tag: py3-none-linux" in next(site.glob("*.dist-info/WHEEL")).read_text()
    run("-c", SCRIPT, site)
