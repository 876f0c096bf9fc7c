"""Holds the executor to code that is known to be right on hardware: Triton's plain products.

An executor and a kernel by one author could share a misreading of a layout, and still agree.
The factors are small integers, so every product is exact.
"""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ptx
from ptx import triton_jit

M, N, K = 200, 72, 264


@triton.jit
def _tile(
    matrix, first_row, first_column, shape, strides, rows: tl.constexpr, columns: tl.constexpr
):
    i, j = first_row + tl.arange(0, rows)[:, None], first_column + tl.arange(0, columns)[None, :]
    return matrix + i * strides[0] + j * strides[1], (i < shape[0]) & (j < shape[1])


@triton.jit
def by_pointers(a, b, c, a_strides, b_strides, m, n, k, step: tl.constexpr, negate: tl.constexpr):
    row, total = 64 * tl.program_id(0), tl.zeros((64, 64), tl.float32)
    for start in range(0, k, step):
        left = tl.load(*_tile(a, row, start, (m, k), a_strides, 64, step), other=0)
        right = tl.load(*_tile(b, start, 0, (k, n), b_strides, step, 64), other=0)
        # A factor that has been computed on comes from registers.
        total = tl.dot(-left if negate else left, right, total)
    places, inside = _tile(c, row, 0, (m, n), (n, 1), 64, 64)
    tl.store(places, total, inside)


@triton.jit
def by_descriptors(a, b, c, k, step: tl.constexpr, adds: tl.constexpr):
    row, column = 64 * tl.program_id(0), 64 * tl.program_id(1)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, step):
        left = a.load([0, 1, 0, row, start]).reshape(64, step)
        total = tl.dot(left, b.load([start, column]), total)
    if adds:
        c.atomic_add([row, column], total)
    else:
        c.store([row, column], total)


@triton.jit
def by_specialised_warps(a, b, c, m, n, k):
    lefts = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
    rights = tl.make_tensor_descriptor(b, [k, n], [n, 1], [64, 128])
    row, total = 128 * tl.program_id(0), tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, k, 64, warp_specialize=True):
        total = tl.dot(lefts.load([row, start]), rights.load([start, 0]), total)
    tl.make_tensor_descriptor(c, [m, n], [n, 1], [128, 128]).store([row, 0], total)


def factors(dtype=torch.float16, m=M, n=N, k=K):
    a, b = (torch.randint(-8, 9, shape).to(dtype) for shape in ((m, k), (k, n)))
    return a, b, torch.ones(m, n)


def opcodes_of(run, chip="sm_90"):
    """Runs in every order, and returns the opcodes that were executed as one text."""
    with triton_jit.activate(chip), triton_jit.on_device(), ptx.counting() as launches:
        for order in ptx.ORDERS:
            with ptx.ordered(order):
                run()
    return " ".join(launches[0].by("opcode"))


def multiply_by_descriptors(step=64, adds=False):
    a, b, c = factors()
    stacked = torch.stack((-a, a)).view(1, 2, 1, M, K)
    blocks = [1, 1, 1, 64, step], [step, 64], [64, 64]
    descriptors = map(TensorDescriptor.from_tensor, (stacked, b, c), blocks)
    by_descriptors[4, 2](*descriptors, K, step, adds, enable_fp_fusion=False)
    assert torch.equal(c, a.float() @ b.float() + adds), "a wrong product"


@pytest.mark.parametrize(
    ("chip", "dtype", "step", "transposed", "negate", "wanted"),
    [
        ("sm_80", torch.float16, 32, "", False, ["cp.async", "x4.trans", "m16n8k16"]),
        ("sm_80", torch.bfloat16, 32, "ab", False, ["ldmatrix", "f32.bf16"]),
        ("sm_80", torch.float32, 16, "", False, ["m16n8k8.row.col.f32.tf32"]),
        # A step of 16, 32 or 64 halves gives each of the three swizzles.
        ("sm_90", torch.float16, 16, "b", False, ["wgmma.mma"]),
        ("sm_90", torch.bfloat16, 32, "", False, ["wgmma.mma"]),
        ("sm_90", torch.float16, 64, "a", False, ["wgmma.mma"]),
        ("sm_90", torch.float16, 64, "", True, ["wgmma.mma"]),
        ("sm_90", torch.float32, 32, "b", False, ["m64n64k8.f32.tf32"]),
    ],
)
def test_products_from_pointers(chip, dtype, step, transposed, negate, wanted):
    m, n, k = 112, 48, 160

    def run():
        a, b, c = factors(dtype, m, n, k)
        a = a.T.contiguous().T if "a" in transposed else a
        b = b.T.contiguous().T if "b" in transposed else b
        # Pipelined, Triton 3.6 refills a factor's registers before their wait (its issue 9433).
        options = {"num_stages": 1 if negate else 3, "enable_fp_fusion": False}
        by_pointers[(2,)](a, b, c, a.stride(), b.stride(), m, n, k, step, negate, **options)
        assert torch.equal(c, (-a if negate else a).float() @ b.float())

    executed = opcodes_of(run, chip)
    assert [opcode for opcode in wanted if opcode not in executed] == []


@pytest.mark.parametrize(("step", "adds"), [(64, False), (32, True), (16, False)])
def test_products_from_tensor_descriptors(step, adds):
    executed = opcodes_of(lambda: multiply_by_descriptors(step, adds))
    wanted = ["bulk.tensor.5d", "bulk_group", "mbarrier.try_wait", "fence.proxy", "wgmma.mma"]
    assert [opcode for opcode in wanted + ["cp.reduce"] * adds if opcode not in executed] == []


def test_a_product_with_producer_and_consumer_warps():
    def run():
        a, b, c = factors(k=520)
        by_specialised_warps[(2,)](a, b, c, M, N, 520, num_stages=2, enable_fp_fusion=False)
        assert torch.equal(c, a.float() @ b.float())

    executed = opcodes_of(run)
    wanted = ["setmaxnreg.inc", "setmaxnreg.dec", "barrier.sync", "mbarrier.arrive.shared"]
    assert [opcode for opcode in wanted if opcode not in executed] == []


def other_swizzle(number):
    """The top two bits of a wgmma descriptor choose its swizzle."""
    return str(int(number[0]) ^ 3 << 62) if int(number[0]) >> 62 == 1 else number[0]


@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"fence\.proxy\.async\S*;", "", "no fence.proxy.async"),
        (r"(try_wait\.parity[^;]*, )\S+;", r"\g<1>0;", "mbarrier phase|deadlock"),
        (r"(try_wait\.parity[^;]*, )\S+;", r"\g<1>1;", "mbarrier phase|deadlock"),
        (r"(expect_tx[^;]*, )\d+;", r"\g<1>8192;", "mbarrier phase"),
        (r"\b\d{19}\b", other_swizzle, "a wrong product"),
        (r"wgmma\.wait_group\S* 0;", "", "used before its wait"),
        (r"wgmma\.wait_group\S* 1;", "", "written before the wait for the wgmma"),
        (r"wgmma\.fence\S*;", "", "no wgmma.fence"),
        (r"cp\.async\.bulk\.wait_group[^;]*;", "", "exit before the wait"),
    ],
    ids=[
        "a removed proxy fence",
        "a phase that stays 0",
        "a phase that stays 1",
        "too few expected bytes",
        "a wrong swizzle",
        "a removed wait for a result",
        "a removed wait before a refill",
        "a removed wgmma fence",
        "a removed wait for a store",
    ],
)
def test_on_hopper_the_executor_catches(pattern, replacement, message, order):
    with (
        triton_jit.activate("sm_90"),
        triton_jit.on_device(),
        ptx.ordered(order),
        ptx.editing(lambda text: re.sub(pattern, replacement, text)),
        pytest.raises((RuntimeError, AssertionError), match=message),
    ):
        multiply_by_descriptors()
