"""The CUDA C++ backend."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.calls import AttentionCall, ForwardCall
from fusedformer.kernels.backends.native import NativeBackend

_LIBRARY = Path(__file__).with_name("cuda_kernels.so")
_BUILT = _LIBRARY.exists()
_LARGEST_HEAD = 128


def _head_size(call: AttentionCall) -> int:
    return max(call.q.shape[-1], call.v.shape[-1])


class CudaBackend(NativeBackend):
    def library_path(self) -> Path:
        return _LIBRARY

    def workers(self, like: Tensor) -> int:
        return torch.cuda.get_device_properties(like.device).multi_processor_count

    def gradient_parts(self, rows: int, width: int, workers: int) -> int:
        # A block takes 4,096 elements at a time, and two fit on a multiprocessor.
        return max(1, min(2 * workers, rows, rows * width >> 12))

    def declines_device(self, like: Tensor) -> str | None:
        if not like.is_cuda or torch.version.hip:
            return f"the tensors are on {like.device}, not on an NVIDIA GPU"
        if not _BUILT:
            return "no working nvcc was found when fusedformer was installed"
        if torch.cuda.get_device_capability(like.device) < (8, 0):
            return "the GPU is older than sm_80"
        return None

    def declines(self, call: ForwardCall) -> str | None:
        reason = self.declines_device(call[0])
        if reason or not isinstance(call, AttentionCall):
            return reason or ("it has no RMS norm" if getattr(call, "rms", False) else None)
        if not (call.alibi_slopes is call.key_lengths is call.block_table is None):
            return "its attention has no ALiBi and no cache"
        if call.q.dtype == torch.float32:
            return "its attention takes bfloat16 and float16 only"
        if _head_size(call) > _LARGEST_HEAD:
            return f"its attention takes head sizes up to {_LARGEST_HEAD}"
        if (
            call.bias is not None
            and call.bias.requires_grad
            and torch.are_deterministic_algorithms_enabled()
            and call.bias.shape != (*call.q.shape[:3], call.max_keys)
        ):
            return "it sums a broadcast bias's gradient with atomics, which is not deterministic"
        return None

    def attention_backward(self, call: Any, *rest: Any) -> None:
        *incoming, d_q, d_k, d_v, d_bias, delta = rest
        # As `backward_keys` in csrc/cuda/tuning.cuh: more keys than this take several tiles.
        one_tile = call.max_keys <= (256 if _head_size(call) <= 64 else 128)
        sums = d_q if one_tile else torch.zeros_like(d_q, dtype=torch.float32)
        workers = 1 if torch.are_deterministic_algorithms_enabled() else self.workers(d_q)
        self.library.attention_backward(*call, *incoming, sums, d_k, d_v, d_bias, delta, workers)
        if not one_tile:
            d_q.copy_(sums)
