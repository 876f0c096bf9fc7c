"""This process's place among those that `torchrun` started, and stopping them together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist


class Team(NamedTuple):
    rank: int
    size: int

    @property
    def leads(self) -> bool:
        """Only the leader writes files."""
        return self.rank == 0

    def largest(self, value: int) -> int:
        """Waits for everyone. It runs on the CPU, so it never waits for a GPU."""
        if self.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def total(self, x: torch.Tensor) -> float:
        x = x.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(x)
        return float(x)


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(0, 1)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The others wait while the leader tokenises the corpus.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=6))
    try:
        yield Team(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM in a list, so that the step in progress can finish and save."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main_thread else ())
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
