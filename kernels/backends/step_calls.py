"""The calls that only a decoding step makes. `calls.KERNELS` lists them with the others."""

from typing import NamedTuple

from torch import Tensor

# A call's `precision` indexes this, as does `Precision` in csrc/cpu/packed_linear.cpp.
PRECISIONS = ("fp32", "bf16", "int8")


class PackingLayoutCall(NamedTuple):
    layout: Tensor


class PackedLinearCall(NamedTuple):
    """x @ weight.T + bias for a matrix `x`. ops/packed_linear.py has the layouts."""

    x: Tensor
    weight: Tensor
    columns: Tensor
    width: int
    depth: int
    precision: int
    lanes: int
    relu: bool


class EmbedCall(NamedTuple):
    """gain * words[tokens] + places[positions], for int64 indices with one axis."""

    words: Tensor
    places: Tensor
    tokens: Tensor
    positions: Tensor
    gain: float


class StoreTokensCall(NamedTuple):
    """Writes each row of `fresh` to the one-token page that ends that row's cache."""

    fresh: Tensor  # (rows, width)
    cache: Tensor  # (pages, width)
    block_table: Tensor  # int32, (rows, blocks)
    lengths: Tensor  # int32, (rows,), with the new token


class Beams(NamedTuple):
    """The state of a beam search. Tensors are contiguous, and int32 unless noted."""

    going: Tensor  # (sentences,): 0 once a sentence's results are final
    limits: Tensor  # (sentences,): the most words that a hypothesis may have
    endings: Tensor  # (sentences,): how many hypotheses have ended
    log_p: Tensor  # fp32, (sentences, beam), best first
    tokens: Tensor  # int64, (sentences, beam): what the next step reads
    positions: Tensor  # int64, (sentences, beam): where those stand, which counts the words so far
    lengths: Tensor  # (sentences, beam): the positions plus one
    # (sentences, beam, capacity): the pages of a beam's ancestors, then those that it will write.
    block_table: Tensor
    history: Tensor  # (sentences, beam, capacity): the words so far
    best_scores: Tensor  # fp32, (sentences, n_best), in no order; -inf until there are enough
    best_tokens: Tensor  # (sentences, n_best, capacity): their words, then end tokens


class AdvanceBeamsCall(NamedTuple):
    """One step of the search, on the fields of `Beams`. The words are the tokens after `end`."""

    # (sentences * beam, vocabulary), or a row for each sentence while only its first beam lives.
    logits: Tensor
    going: Tensor
    limits: Tensor
    endings: Tensor
    log_p: Tensor
    tokens: Tensor
    positions: Tensor
    lengths: Tensor
    block_table: Tensor
    history: Tensor
    best_scores: Tensor
    best_tokens: Tensor
    end: int
    alpha: float  # a score is log p / ((5 + length) / 6)^alpha, and the length counts the end
