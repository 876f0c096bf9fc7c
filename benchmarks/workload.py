"""What the kernel suites share: our contenders, compiled peers, ceilings and errors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.race import OURS, Ceiling, Skipped
from fusedformer.benchmarks.timing import Session, Work, interleaved

Forward = Callable[[], Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_BACKENDS = ("cuda", "triton")


def padding_mask(batch: int, keys: int, device: torch.device) -> Tensor:
    """(batch, keys), for lengths spread evenly from all the keys down to an eighth."""
    lengths = torch.linspace(keys, max(keys // 8, 1), batch, device=device)
    return torch.arange(keys, device=device) < lengths[:, None]


def with_backward(forward: Forward, leaves: Sequence[Tensor], d_out: Tensor | None) -> Work:
    """The work gives the output, and with `d_out` also the first leaf's gradient."""
    if d_out is None:
        return lambda: (forward(),)

    def work() -> tuple[Tensor, Tensor]:
        out = forward()
        return out, torch.autograd.grad(out, leaves, d_out)[0]

    return work


def contenders(
    ours: Forward,
    peers: dict[str, Callable[[], Forward]],
    leaves: Sequence[Tensor],
    d_out: Tensor | None,
    session: Session,
) -> dict[str, Callable[[], Work]]:
    """Only real backends: interpreted and emulated kernels say nothing about speed."""

    with ff.report() as found, suppress(RuntimeError):
        ours()
    chosen = {name for _, name in found.calls}

    def on(backend: str) -> Callable[[], Forward]:
        # The table may prefer torch, whose time must not pass for ours.
        return lambda: ours if chosen == {backend} else ff.use_backend(backend)(ours)

    own = {OURS: on("cpu")}
    if session.on_gpu:  # the one that users get comes first
        own = {f"{OURS}, {x}": on(x) for x in sorted(_GPU_BACKENDS, key=lambda x: x not in chosen)}

    def prepare(make: Callable[[], Forward]) -> Work:
        return with_backward(make(), leaves, d_out)

    return {name: partial(prepare, make) for name, make in (own | peers).items()}


def compiled(function: Callable[..., Tensor], session: Session) -> Callable[..., Tensor]:
    if session.quick:
        raise Skipped("not compiled under --quick")
    # Otherwise Dynamo reaches its limit of shapes and quietly runs later cases uncompiled.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def matmul_ceiling(dtype: torch.dtype, session: Session) -> Ceiling:
    """A large product by the fastest library. On the CPU, any dtype may be multiplied in fp32."""
    size = 8192 if session.on_gpu else 1024
    a = torch.randn(size, size, device=session.device)
    factors = [a.to(dtype)] if session.on_gpu else [a, a.to(dtype)]
    works: list[Work] = [partial(f, x, x) for x in factors for f in (ff.linear, F.linear)]
    if not session.on_gpu and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(a, size)
        works.append(partial(torch.ops.mkldnn._linear_pointwise, a, packed, None, "none", [], ""))
    return Ceiling(_fastest(works, session), 2 * size**3 / 1e9)


def _fastest(works: list[Work], session: Session) -> Work:
    for work in works:
        work()
    times = interleaved(dict(enumerate(works)), session, 0, 1)
    return works[min(times, key=lambda index: times[index][0])]


def read_ceiling(gigabytes: float, session: Session) -> Ceiling:
    """A pass that only reads as many bytes."""
    source = torch.ones(int(gigabytes * 1e9 / 4), device=session.device)
    return Ceiling(
        _fastest([source.sum, source.amax, partial(source.dot, source)], session), gigabytes
    )


def copy_ceiling(gigabytes: float, session: Session) -> Ceiling:
    """A copy that moves as many bytes, and so meets the same caches."""
    source = torch.ones(max(int(gigabytes * 1e9 / 8), 1), device=session.device)
    return Ceiling(partial(torch.empty_like(source).copy_, source), gigabytes)


def relative_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst tensor's largest error, as a share of its largest true value."""
    errors = [
        (result.detach().double() - truth).abs().max() / truth.abs().max().clamp(min=1e-3)
        for result, truth in zip(results, exact, strict=True)
    ]
    return torch.stack(errors).max().item()
