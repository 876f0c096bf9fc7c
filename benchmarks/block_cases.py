"""What today's Transformers use beside attention, and attention over a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.race import Case, Race, Skipped
from fusedformer.benchmarks.row_cases import first_rows, label, random_tensor, row_race
from fusedformer.benchmarks.timing import Session
from fusedformer.benchmarks.workload import (
    Forward,
    contenders,
    matmul_ceiling,
    read_ceiling,
    relative_error,
)
from fusedformer.testing import plain

_EPS = 1e-6
_DEPTH, _WIDTH = 768, 3072


def _eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, _EPS)


def _eager_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As transformers has it, with tables as wide as `x`."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _rms_norm(x: Tensor, session: Session) -> Race:
    weight = torch.randn_like(x[0], requires_grad=True)
    return row_race(
        partial(ff.rms_norm, x, weight.shape, weight, _EPS),
        partial(_eager_rms_norm, x, weight),
        lambda x, _: plain.rms_norm(x, weight.shape, weight.detach(), _EPS),
        (2, 3),
        session,
    )


def _rotary(x: Tensor, session: Session) -> Race:
    angles = torch.randn_like(x[0, 0, :, ::2])
    tables = angles.cos(), angles.sin()
    return row_race(
        partial(ff.rotary, x, *tables),
        partial(_eager_rotary, x, *(table.repeat(1, 2) for table in tables)),
        lambda x, _: plain.rotary(x, *map(first_rows, tables)),
        (2, 2),
        session,
    )


def _swiglu(gate: Tensor, session: Session) -> Race:
    up = torch.randn_like(gate, requires_grad=True)
    return row_race(
        partial(ff.swiglu, gate, up),
        partial(plain.swiglu, gate, up),
        lambda gate, _: plain.swiglu(gate, first_rows(up)),
        (3, 5),
        session,
    )


def _row_case(name: str, build: Callable[..., Race], shape: tuple[int, ...], dtype: str) -> Case:
    def race(session: Session) -> Race:
        return build(random_tensor(shape, dtype, True, session), session)

    return Case(name, label(shape, dtype, True), race, counts=True)


def _packed_onednn(x: Tensor, weight: Tensor, bias: Tensor) -> Forward:
    """What `torch.compile` does with frozen weights. Packing them is not counted."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, packed, bias, "none", [], "")


def _linear(rows: int, session: Session) -> Race:
    if session.on_gpu:
        raise Skipped("a GPU's products are torch's")
    x, weight, bias = torch.randn(rows, _DEPTH), torch.randn(_WIDTH, _DEPTH), torch.randn(_WIDTH)
    exact = F.linear(x.double(), weight.double(), bias.double())
    peers: dict[str, Callable[[], Forward]] = {
        "torch eager": lambda: partial(F.linear, x, weight, bias),
        "oneDNN, packed": partial(_packed_onednn, x, weight, bias),
    }
    return Race(
        contenders(partial(ff.linear, x, weight, bias), peers, [], None, session),
        2 * rows * _DEPTH * _WIDTH / 1e9,
        "GFLOP/s",
        matmul_ceiling(x.dtype, session),
        lambda _, results: relative_error(results, [exact]),
    )


def _paged(page_size: int, session: Session) -> Race:
    """The peer has the same keys in one piece, padded to the longest row."""
    dtype = "bf16" if session.on_gpu else "fp32"
    lengths = torch.tensor([8192, 7000, 6001, 5000], dtype=torch.int32, device=session.device)
    blocks = 8192 // page_size
    q = random_tensor((4, 8, 1, 128), dtype, False, session)
    pages = [random_tensor((4 * blocks, 8, page_size, 128), dtype, False, session) for _ in "kv"]
    table = torch.randperm(4 * blocks, device=q.device).view(4, blocks).int()
    k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in pages)
    mask = torch.arange(8192, device=q.device) < lengths.view(4, 1, 1, 1)
    exact: Any = plain.attention(*(x[-1:, :1].double() for x in (q, k, v)), mask=mask[-1:])
    ours = partial(ff.attention, q, *pages, key_lengths=lengths, block_table=table)
    sdpa = partial(F.scaled_dot_product_attention, q, k, v, mask)
    gigabytes = (k.nbytes + v.nbytes) * mask.float().mean().item() / 1e9
    return Race(
        contenders(ours, {"torch SDPA": lambda: sdpa}, [], None, session),
        gigabytes,
        "GB/s",
        read_ceiling(gigabytes, session),
        lambda _, results: relative_error([results[0][-1:, :1]], [exact]),
    )


def cases(session: Session) -> list[Case]:
    more, dtypes = (16, ("bf16", "fp32")) if session.on_gpu else (1, ("fp32", "bf16"))
    shapes = {
        "RMS norm": (_rms_norm, (2048 * more, 2048)),
        "rotary": (_rotary, (4 * more, 16, 512, 64)),
        "SwiGLU": (_swiglu, (1024 * more, 3072)),
    }
    found = [
        _row_case(name + suffix, build, shape, dtype)
        for name, (build, shape) in shapes.items()
        for suffix, dtype in zip(("", ", other precision"), dtypes, strict=True)
    ]
    found += [
        Case(
            f"linear, rows: {rows}", f"{_DEPTH} to {_WIDTH}, fp32, forward", partial(_linear, rows)
        )
        for rows in (1, 4, 16, 32, 1024)
    ]
    shape = "4, 8, 1 x up to 8192, 128, forward"
    return found + [Case(f"pages of {size}", shape, partial(_paged, size)) for size in (16, 256)]
