"""With CI=true a skip is a failure, unless its reason is listed here.

Otherwise a missing nvcc, a kernel that declines or a failed download would pass unseen.
"""

import os
import re

import pytest

# What the CUDA backend is documented to leave to others.
CUDA_DECLINES = (
    'the "cuda" backend cannot serve this call: '
    "(its attention takes bfloat16 and float16 only|its attention takes head sizes up to"
    "|it sums a broadcast bias's gradient with atomics)"
)
EXPECTED = [
    CUDA_DECLINES,
    "needs a GPU",
    "needs two GPUs",
    "needs the interpreter",
    "too slow without a GPU",
    "a real GPU runs the real thing",
    "a rehearsal for machines without one",
]


def _fail_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.match(pattern, reason) for pattern in EXPECTED):
            report.outcome, report.longrepr = "failed", f"an unexpected skip in CI: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))
