"""Records a step once and repeats it: from C++ on the CPU, and as a CUDA graph on a GPU.

A step works on items, such as sentences, that are independent of each other. `state` lists
contiguous tensors whose first axis counts those, and `step(state)` updates them in place. The first
is int32, and the step zeroes it for an item that has finished, whose results it must then leave
alone. Finished items move to the back of every tensor, and stop costing work.

On the CPU only this package's kernels are replayed, so a step may use torch for views alone.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from fusedformer.kernels.backends import CPU, steering
from fusedformer.kernels.backends.errors import BackendError

Step = Callable[[Sequence[Tensor]], None]

# From this many rows a thread, threads share out the items and not each call.
_FEWEST_THREAD_ROWS = 16
# Python cannot be interrupted during a native call, so that returns this often.
_STEPS_PER_CALL = 16
_capturing = threading.Lock()


class _Thread(threading.local):
    recording = False


thread = _Thread()


def on_cpu_kernels(x: Tensor) -> bool:
    """Whether fp32 on the CPU, with no other backend forced."""
    return x.is_cpu and x.dtype == torch.float32 and steering.thread.forced in (None, "cpu")


def record(step: Step, state: Sequence[Tensor], rows_per_item: int, like: Tensor) -> "Replay":
    """`like` is any tensor with the dtype and device in which the step computes."""
    if on_cpu_kernels(like):
        with suppress(BackendError):  # a call that no kernel takes
            return _NativeReplay(step, state, rows_per_item)
    return _GraphReplay(step, state) if like.is_cuda else Replay(step, state)


class Replay:
    """This one calls the step itself."""

    def __init__(self, step: Step, state: Sequence[Tensor]) -> None:
        self._step, self._state = step, state

    def run(self, live: int, steps: int) -> int:
        """Takes up to `steps` steps on the first `live` items, and gives how many still go on."""
        going = self._state[0]
        for _ in range(steps):
            self._launch(live)
            before, live = live, int(going.sum())
            if not live:
                break
            if live < before:
                order = going[:before].argsort(descending=True, stable=True)
                for x in self._state:
                    x[:before] = x[order]
        return live

    def _launch(self, count: int) -> None:
        self._step([x[:count] for x in self._state])


class _GraphReplay(Replay):
    """A graph's shapes are fixed, so there is one for each power of two."""

    def __init__(self, step: Step, state: Sequence[Tensor]) -> None:
        super().__init__(step, state)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def _launch(self, count: int) -> None:
        count = min(1 << (count - 1).bit_length(), len(self._state[0]))
        with torch.cuda.device(self._state[0].device):
            if count in self._graphs:
                return self._graphs[count].replay()
            # This takes the step and compiles its kernels. The capture after it runs nothing.
            super()._launch(count)
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with _capturing, torch.cuda.graph(graph, None, stream, "thread_local"):
                super()._launch(count)
            self._graphs[count] = graph


class _NativeReplay(Replay):
    def __init__(self, step: Step, state: Sequence[Tensor], rows_per_item: int) -> None:
        self._state, self._items_per_thread = state, -(-_FEWEST_THREAD_ROWS // rows_per_item)
        module = CPU.library.module
        self._replay = module["start_recording"]()
        try:
            thread.recording = True
            with steering.steered("cpu", steering.thread.routed):
                step(state)
        finally:
            thread.recording = False
            module["stop_recording"]()

    def run(self, live: int, steps: int) -> int:
        threads = torch.get_num_threads()
        while live and steps:
            some = min(steps, _STEPS_PER_CALL)
            live = self._replay(live, some, self._items_per_thread, threads, *self._state)
            steps -= some
        return live
