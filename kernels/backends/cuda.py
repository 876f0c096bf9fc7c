"""The CUDA C++ backend."""

from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall, ForwardCall
from fusedformer.kernels.backends.native import NativeBackend, load_library

_LIBRARY = Path(__file__).with_name("cuda_kernels.so")
_BUILT = _LIBRARY.exists()
_LARGEST_HEAD = 128
# The attention kernels move a row this many elements at a time: 16 bytes.
_CHUNK = 8


def _in_chunks(x: Tensor) -> bool:
    *outer, column_stride = x.stride()
    row_stride = outer[2] if len(outer) == 3 else outer[0]
    spread = x.shape[-1] | x.data_ptr() // 2 | outer[0] | outer[1] | row_stride
    return column_stride == 1 and row_stride > 0 and spread % _CHUNK == 0


def _writable(x: Tensor) -> Tensor:
    """`x`, or if the kernels cannot take its layout, a stand-in with whole chunks."""
    return x if _in_chunks(x) else x.new_zeros(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % _CHUNK)


def _readable(x: Tensor) -> Tensor:
    if (found := _writable(x)) is not x:
        found.narrow(-1, 0, x.shape[-1]).copy_(x)
    return found


def _copy_back(x: Tensor, written: Tensor) -> None:
    if written is not x:
        x.copy_(written.narrow(-1, 0, x.shape[-1]))


def _readable_call(call: AttentionCall) -> AttentionCall:
    if _in_chunks(call.q) and _in_chunks(call.k) and _in_chunks(call.v):
        return call
    return call._replace(q=_readable(call.q), k=_readable(call.k), v=_readable(call.v))


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class CudaBackend(NativeBackend):
    def __init__(self) -> None:
        self._scratch_bytes = dict.fromkeys(("attention_forward", "attention_backward"), 0)
        self._obstacles: dict[torch.device, str | None] = {}

    def library_path(self) -> Path:
        return _LIBRARY

    def load(self, path: Path) -> SimpleNamespace:
        return load_library(path, with_scratch=self._scratch_bytes)

    @cached_property
    def library(self) -> SimpleNamespace:
        return self.load(self.library_path())

    def workers(self, like: Tensor) -> int:
        return _multiprocessors(like.device)

    def gradient_parts(self, rows: int, width: int, workers: int) -> int:
        # A block takes 4,096 elements at a time, and two fit on a multiprocessor.
        return max(1, min(2 * workers, rows, rows * width >> 12))

    def _find_obstacle(self, device: torch.device) -> str | None:
        if not _BUILT:
            return "no working nvcc was found when fusedformer was installed"
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "the GPU is older than sm_80"
        try:
            self.library.module.check_device(device.index)
        except RuntimeError as error:
            advice = "update the driver, or reinstall with an nvcc that it supports"
            return f"this build cannot run here; {advice} ({error})"
        return None

    def declines_device(self, like: Tensor) -> str | None:
        device = like.device
        if not like.is_cuda or torch.version.hip:
            return f"the tensors are on {device}, not on an NVIDIA GPU"
        if device not in self._obstacles:
            self._obstacles[device] = self._find_obstacle(device)
        return self._obstacles[device]

    def declines(self, call: ForwardCall) -> str | None:
        reason = self.declines_device(call[0])
        if reason or not isinstance(call, AttentionCall):
            return reason
        if call.q.dtype == torch.float32:
            return "its attention takes bfloat16 and float16 only"
        if max(call.q.shape[-1], call.v.shape[-1]) > _LARGEST_HEAD:
            return f"its attention takes head sizes up to {_LARGEST_HEAD}"
        if (
            call.bias is not None
            and call.bias.requires_grad
            and torch.are_deterministic_algorithms_enabled()
            and call.bias.shape != (*call.q.shape[:3], call.max_keys)
        ):
            return "it sums a broadcast bias's gradient with atomics, which is not deterministic"
        return None

    def _run_with_scratch(self, kernel: str, call: AttentionCall, *rest: Any) -> None:
        """Offers what the last call needed. Given too little, the library only asks for more."""
        offered = self._scratch_bytes[kernel]
        while True:
            scratch = call.q.new_empty(offered, dtype=torch.int8) if offered else None
            needed = self._scratch_bytes[kernel] = getattr(self.library, kernel)(
                *call, *rest, scratch
            )
            if needed <= offered:
                return
            offered, scratch = needed, None

    def attention_forward(self, call: AttentionCall, out: Tensor, stats: Tensor) -> None:
        written = _writable(out)
        self._run_with_scratch(
            "attention_forward", _readable_call(call), written, stats, self.workers(out)
        )
        _copy_back(out, written)

    def attention_backward(self, call: AttentionCall, *rest: Any) -> None:
        out, stats, d_out, d_lse, bias_gradient, *gradients, d_bias, delta = rest
        inputs = _readable(out), stats, _readable(d_out), d_lse, bias_gradient
        written = [_writable(x) for x in gradients]
        workers = 1 if torch.are_deterministic_algorithms_enabled() else self.workers(out)
        self._run_with_scratch(
            "attention_backward", _readable_call(call), *inputs, *written, d_bias, delta, workers
        )
        for x, result in zip(gradients, written, strict=True):
            _copy_back(x, result)
