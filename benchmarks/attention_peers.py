"""Other implementations of attention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer.benchmarks.race import Skipped
from fusedformer.benchmarks.runtime_peers import in_runtimes
from fusedformer.benchmarks.timing import Session, Work
from fusedformer.benchmarks.workload import Forward, compiled


class Problem(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool

    @property
    def grouped(self) -> bool:
        return self.q.shape[1] != self.k.shape[1]

    def through(self, function: Callable[..., Tensor]) -> Forward:
        return partial(function, *self, enable_gqa=self.grouped)


def unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """The formula as a careful user writes it: grouped heads share their keys without a copy."""
    batch, heads, queries, _ = q.shape
    grouped = q.reshape(batch, k.shape[1], -1, q.shape[3]) * q.shape[3] ** -0.5
    scores = (grouped @ k.mT).view(batch, heads, queries, -1)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    weights = F.dropout(scores.softmax(-1), dropout_p)
    return (weights.view(*grouped.shape[:3], -1) @ v).view(batch, heads, queries, -1)


def _sdpa_backend(problem: Problem, backend: SDPBackend) -> Forward:
    call = problem.through(F.scaled_dot_product_attention)

    def forward() -> Tensor:
        with sdpa_kernel(backend):
            return call()

    return forward


def _flex(problem: Problem, session: Session) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v, mask, dropout_p, causal = problem
    if dropout_p:
        raise Skipped("has no dropout")
    if q.requires_grad and not session.on_gpu:
        raise Skipped("has no backward on the CPU")
    attend = partial(compiled(flex_attention, session), q, k, v, enable_gqa=problem.grouped)
    lengths = (q.shape[2], k.shape[2])
    if causal:
        # This mask is the same for every call, so preparing it is not counted.
        return partial(
            attend,
            block_mask=create_block_mask(lambda b, h, i, j: j <= i, None, None, *lengths, q.device),
        )
    if mask is None:
        return attend
    if mask.dtype != torch.bool:
        return partial(attend, score_mod=lambda score, b, h, i, j: score + mask[0, h, i, j])
    dense, summarise = mask.expand(-1, -1, *lengths), torch.compile(create_block_mask)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return dense[b % len(dense), 0, i, j]

    return lambda: attend(block_mask=summarise(visible, len(dense), None, *lengths, q.device))


def _flash_attn(problem: Problem) -> Forward:
    from flash_attn import flash_attn_func

    if problem.mask is not None:
        raise Skipped("has no masks")
    q, k, v = problem[:3]

    def forward() -> Tensor:
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return flash_attn_func(*inputs, problem.dropout_p, causal=problem.causal).transpose(1, 2)

    return forward


def runtime_peers(problem: Problem, session: Session) -> dict[str, Callable[[], Work]]:
    """ONNX's Attention takes (batch, length, heads * size), which is how the inputs are stored."""
    q, k = problem[:2]
    named = zip("qkv", problem[:3], strict=True)
    inputs = {name: x.transpose(1, 2).flatten(2) for name, x in named}
    if problem.mask is not None:
        inputs["mask"] = problem.mask.expand(-1, -1, q.shape[2], -1)

    def write(path: str) -> None:
        from onnx import TensorProto, helper, save

        if problem.dropout_p:
            raise Skipped("has no dropout")
        kinds = {torch.float32: TensorProto.FLOAT, torch.bool: TensorProto.BOOL}
        described = [
            helper.make_tensor_value_info(name, kinds[x.dtype], x.shape)
            for name, x in (inputs | {"out": inputs["q"]}).items()
        ]
        node = helper.make_node(
            "Attention", list(inputs), ["out"],
            is_causal=int(problem.causal), q_num_heads=q.shape[1], kv_num_heads=k.shape[1],
        )  # fmt: skip
        graph = helper.make_graph([node], "attention", described[:-1], described[-1:])
        versions = [helper.make_opsetid("", 23)]
        save(helper.make_model(graph, opset_imports=versions, ir_version=11), path)

    def finish(out: Tensor) -> tuple[Tensor]:
        return (out.unflatten(2, (q.shape[1], -1)).transpose(1, 2),)

    return in_runtimes(write, inputs, finish, session)


def peers_for(problem: Problem, session: Session) -> dict[str, Callable[[], Forward]]:
    peers: dict[str, Callable[[], Forward]] = {
        "torch SDPA": lambda: problem.through(F.scaled_dot_product_attention),
        "torch SDPA, math": partial(_sdpa_backend, problem, SDPBackend.MATH),
        "unfused": lambda: partial(unfused, *problem),
        "torch.compile": lambda: partial(compiled(unfused, session), *problem),
        "FlexAttention": partial(_flex, problem, session),
    }
    if not session.on_gpu:
        return peers
    return peers | {
        "torch SDPA, cuDNN": partial(_sdpa_backend, problem, SDPBackend.CUDNN_ATTENTION),
        "torch SDPA, flash": partial(_sdpa_backend, problem, SDPBackend.FLASH_ATTENTION),
        "torch SDPA, efficient": partial(_sdpa_backend, problem, SDPBackend.EFFICIENT_ATTENTION),
        "flash-attn": partial(_flash_attn, problem),
    }
