"""Each of the executor's checks and counts, on a few lines of PTX that deserve it."""

import pytest
import torch

import ptx
from ptx import executor

# `thread` and `block` are indices; `own` and `slot` are the thread's word in `data` and `words`.
KERNEL = """
.shared .align 16 .b8 words[8192];
.entry k(.param .u64 pointer) {
  .reg .b32 thread, block, slot, x, y;
  .reg .b64 data, own;
  .reg .pred p;
  ld.param.u64 data, [pointer];
  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mad.wide.u32 own, thread, 4, data;
  mad.lo.u32 slot, thread, 4, words;
  BODY
  ret;
}
"""
EXCHANGE = "st.shared.u32 [slot], thread; {} xor.b32 slot, slot, {}; ld.shared.u32 x, [slot];"
COPY = (
    "cp.async.ca.shared.global [slot], [own], 4; cp.async.commit_group; {} ld.shared.u32 x, [slot];"
)


def run(body, blocks=1, threads=64):
    data = torch.zeros(64, dtype=torch.int32)
    executor.run(KERNEL.replace("BODY", body), data, blocks=blocks, threads=threads)
    return data


@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 x, [own+4];", "outside the launch's tensors"),
        ("ld.global.u32 x, [own+-4];", "outside the launch's tensors"),
        ("ld.global.v2.u32 {x, y}, [data+4];", "misaligned access to global"),
        ("ld.shared.u32 x, [slot+8000];", "outside the block's shared"),
        ("ld.shared.u32 x, [slot+2];", "misaligned access to shared"),
        (EXCHANGE.format("", 128), "race in shared"),
        (EXCHANGE.format("bar.warp.sync -1;", 128), "race in shared"),
        (EXCHANGE.format("", 4), "another lane"),
        (
            "ld.shared.u32 x, [words]; setp.eq.u32 p, thread, 0; @p st.shared.u32 [slot], 1;",
            "race",
        ),
        ("st.global.u32 [own], block;", "written by another block"),
        ("shr.u32 x, thread, 5; st.global.u32 [data], x;", "written by another warp"),
        (
            "ld.global.u32 x, [own]; setp.eq.u32 p, block, 0; @p st.global.u32 [own], 1;",
            "another block",
        ),
        (COPY.format("cp.async.wait_group 1;"), "before the wait"),
        ("setp.lt.u32 p, thread, 7; @p shfl.sync.bfly.b32 x, thread, 1, 31, -1;", "divergence"),
        ("setp.lt.u32 p, thread, 7; @p bra A; bar.sync 0; ret; A: bar.sync 0;", "divergence"),
        ("shr.u32 x, thread, 5; bar.sync x;", "deadlock"),
        ("setmaxnreg.inc.sync.aligned.u32 240;", "deadlock"),
        ("add.cc.u32 x, x, x;", "lacks add.cc.u32"),
    ],
)
def test_a_fault_is_caught_in_every_order(body, message, order):
    with ptx.ordered(order), pytest.raises(RuntimeError, match=message):
        run(body, blocks=2)


@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (EXCHANGE.format("bar.sync 0;", 128), torch.arange(64) ^ 32),
        (EXCHANGE.format("bar.warp.sync -1;", 4), torch.arange(64) ^ 1),
        (COPY.format("cp.async.wait_group 0;"), torch.zeros(64)),
        ("ld.shared.u32 x, [slot];", torch.full((64,), -1)),
        ("setp.lt.u32 p, thread, 40; bar.red.popc.u32 x, 0, p;", torch.full((64,), 40)),
        (
            "mov.u32 x, 0; A: add.u32 x, x, 1; setp.le.u32 p, x, thread; @p bra A;"
            "shfl.sync.down.b32 x, x, 1, 31, -1;",
            torch.arange(64) + 1 + (torch.arange(64) % 32 < 31),
        ),
    ],
)
def test_right_code_passes_in_every_order(body, expected, order):
    with ptx.ordered(order):
        assert run(body + "st.global.u32 [own], x;").tolist() == expected.tolist()


def test_atomics_do_not_race():
    assert run("red.global.add.u32 [data], thread;", blocks=3)[0] == 3 * sum(range(64))


@pytest.mark.parametrize(("rounding", "expected"), [("", 2.0**-24), (".rn", 0.0)])
def test_a_product_is_fused_unless_it_asks_for_rounding(rounding, expected):
    """(1 + 2^-12)^2 rounds to 1 + 2^-11."""
    body = f"mul{rounding}.f32 y, 0f3F800800, 0f3F800800; sub.f32 x, y, 0f3F801000;"
    assert run(body + "st.global.u32 [own], x;").view(torch.float32)[0] == expected


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (128, 31), (132, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    with ptx.counting() as launches:
        run(f"mad.lo.u32 slot, thread, {stride}, words; ld.shared.u32 x, [slot];", threads=32)
    assert launches[0].total("bank_conflicts") == conflicts


def test_instructions_and_bytes_are_counted():
    with ptx.counting() as launches:
        run("ld.global.u32 x, [own]; ld.global.u8 x, [data];", blocks=3)
    (launch,) = launches
    warps = 3 * 2
    assert (launch.total(), launch.total(opcode="ld.global")) == (8 * warps, 2 * warps)
    assert (launch.total("global_bytes"), launch.total("sectors")) == (160 * warps, 5 * warps)
