"""The backend "torch": torch's own fused ops, for the calls that they serve rightly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import (
    AttentionCall,
    CrossEntropyCall,
    LayerNormCall,
    LinearCall,
    SoftmaxCall,
)
from fusedformer.kernels.backends.masking import UNBOUNDED, band_mask

# While `enable` points torch's functions at ours, this has the originals.
originals: dict[str, Callable[..., Tensor]] = {}


def original(name: str) -> Callable[..., Tensor]:
    """torch's own function of this name in `torch.nn.functional`."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(F, name)
    return originals.get(name) or getattr(F, name)


def declines(call: Any) -> str | None:
    if getattr(call, "seed", None) is not None:
        return "its dropout would drop other elements than every other backend's"
    if isinstance(call, AttentionCall):
        return _declines_attention(call)
    if isinstance(call, LayerNormCall):
        return _declines_norm(call)
    return None


def _declines_attention(call: AttentionCall) -> str | None:
    lacking = (
        call.sinks,
        call.query_offsets,
        call.alibi_slopes,
        call.key_lengths,
        call.block_table,
    )
    if call.softcap or call.with_lse or any(x is not None for x in lacking):
        return "it has no softcap, sinks, lse, ALiBi, packed sequences or cache"
    if call.scale <= 0:
        return "it gives NaN for hidden keys unless the scale is positive"
    if call.bias is not None and call.bias.dtype != call.q.dtype:
        return "it misreads a bias of another dtype"
    return None


def _declines_norm(call: LayerNormCall) -> str | None:
    dtype = (call.x if call.residual is None else call.residual).dtype
    parameters = [x for x in (call.weight, call.bias) if x is not None]
    if any(x.dtype != dtype for x in parameters):
        return "it needs parameters of the input's dtype"
    if call.x.shape[-1] == 1:
        return "its gradients are wrong for a width of 1"
    trained = torch.is_grad_enabled() and any(x.requires_grad for x in parameters)
    if call.x.is_cpu and dtype != torch.float32 and trained:
        return "on the CPU it sums the parameters' gradients in 16 bits"
    return None


def attention(call: AttentionCall) -> tuple[Tensor, None]:
    q, k, mask = call.q, call.k, call.mask
    queries, keys = q.shape[2], k.shape[2]
    causal = call.left == UNBOUNDED and call.right == 0
    is_causal = bool(
        causal and mask is None and call.bias is None and (not call.align_end or queries == keys)
    )
    if not is_causal and not (causal and call.align_end and queries == 1):
        band = band_mask((call.left, call.right, call.align_end), queries, keys, q.device)
        mask = mask if band is None else band if mask is None else mask & band
    if call.bias is not None:
        mask = call.bias if mask is None else torch.where(mask, call.bias, -torch.inf)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, keys)
    out = original("scaled_dot_product_attention")(
        q, k, call.v, mask, 0.0, is_causal, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return reference.stored_as_asked(out, call), None


def softmax(call: SoftmaxCall) -> tuple[Tensor]:
    scores = reference.masked_scores(call)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return (scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(call.x.dtype),)


def layer_norm(call: LayerNormCall) -> tuple[Tensor, Tensor]:
    total = call.x if call.residual is None else call.x + call.residual
    row = (total.shape[-1],)
    if not call.rms:
        return original("layer_norm")(total, row, call.weight, call.bias, call.eps), total
    out = original("rms_norm")(total, row, call.weight, call.eps)
    return out if call.bias is None else out + call.bias, total


def linear(call: LinearCall) -> Tensor:
    return reference.activate(original("linear")(call.x, call.weight, call.bias), call.activation)


def cross_entropy(call: CrossEntropyCall, losses: Tensor) -> None:
    """Works in place as a kernel does, so that the loss holds few logits on any device."""
    logits, target, smoothing = reference.widen(call.logits), call.target[:, None], call.smoothing
    squashed = (logits / call.softcap).tanh_() if call.softcap else None
    log_p = (logits if squashed is None else squashed * call.softcap).log_softmax(-1)
    expected = log_p.gather(1, target)[:, 0]
    torch.neg(expected.lerp(log_p.mean(-1), smoothing) if smoothing else expected, out=losses)
    if call.scales is None:
        return
    gradient = log_p.exp_().sub_(smoothing / log_p.shape[1])
    gradient.scatter_(1, target, gradient.gather(1, target) - (1 - smoothing))
    if squashed is not None:
        gradient *= 1 - squashed.square_()
    call.logits.copy_(gradient.mul_(call.scales[:, None]))


# torch has no fused op for these.
rotary, activation = reference.rotary, reference.activation
