"""The small ops of a decoding step. They have no gradients, and their kernels take fp32."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.backends.errors import ArgumentError
from fusedformer.kernels.backends.step_calls import (
    AdvanceBeamsCall,
    EmbedCall,
    StoreTokensCall,
)
from fusedformer.kernels.ops.kernel import Kernel

_FLOAT, _INT, _LONG = torch.float32, torch.int32, torch.int64


def _check_layouts(call: Any, **layouts: tuple[torch.dtype, str]) -> dict[str, int]:
    """Each layout is a dtype and a letter for each axis. Gives the size of each letter."""
    sizes: dict[str, int] = {}
    for name, (dtype, axes) in layouts.items():
        x = getattr(call, name)
        shape = tuple(sizes.setdefault(*pair) for pair in zip(axes, x.shape, strict=False))
        if (x.dim(), x.shape, x.dtype, x.device) != (len(axes), shape, dtype, call[0].device):
            raise ArgumentError(
                f"{name} must be {dtype} on {call[0].device} with the axes ({', '.join(axes)}) "
                f"of {sizes}, not {x.dtype} on {x.device} with shape {tuple(x.shape)}"
            )
    return sizes


class _Embed(Kernel):
    name = "embed"

    def check(self, call: EmbedCall, *extras: Any) -> None:
        indices = (_LONG, "r")
        _check_layouts(
            call, words=(_FLOAT, "vw"), places=(_FLOAT, "pw"), tokens=indices, positions=indices
        )

    def allocate(self, call: EmbedCall, *extras: Any) -> Tensor:
        return call.words.new_empty(call.tokens.shape[0], call.words.shape[1])


class _InPlace(Kernel):
    def allocate(self, call: Any, *extras: Any) -> None:
        return None

    def fill(self, backend: str, call: Any, *rest: Any) -> None:
        super().fill(backend, call)


class _StoreTokens(_InPlace):
    name = "store_tokens"

    def check(self, call: StoreTokensCall, *extras: Any) -> None:
        _check_layouts(
            call,
            fresh=(_FLOAT, "rw"),
            cache=(_FLOAT, "pw"),
            block_table=(_INT, "rc"),
            lengths=(_INT, "r"),
        )


class _AdvanceBeams(_InPlace):
    name = "advance_beams"
    _STATE = {  # noqa: RUF012
        "going": (_INT, "s"),
        "limits": (_INT, "s"),
        "endings": (_INT, "s"),
        "log_p": (_FLOAT, "sb"),
        "tokens": (_LONG, "sb"),
        "positions": (_LONG, "sb"),
        "lengths": (_INT, "sb"),
        "block_table": (_INT, "sbc"),
        "history": (_INT, "sbc"),
        "best_scores": (_FLOAT, "sn"),
        "best_tokens": (_INT, "snc"),
    }

    def check(self, call: AdvanceBeamsCall, *extras: Any) -> None:
        sizes = _check_layouts(call, logits=(_FLOAT, "rv"), **self._STATE)
        if sizes["r"] not in (sizes["s"], sizes["s"] * sizes["b"]):
            raise ArgumentError(f"logits must have a row a beam or a sentence, not {sizes['r']}")
        if not 0 <= call.end < sizes["v"]:
            raise ArgumentError(f"end must be one of the {sizes['v']} tokens, not {call.end}")


EMBED, STORE_TOKENS, ADVANCE_BEAMS = _Embed(), _StoreTokens(), _AdvanceBeams()
