"""Measuring time and memory."""

import ctypes
import re
import resource
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

Work = Callable[[], object]

# A short call is repeated until a sample lasts this long.
_SAMPLE_SECONDS = 0.005


class Session(NamedTuple):
    device: torch.device
    quick: bool
    text: Path | None = None  # sentences for the pretrained models, one a line
    run: Path | None = None  # a trained model that translates them
    out: Path = Path("results")  # for the runs of Table 3
    steps: int = 0  # of each of them; 0 is the default

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


@dataclass
class Elsewhere:
    """Work that another process does and times, so that talking to it is not counted."""

    result: object
    time: Callable[[int], float]  # the seconds that so many calls take

    def __call__(self) -> object:
        self.time(1)
        return self.result


def interleaved[Key: Hashable](
    works: Mapping[Key, Work], session: Session, seconds: float, fewest_rounds: int
) -> dict[Key, np.ndarray]:
    """Seconds per call, one sample a round. Taking turns makes all share the machine's moods.

    Each work must have been called once already.
    """

    def sample(work: Work, calls: int) -> float:
        if isinstance(work, Elsewhere):
            return work.time(calls) / calls
        session.wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        session.wait()
        return (time.perf_counter() - start) / calls

    samples: dict[Key, list[float]] = {key: [] for key in works}
    deadline, order = time.perf_counter() + seconds, list(works)
    while len(samples[order[0]]) < fewest_rounds or time.perf_counter() < deadline:
        for key in order:
            calls = int(_SAMPLE_SECONDS / min(samples[key], default=_SAMPLE_SECONDS))
            samples[key].append(sample(works[key], max(calls, 1)))
        # Nobody always follows the same neighbour, whose data would fill the cache.
        order.reverse()
    return {key: np.array(times) for key, times in samples.items()}


def spread(samples: np.ndarray) -> float:
    """The interquartile range, as a share of the median."""
    low, middle, high = np.percentile(samples, (25, 50, 75))
    return float((high - low) / middle)


def _kernel_figure(file: str, name: str) -> int:
    (kilobytes,) = re.findall(rf"^{name}:\s*(\d+)", Path(file).read_text(), re.MULTILINE)
    return 1024 * int(kilobytes)


def peak_bytes(work: Work, session: Session) -> int:
    """How far one call raises memory in use. On the CPU that is the process's resident size."""
    if session.on_gpu:
        torch.cuda.reset_peak_memory_stats(session.device)
        before = torch.cuda.memory_allocated(session.device)
        work()
        return torch.cuda.max_memory_allocated(session.device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kernel_figure("/proc/self/status", "VmRSS")
    work()
    return max(_kernel_figure("/proc/self/status", "VmHWM") - before, 0)


@contextmanager
def bounded_memory(session: Session) -> Iterator[None]:
    """Makes an allocation that is too large raise, where Linux would kill the process later."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if not session.on_gpu and limits[0] == resource.RLIM_INFINITY:
        free = _kernel_figure("/proc/meminfo", "MemAvailable")
        used = _kernel_figure("/proc/self/status", "VmData")
        resource.setrlimit(resource.RLIMIT_DATA, (used + int(0.9 * free), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def describe_failure(error: Exception) -> str:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(
        "allocate memory|bad_alloc", str(error)
    ):
        return "out of memory"
    if isinstance(error, ImportError):
        return "not installed"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"refused: {lines[0][:100]}"
