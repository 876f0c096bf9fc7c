"""What `make gpu` runs: build, test and time the GPU kernels, with no network, in nine minutes.

It uses the interpreter's own torch, and installs only into build/gpu. Each step has a time limit
and a log of its own, and a failure does not stop the later ones. Without a GPU it rehearses the
same steps on the CPU kernels.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
SITE, WHEELS, RESULTS = ROOT / "build/gpu", ROOT / "wheels", ROOT / "results/gpu"
GPU = torch.cuda.is_available()


class Step(NamedTuple):
    name: str
    seconds: int
    command: list[str]


def stages() -> list[list[Step]]:
    """The steps of a stage run side by side. Timing has a stage to itself."""
    python = [sys.executable, "-m"]
    install = [
        *python,
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--upgrade",
        f"--target={SITE}",
    ]
    pytest = [
        *python,
        "pytest",
        "-v",
        "-p",
        "no:cacheprovider",
        "-n",
        str(max((os.cpu_count() or 1) - 4, 1)),
    ]
    kernel_tests = [
        f"tests/test_{name}.py"
        for name in ("attention", "attention_hard_inputs", "softmax", "layer_norm", "dropout")
    ]
    check = [*python, "fusedformer", "check"]
    testing = [
        Step("check", 220, check),
        Step("tests", 220, [*pytest, "tests/test_gpu.py", *kernel_tests]),
    ]
    for tool in ("memcheck", "racecheck"):
        sanitizer = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=2ff",
        ]
        small = [*check, "--dtype", "bf16", "--backend", "cuda" if GPU else "cpu"]
        testing.append(Step(tool, 220, [*sanitizer, *small] if GPU else small))
    bench = [
        *python,
        "fusedformer",
        "bench",
        "attention",
        "softmax",
        "layer_norm",
        "--quick",
        f"--out={RESULTS}",
    ]
    wheels = sorted(map(str, WHEELS.glob("*.whl")))
    return [
        [Step("wheels", 30, [*install, *wheels])] if wheels else [],
        [Step("build", 120 if GPU else 600, [*install, "--no-build-isolation", str(ROOT)])],
        testing,
        [Step("bench", 160, bench)],
    ]


def environment() -> dict[str, str]:
    changes = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(SITE), os.environ.get("PYTHONPATH")))),
        "PATH": f"{SITE / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "BACKENDS": "cuda,triton" if GPU else "cpu",
        "EXAMPLES": "4",
        # Only this GPU's code is built, which halves the time.
        "FUSEDFORMER_CUDA_ARCHS": "{}{}".format(*torch.cuda.get_device_capability())
        if GPU
        else "90",
    }
    return os.environ | changes


def run(step: Step) -> bool:
    start, variables = time.monotonic(), environment()
    if step.name.endswith("check") and step.name != "check":
        # Otherwise torch's memory pool hides where each tensor ends.
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (RESULTS / f"{step.name}.log").open("w") as log:
        if not shutil.which(step.command[0]):
            verdict = f"FAILED: {step.command[0]} is not installed"
        else:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                verdict = "FAILED" if process.wait(step.seconds) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "FAILED: out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    line = f"{step.name}: {verdict} ({time.monotonic() - start:.0f} s)"
    print(line, flush=True)
    with (RESULTS / "summary.txt").open("a") as summary:
        summary.write(f"{line}\n")
    return verdict == "passed"


def main() -> int:
    RESULTS.mkdir(parents=True, exist_ok=True)
    heading = torch.cuda.get_device_name() if GPU else "No GPU: rehearsing on the CPU kernels"
    print(f"{heading}. Logs go to {RESULTS}", flush=True)
    (RESULTS / "summary.txt").write_text(f"{heading}\n")
    with ThreadPoolExecutor() as pool:
        verdicts = [passed for stage in stages() for passed in pool.map(run, stage)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
