"""Counts the interpreter's matrix products, to show that hidden tiles cost none."""

from unittest import mock

import pytest
import torch
from backends import GPU
from helpers import packed, qkv
from triton.runtime import interpreter

import fusedformer as ff
from fusedformer.kernels.backends.triton import launch, tuning
from fusedformer.testing import plain

pytestmark = pytest.mark.skipif(GPU, reason="needs the interpreter")
TILE, TILES = 64, 4
LENGTH = TILE * TILES


def inputs_of(*shape, **options):
    return qkv(*shape, dtype=torch.float16, **options)


def count_products(op, arguments):
    """In the forward pass and in the backward, on square tiles."""
    square = {key: [TILE, TILE, 64, 4, 2] for key in tuning.table()["any"]}
    builder = interpreter.interpreter_builder
    with (
        ff.use_backend("triton"),
        mock.patch.dict(tuning.table(), sm_90=square),
        mock.patch.object(launch, "_plans", {}),
        mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as dot,
    ):
        out = op(**arguments)
        forward = dot.call_count
        out.sum().backward()
    return forward, dot.call_count - forward


def expected_products(visible_tiles, backward=5):
    """Two a tile forward. Backward, there is also one for the deltas of every 32 queries."""
    return 2 * visible_tiles, backward * visible_tiles + LENGTH // 32


CAUSAL = plain.band(LENGTH, LENGTH, causal=True)
DOCUMENT = torch.arange(LENGTH) // TILE % 2


@pytest.mark.parametrize(
    ("options", "visible_tiles"),
    [
        ({}, 16),
        ({"causal": True}, 10),
        ({"window": (10, 0)}, 7),
        ({"mask": torch.arange(LENGTH) < 70}, 8),
        ({"mask": CAUSAL}, 10),
        ({"mask": DOCUMENT[:, None] == DOCUMENT}, 8),
        ({"bias": CAUSAL.float().log()}, 10),
        ({"bias": CAUSAL.float().log().clamp(min=-1e30)}, 16),
    ],
    ids=["dense", "causal", "window", "padding", "dense mask", "holes", "-inf bias", "finite bias"],
)
def test_only_visible_tiles_are_multiplied(options, visible_tiles):
    assert count_products(
        ff.attention, inputs_of(1, 1, LENGTH, LENGTH) | options
    ) == expected_products(visible_tiles)


def test_deterministic_mode_takes_seven_products():
    torch.use_deterministic_algorithms(True)
    try:
        found = count_products(ff.attention, inputs_of(1, 1, LENGTH, LENGTH) | {"causal": True})
    finally:
        torch.use_deterministic_algorithms(False)
    assert found == expected_products(10, backward=7)


def test_a_cache_costs_what_its_length_does():
    lengths = torch.tensor([TILE + 1], dtype=torch.int32)
    inputs = inputs_of(1, 1, 1, LENGTH) | {"key_lengths": lengths}
    assert count_products(ff.attention, inputs) == (2 * 2, 5 * 2 + 1)


def test_packed_sequences_pay_for_no_padding():
    inputs = packed([3 * TILE, TILE], [3 * TILE, TILE], heads=1, kv_heads=1, dtype=torch.float16)
    assert count_products(ff.varlen_attention, inputs) == expected_products(9 + 1)


def test_a_short_sequence_takes_one_backward_pass_of_five():
    assert count_products(ff.attention, inputs_of(1, 1, 30, 30)) == (2, 5)


def test_grouped_heads_share_a_tile_when_decoding():
    assert count_products(ff.attention, inputs_of(1, 8, 1, 30, kv_heads=1))[0] == 2
