"""What a result was measured on."""

import platform
import re
import subprocess
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

_PACKAGES = (
    "fusedformer",
    "torch",
    "triton",
    "onnxruntime",
    "openvino",
    "transformers",
    "ctranslate2",
    "flash-attn",
    "liger-kernel",
)


def _processor() -> str:
    text = Path("/proc/cpuinfo").read_text()
    names = re.findall(r"^model name\s*: (.*)", text, re.MULTILINE) or [platform.machine()]
    model = re.findall(r"^(cpu family|model)\s*: (\d+)", text, re.MULTILINE)[:2]
    details = [" ".join(pair) for pair in model] + [torch.backends.cpu.get_cpu_capability()]
    return f"{names[0]} ({', '.join(details)}), {torch.get_num_threads()} threads"


def _commit() -> str:
    """Known only when running from a checkout."""
    root = Path(__file__).resolve().parents[1]
    if not (root / ".git").exists():
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()


def describe(device: torch.device) -> dict[str, str]:
    facts = {"date": date.today().isoformat(), "commit": _commit(), "cpu": _processor()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["gpu"] = (
            f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 30} GiB"
        )
        facts["cuda"] = (
            f"{torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
        )
    facts["python"] = platform.python_version()
    for name in _PACKAGES:
        try:
            facts[name] = version(name)
        except PackageNotFoundError:
            continue
    return facts
