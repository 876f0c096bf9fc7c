"""What the CUDA attention kernels do on the PTX executor, beside giving the right answer."""

import re

import backends
import ptx
import pytest
import torch
from helpers import check, leaf, packed, qkv

import fusedformer as ff
from fusedformer.testing.accuracy import differentiate

CHIPS = pytest.mark.parametrize("chip", ["sm_80", "sm_90"])


def launches_of(chip, op, inputs):
    with backends.activate(f"cuda-{chip}"), ptx.counting() as launches:
        differentiate(op, inputs)
    return {re.search(r"\d([a-z_]+)_kernel[EI]", x.kernel)[1]: x for x in launches}


def half_qkv(*shape, **options):
    return qkv(*shape, dtype=torch.bfloat16, **options)


@pytest.mark.parametrize(
    ("chip", "main"), [("sm_80", "attention"), ("sm_89", "attention"), ("sm_90", "hopper")]
)
@pytest.mark.parametrize("size", [32, 64, 128])
def test_long_sequences_meet_no_bank_conflicts(chip, main, size):
    launches = launches_of(chip, ff.attention, half_qkv(1, 1, 200, 300, size))
    assert set(launches) == {f"{main}_forward", f"{main}_backward", "queries"}
    assert not any(launch.total("bank_conflicts") for launch in launches.values())


@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("longest", [40, 128])
def test_short_sequences_take_one_kernel_each_way_and_no_atomics(size, longest):
    inputs = packed([longest, 9], [longest, 20], dim=size, dtype=torch.bfloat16)
    launches = launches_of("sm_90", ff.varlen_attention, inputs)
    assert set(launches) == {"attention_forward", "attention_backward"}
    assert not launches["attention_backward"].total(opcode=("red", "atom"))
    assert not any(launch.total("bank_conflicts") for launch in launches.values())


def test_decoding_fills_the_chip_and_reads_the_cache_once():
    inputs = {name: x.detach() for name, x in half_qkv(1, 8, 1, 4096, 128, kv_heads=1).items()}
    launch = launches_of("sm_80", ff.attention, inputs)["attention_forward"]
    assert launch.blocks == 32
    assert launch.total("global_bytes") < 1.1 * (inputs["k"].nbytes + inputs["v"].nbytes)


@CHIPS
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_padding_costs_little_and_hidden_tiles_nothing(chip, kind):
    def costs(inputs):
        launches = launches_of(chip, ff.attention, inputs).values()
        products = sum(launch.total(opcode=("mma", "wgmma.mma")) for launch in launches)
        return products, sum(launch.total() for launch in launches)

    visible = torch.arange(2048 + 128) < 2048
    padding = visible if kind == "mask" else visible.float().log()
    products, instructions = costs(half_qkv(1, 1, 512, 2048, 64))
    padded = costs(half_qkv(1, 1, 512, len(visible), 64) | {kind: padding})
    assert padded[0] == products
    assert padded[1] < 1.05 * instructions


def test_a_window_with_masks_along_each_axis_costs_linear_work():
    def instructions(length):
        inputs = {name: x.detach() for name, x in half_qkv(1, 1, length, length).items()}
        inputs |= {
            "mask": torch.rand(length, 1) < 0.9,
            "bias": torch.randn(length),
            "window": (9, 0),
        }
        return sum(x.total() for x in launches_of("sm_80", ff.attention, inputs).values())

    assert instructions(8192) < 4.2 * instructions(2048)


@CHIPS
@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize("size", [64, 128])
def test_under_every_order_of_warps(chip, order, size):
    inputs = half_qkv(1, 2, 270, 520, size, kv_heads=1)
    with backends.activate(f"cuda-{chip}"), ptx.ordered(order):
        check("attention", inputs, causal=True)
        check("attention", inputs, bias=leaf(520), dropout_p=0.1)


def other_swizzle(found):
    """Turns a descriptor's 128-byte swizzle into the 64-byte one."""
    bits = int(found[0])
    return str((bits ^ 3 << 62) - (1 << 64)) if bits >> 62 == 1 else found[0]


FAULTS = {
    "a removed proxy fence": (r"fence\.proxy\.async\S*;", "", "proxy"),
    "a removed wgmma fence": (r"wgmma\.fence\S*;", "", "no wgmma.fence"),
    "a wrong barrier phase": (r"(try_wait\.parity[^;]*, )\S+;", r"\g<1>0;", "phase|deadlock"),
    "a wrong swizzle": (r"\b\d{19}\b", other_swizzle, "Verdict|its TMA copy"),
    "a removed wait for a product": (r"wgmma\.wait_group\S* 1;", "", "before (its|the) wait"),
    "a removed barrier between warpgroups": (r"bar\.sync [^;]*,[^;]*;", "", "race|proxy|barrier"),
}


@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_in_hoppers_kernels_the_executor_catches(fault, order):
    pattern, replacement, message = FAULTS[fault]
    with (
        backends.activate("cuda-sm_90"),
        ptx.ordered(order),
        ptx.editing(lambda text: re.sub(pattern, replacement, text)),
        pytest.raises((RuntimeError, AssertionError), match=message),
    ):
        check("attention", half_qkv(1, 1, 130, 400, 64))
