"""Chooses the backend for a call, and lets users see and steer the choice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch.autograd import forward_ad

from fusedformer.kernels.backends import BACKENDS, CPU
from fusedformer.kernels.backends.calls import KERNEL_DTYPES, AttentionCall, ForwardCall
from fusedformer.kernels.ops.checks import MAX_LENGTH, ArgumentError

REFERENCE = "reference"
MAX_HEAD_SIZE = 512
# A smaller product cannot win back the cost of a backward pass through Python. Below _FEW_ROWS,
# reading the weight takes about as long as that many rows would.
_FEWEST_MULTIPLIES, _FEW_ROWS = 1 << 21, 16
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


class BackendError(RuntimeError):
    """The backend named in `use_backend` cannot serve a call."""


class Explanation(str):
    """Readable text, with the chosen `backend` and the reasons of those that `declined`.

    `backend` is None if the one named in `use_backend` declines.
    """

    backend: str | None
    declined: dict[str, str]

    def __new__(cls, backend: str | None, declined: dict[str, str]) -> Self:
        lines = [f"backend: {backend or 'none'}"]
        lines += [f"  {name} declined: {reason}" for name, reason in declined.items()]
        text = super().__new__(cls, "\n".join(lines))
        text.backend, text.declined = backend, declined
        return text


class _Explained(BaseException):
    """Carries an explanation out of a public function before its kernel runs."""


class _Steering(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.explaining = False


_steering = _Steering()


def explaining() -> bool:
    return _steering.explaining


def under_transform() -> bool:
    """Whether vmap, torch.func's derivatives or forward-mode AD are at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _beyond_kernels(call: ForwardCall) -> str | None:
    """Why only the reference can serve this call, if that is so."""
    main = call[0]
    if main.dtype not in KERNEL_DTYPES:
        return f"no kernel computes in {main.dtype}"
    if under_transform():
        return "torch.func transforms and forward-mode AD need the reference"
    if isinstance(call, AttentionCall) and (
        main.shape[-1] > MAX_HEAD_SIZE or call.v.shape[-1] > MAX_HEAD_SIZE
    ):
        return f"kernels take head sizes up to {MAX_HEAD_SIZE}"
    return None


def choose(call: ForwardCall, empty: bool) -> str:
    """Names the backend for a call. One with an `empty` input has no work for any kernel."""
    forced = _steering.forced
    if _steering.explaining:
        raise _Explained(_explain_call(call, empty, forced))
    if empty or forced == REFERENCE:
        return REFERENCE
    obstacle = _beyond_kernels(call)
    if forced is not None:
        obstacle = obstacle or BACKENDS[forced].declines(call)
        if obstacle:
            raise BackendError(f'the "{forced}" backend cannot serve this call: {obstacle}')
        return forced
    if not obstacle:
        for name, backend in BACKENDS.items():
            if not backend.declines(call):
                return name
    return REFERENCE


def choose_for_product(x: torch.Tensor, weight: torch.Tensor) -> str:
    """Only the CPU has a kernel for matrix products, so torch's own serve the rest unasked."""
    obstacle = _leaves_product_to_torch(x, weight)
    if _steering.explaining:
        raise _Explained(
            Explanation(REFERENCE, {"cpu": obstacle}) if obstacle else Explanation("cpu", {})
        )
    return REFERENCE if obstacle else "cpu"


def _leaves_product_to_torch(x: torch.Tensor, weight: torch.Tensor) -> str | None:
    forced = _steering.forced
    if not x.is_cpu or x.dtype != torch.float32 or torch._C._is_any_autocast_enabled():
        return "its products are for fp32 CPU tensors, outside autocast"
    if torch.compiler.is_compiling() or under_transform():
        return "compilers and torch.func transforms get torch's own product"
    if type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS:
        return "a tensor subclass may have a product of its own"
    if x.layout != torch.strided or weight.layout != torch.strided:
        return "an input is sparse"
    if not (0 < x.numel() <= MAX_LENGTH and 0 < weight.numel() <= MAX_LENGTH):
        return f"an input is empty, or has more than {MAX_LENGTH} elements"
    if forced is not None:
        return None if forced == "cpu" else f'use_backend("{forced}") is in force'
    rows = x.numel() // x.shape[-1]
    small = max(rows, _FEW_ROWS) * weight.numel() < _FEWEST_MULTIPLIES
    if rows == 1 or (small and torch.is_grad_enabled()):
        return "torch is faster for one row, and for small products with gradients"
    return None if CPU.outruns_blas else "it is known to beat torch's only on AMD processors"


def _explain_call(call: ForwardCall, empty: bool, forced: str | None) -> Explanation:
    _steering.explaining = False
    try:
        chosen = choose(call, empty)
    except BackendError:
        chosen = None
    obstacle = "an input is empty" if empty else _beyond_kernels(call)
    passed_over = f'use_backend("{forced}") is in force' if forced else f"{chosen} comes first"
    declined = {
        name: obstacle or backend.declines(call) or passed_over
        for name, backend in BACKENDS.items()
        if name != chosen
    }
    return Explanation(chosen, declined)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Sends this thread's calls to one backend: "cpu", "triton", "cuda" or "reference".

    A call that the backend cannot serve raises `BackendError` with the reason. A backward pass
    uses the backend of its forward pass, wherever it runs.
    """
    if name != REFERENCE and name not in BACKENDS:
        raise ArgumentError(f"unknown backend {name!r}; choose from {[*BACKENDS, REFERENCE]}")
    previous = _steering.forced
    _steering.forced = name
    try:
        yield
    finally:
        _steering.forced = previous


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which backend `op(*args, **kwargs)` would get, and why the others decline.

    `op` is one of this package's functions, or its name. No kernel runs, and the random number
    generators are left as they were.
    """
    import fusedformer

    function = getattr(fusedformer, op, None) if isinstance(op, str) else op
    if not callable(function):
        raise ArgumentError(f"op must be a fusedformer function or its name, not {op!r}")
    _steering.explaining = True
    try:
        function(*args, **kwargs)
    except _Explained as explained:
        return explained.args[0]
    finally:
        _steering.explaining = False
    raise ArgumentError(f"op {op!r} calls none of fusedformer's kernels")
