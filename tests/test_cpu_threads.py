"""The ways in which the CPU kernels share work among threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import check, leaf, packed, qkv

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate


def assert_right_and_repeatable(op, inputs):
    check(op, inputs)
    runs = []
    for _ in range(3):
        torch.manual_seed(0)
        runs.append(differentiate(getattr(ff, op), inputs))
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)


@pytest.fixture(params=[2, 3, 7], autouse=True)
def _count(request, threads):
    threads(request.param)


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 1, 1), (1, 4, 1), (3, 2, 2)])
def test_few_heads_are_split_along_the_sequence(batch, heads, kv_heads):
    inputs = qkv(batch, heads, 330, 300, kv_heads=kv_heads)
    assert_right_and_repeatable("attention", inputs | {"causal": True, "dropout_p": 0.1})


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 300, 460), (1, 4, 200, 200), (3, 1, 200, 230), (1, 1, 40, 40), (3, 1, 1, 140000)],
)
def test_a_broadcast_bias_of_any_size(shape):
    inputs = qkv(3, 4, max(shape[2], 2), shape[3], 4, kv_heads=2)
    assert_right_and_repeatable("attention", inputs | {"bias": leaf(*shape)})


def test_packed_sequences():
    assert_right_and_repeatable("varlen_attention", packed([300], [400], heads=2, kv_heads=1))
    assert_right_and_repeatable("varlen_attention", packed([1, 2], [900, 5], heads=4, kv_heads=1))


def test_rows():
    inputs = {"x": leaf(3, 301, 77), "dropout_p": 0.1}
    assert_right_and_repeatable("masked_softmax", inputs | {"causal": True})
    assert_right_and_repeatable(
        "add_layer_norm", inputs | {"residual": leaf(3, 301, 77), "weight": leaf(77)}
    )


def test_calls_from_several_python_threads():
    problems = [qkv(2, 2, 100 + index, 140) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: differentiate(ff.attention, inputs), problems))
    torch.testing.assert_close(found, [differentiate(ff.attention, inputs) for inputs in problems])


def test_subnormals_survive_outside_the_kernels():
    ff.attention(**qkv(2, 2, 200, 200))
    assert (torch.full((1 << 18,), 1e-38) / 16 > 0).all()
