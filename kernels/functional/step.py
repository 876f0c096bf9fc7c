"""The small ops of a decoding step: kernels while the CPU records it, and otherwise torch's ops."""

from torch import Tensor

from fusedformer.kernels.backends import step_formulas
from fusedformer.kernels.backends.step_calls import (
    AdvanceBeamsCall,
    Beams,
    EmbedCall,
    StoreTokensCall,
)
from fusedformer.kernels.functional.replay import thread
from fusedformer.kernels.ops.step import ADVANCE_BEAMS, EMBED, STORE_TOKENS


def embed(words: Tensor, places: Tensor, tokens: Tensor, positions: Tensor, gain: float) -> Tensor:
    call = EmbedCall(words, places, tokens, positions, gain)
    return EMBED.on("cpu", call) if thread.recording else step_formulas.embed(call)


def store_tokens(fresh: Tensor, cache: Tensor, block_table: Tensor, lengths: Tensor) -> None:
    call = StoreTokensCall(fresh, cache, block_table, lengths)
    if thread.recording:
        STORE_TOKENS.on("cpu", call)
    else:
        step_formulas.store_tokens(call)


def advance_beams(logits: Tensor, beams: Beams, end: int, alpha: float) -> None:
    call = AdvanceBeamsCall(logits, *beams, end, float(alpha))
    if thread.recording:
        ADVANCE_BEAMS.on("cpu", call)
    else:
        step_formulas.advance_beams(call)
