"""The one tolerance rule.

Against float64, a kernel may err at most twice as much as plain PyTorch does in the same dtype,
plus a floor scaled to the data. That holds for the maximum and the RMS error, for every output and
every gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.backends.dispatch import use_backend
from fusedformer.kernels.functional import public
from fusedformer.testing import plain

# The floor, relative to the size of the true values: 16 roundings in fp32, one in 16 bits.
_FLOOR = {
    torch.float64: 2.0**-40,
    torch.float32: 16 * 2.0**-23,
    torch.bfloat16: 2.0**-7,
    torch.float16: 2.0**-10,
}


class Verdict(NamedTuple):
    error: float  # the maximum
    share: float  # of the tolerance, by the worse of the two measures; above 1 fails


def _sizes(x: Tensor) -> Tensor:
    return torch.stack((x.abs().max(), x.square().mean().sqrt()))


def judge(
    result: Tensor, rounded: Tensor, exact: Tensor, dtype: torch.dtype, size: float = 0
) -> Verdict:
    """`rounded` is plain PyTorch's answer. `size` is that of the terms, where a sum cancels."""
    result, rounded, exact = (x.detach().double().cpu() for x in (result, rounded, exact))
    finite = exact.isfinite()
    if result.shape != exact.shape or not torch.allclose(
        result[~finite], exact[~finite], equal_nan=True
    ):
        return Verdict(torch.inf, torch.inf)
    if not finite.any():
        return Verdict(0, 0)
    result, rounded, exact = result[finite], rounded[finite], exact[finite]
    errors = _sizes(result - exact).nan_to_num(torch.inf, torch.inf)
    # Where plain PyTorch overflows, it earns the kernel no allowance.
    allowed = 2 * _sizes((rounded - exact).nan_to_num(0, 0, 0))
    allowed += _FLOOR[dtype] * _sizes(exact).clamp(min=max(size, torch.finfo(dtype).tiny))
    return Verdict(errors[0].item(), (errors / allowed).max().item())


def differentiate(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The outputs, and the gradient of each argument that requires one, for fixed cotangents."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.requires_grad
    }
    result = function(**arguments | leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    found = dict(zip(("output", "second output"), outputs, strict=False))
    if leaves:
        generator = torch.Generator().manual_seed(0)
        # Multiples of 1/32 are exact in every dtype.
        cotangents = [
            (torch.randint(-64, 65, x.shape, generator=generator, device="cpu") / 32).to(x)
            for x in outputs
        ]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], cotangents)
        found |= {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return found


def kept_by_dropout(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Dropout's multipliers for the next seed.

    Every op drops the same positions for one seed, so a uniform softmax reveals them.
    """
    with use_backend("reference"):
        kept = public.masked_softmax(torch.zeros(shape, device=device), dropout_p=p) > 0
    return kept.double() * (1 / (1 - p) if p < 1 else 0)


def _dropout_multipliers(op: str, arguments: dict[str, Any], p: float) -> Tensor:
    if op == "attention":
        like, table = arguments["q"], arguments.get("block_table")
        shape = (
            *like.shape[:3],
            arguments["k"].shape[2] * (1 if table is None else table.shape[1]),
        )
    elif op == "varlen_attention":
        like = arguments["q"]
        shape = (like.shape[1], len(like), len(arguments["k"]))
    else:
        like, shape = arguments["x"], arguments["x"].shape
    return kept_by_dropout(shape, p, like.device)


def compare(
    op: str, arguments: dict[str, Any], sizes: dict[str, float] | None = None
) -> dict[str, Verdict]:
    """Judges `fusedformer.<op>(**arguments)` and its gradients, on the backend in force."""
    seed = int(torch.randint(1 << 30, ()))
    torch.manual_seed(seed)
    results = differentiate(getattr(public, op), arguments)

    unfused = dict(arguments)
    if p := unfused.pop("dropout_p", 0):
        torch.manual_seed(seed)
        unfused["keep"] = _dropout_multipliers(op, arguments, p)
    rounded = differentiate(getattr(plain, op), unfused)
    wide = {
        name: x.double()
        for name, x in unfused.items()
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    exact = differentiate(getattr(plain, op), unfused | wide)
    dtype = next(iter(arguments.values())).dtype
    return {
        name: judge(results[name], rounded[name], exact[name], dtype, (sizes or {}).get(name, 0))
        for name in exact
    }
