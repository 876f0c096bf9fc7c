import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_expected():
    pytest.skip("needs a GPU")

@pytest.mark.skipif(True, reason="needs nvcc")
def test_unexpected():
    pass
"""


@pytest.mark.parametrize(("ci", "summary"), [("true", "1 skipped, 2 errors"), ("", "3 skipped")])
def test_only_ci_fails_an_unexpected_skip(tmp_path, ci, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole_file.py").write_text("import pytest; pytest.importorskip('absent')")
    environment = os.environ | {
        "CI": ci,
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert summary in process.stdout.splitlines()[-1]
