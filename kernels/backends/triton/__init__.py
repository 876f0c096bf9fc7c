"""The Triton backend. Its modules load on first use, because importing Triton is slow."""

import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

from fusedformer.kernels.backends.calls import ForwardCall

_INSTALLED = find_spec("triton") is not None
_MODULES = {
    "attention_forward": "attention_forward",
    "attention_backward": "attention_backward",
    "softmax_forward": "softmax",
    "softmax_backward": "softmax",
    "layer_norm_forward": "layer_norm",
    "layer_norm_backward": "layer_norm",
    "rotary": "rotary",
    "activation_forward": "activation",
    "activation_backward": "activation",
    "cross_entropy": "cross_entropy",
}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class TritonBackend:
    def offers(self, kernel: str) -> bool:
        return kernel in _MODULES

    def declines(self, call: ForwardCall) -> str | None:
        if not _INSTALLED:
            return "Triton is not installed"
        main = call[0]
        if main.is_cuda:
            return None
        if not (main.is_cpu and interpreting()):
            return f"the tensors are on {main.device}; Triton needs a GPU, or TRITON_INTERPRET=1"
        return None

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _MODULES:
            raise AttributeError(name)
        launcher = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        setattr(self, name, launcher)
        return launcher
