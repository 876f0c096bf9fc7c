"""The ops of GELU and SiLU, alone or as a gate."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends import reference
from fusedformer.kernels.backends.calls import ACTIVATIONS, ActivationBackwardCall, ActivationCall
from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.ops import checks
from fusedformer.kernels.ops.kernel import Kernel, Op, needs_plain_backward
from fusedformer.kernels.ops.saving import pull_back

SMOOTH = tuple(map(ACTIVATIONS.index, ("gelu", "gelu_tanh", "silu")))


def _check(call: ActivationCall | ActivationBackwardCall) -> None:
    gate = call.gate
    checks.check_rows("gate", gate)
    checks.check_exactly("up", call.up, gate.shape, gate.dtype, "gate", gate)
    if call.activation not in SMOOTH:
        raise ArgumentError(f"activation must be one of {SMOOTH}, not {call.activation}")


def _empty(gate: Tensor) -> Tensor:
    return torch.empty_like(gate, memory_format=torch.contiguous_format)


class _Backward(Kernel):
    name = "activation_backward"

    def check(self, call: ActivationBackwardCall, *extras: Any) -> None:
        _check(call)
        gate = call.gate
        checks.check_exactly("d_out", call.d_out, gate.shape, gate.dtype, "gate", gate)

    def allocate(self, call: ActivationBackwardCall, *extras: Any) -> tuple[Tensor, Tensor | None]:
        return _empty(call.gate), None if call.up is None else _empty(call.gate)


class _Activation(Op):
    name, formula, differentiable = "activation_forward", "activation", 2

    def check(self, call: ActivationCall, *extras: Any) -> None:
        _check(call)

    def allocate(self, call: ActivationCall, *extras: Any) -> Tensor:
        return _empty(call.gate)

    def remember(self, ctx: Any, call: ActivationCall, outputs: Tensor) -> None:
        ctx.save_for_backward(call.gate, call.up)
        ctx.activation = call.activation

    def gradients(self, ctx: Any, *d_outputs: Any) -> tuple:
        call = ActivationCall(*ctx.saved_tensors, ctx.activation)  # type: ignore[call-arg]
        return activation_gradients(ctx.backend, call, ctx.needs_input_grad[:2], *d_outputs)


def activation_gradients(
    backend: str, call: ActivationCall, wanted: tuple[bool, ...], d_out: Tensor
) -> tuple:
    if needs_plain_backward(d_out):
        return pull_back(reference.activation, call, wanted, d_out)
    return _BACKWARD.on(backend, ActivationBackwardCall(call.gate, call.up, d_out, call.activation))


_BACKWARD = _Backward()
ACTIVATION = _Activation()
