"""What `make gpu` runs: build, test, time and tune the GPU kernels, offline, in ten minutes.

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
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
SITE, WHEELS, RESULTS = ROOT / "build/gpu", ROOT / "wheels", ROOT / "results/gpu"
GPU = torch.cuda.is_available()
KERNEL_TESTS = [
    *("gpu", "attention", "attention_cache", "attention_hard_inputs", "dropout"),
    *("softmax", "layer_norm", "rms_rotary_gating", "triton_kernels", "shortcut"),
]
# The mangled names of our CUDA kernels hold their namespace, and Triton's names are not mangled.
OUR_KERNELS = {"cuda": "kns=2ff", "triton": "regex=^[a-z_]+_kernel$"}
TESTING_SECONDS = 170


class Step(NamedTuple):
    name: str
    seconds: int
    command: list[str]


def python(*arguments: str) -> list[str]:
    return [sys.executable, "-m", *arguments]


def testing() -> list[Step]:
    """A check for each dtype, since compiling takes most of the time. Tests get the other cores."""
    check = python("fusedformer", "check")
    commands = {f"check-{dtype}": [*check, "--dtype", dtype] for dtype in ("bf16", "fp16", "fp32")}
    for (backend, kernels), tool in product(OUR_KERNELS.items(), ("memcheck", "racecheck")):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        small = [*check, "--dtype", "bf16", "--backend", backend if GPU else "cpu"]
        commands[f"{tool}-{backend}"] = [*sanitizer, "--kernel-name", kernels] * GPU + small
    workers = max(len(os.sched_getaffinity(0)) - len(commands), 1)
    files = [f"tests/test_{name}.py" for name in KERNEL_TESTS]
    commands["tests"] = python("pytest", "-v", "-p", "no:cacheprovider", "-n", str(workers), *files)
    return [Step(name, TESTING_SECONDS, command) for name, command in commands.items()]


def stages() -> list[list[Step]]:
    """The steps of a stage run side by side. Whatever takes timings has a stage to itself."""
    install = python("pip", "install", "--no-index", "--no-deps", "--upgrade", f"--target={SITE}")
    install.append("--ignore-requires-python")  # GPU images lag
    wheels = sorted(map(str, WHEELS.glob("*.whl")))
    bench = python("fusedformer", "bench", "--quick")
    kernels = [*bench, "attention", "softmax", "layer_norm", f"--out={RESULTS}"]
    models = [*bench, "drop_in", f"--out={RESULTS / 'models'}"]
    tables = [f"--dispatch={RESULTS / 'dispatch.json'}", f"--out={RESULTS / 'tilings.json'}"]
    return [
        [Step("wheels", 20, [*install, *wheels])] if wheels else [],
        [Step("build", 120 if GPU else 600, [*install, "--no-build-isolation", str(ROOT)])],
        testing(),
        [Step("bench", 100, kernels)],
        [Step("models", 70, models)],
        [Step("tune", 110, python("fusedformer", "tune", "--minutes=1.5", *tables))],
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
    if step.command[0] == "compute-sanitizer":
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
    plan = stages()
    with ThreadPoolExecutor(max(map(len, plan))) as pool:
        verdicts = [passed for stage in plan for passed in pool.map(run, stage)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
