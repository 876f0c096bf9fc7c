"""Counts the instructions of the CUDA attention kernels' steps, in their machine code.

    python tests/cuda_counts.py                  the table of docs/cuda.md
    python tests/cuda_counts.py BINARY PATTERN   the inner loops of any library's sm_80 kernels

A product is 4,096 flops of one warp: one mma.m16n8k16, or that share of a wgmma.
"""

import os
import re
import subprocess
import sys
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import triton
from machine_code import count_products

from fusedformer.kernels.backends import BACKENDS

LIBRARY = BACKENDS["cuda"].library_path()
WIDTH = 16  # of an instruction, in bytes

# The bf16 kernels for long sequences, by their mangled names.
KERNELS = {
    ("sm_80", "forward"): r"attention_forward_kernelILNS_5DTypeE1ELi{}ELb0",
    ("sm_80", "backward"): r"attention_backward_kernelILNS_5DTypeE1ELi{}ELb0",
    ("sm_90a", "forward"): r"hopper_forward_kernelILNS_5DTypeE1ELi{}E",
    ("sm_90a", "backward"): r"hopper_backward_kernelILNS_5DTypeE1ELi{}E",
}
PHILOX = "0x2daee0ad"  # minus its first multiplier
# For each option, instructions that its branches have and instructions that they have not.
OPTIONS = {
    "diagonal": (r"FSEL.*-INF", r"LDG\.E\.U"),
    "mask and diagonal": (r"FSEL.*-INF", "$^"),
    "bias": (r"FFMA.*0\.72134", "$^"),
    "dropout": (rf"{PHILOX}|FSEL.*RZ", "$^"),
}


class Loop(NamedTuple):
    top: int
    end: int

    def holds(self, other):
        return self != other and self.top <= other.top and other.end <= self.end


def dump(*options, binary=LIBRARY):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}:{os.environ['PATH']}"}  # for nvdisasm
    command = [tool, *options, binary]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@cache
def resources(arch, binary=LIBRARY):
    """Each kernel's registers and bytes of stack, by its name."""
    usage = dump("-res-usage", "-arch", arch, binary=binary)
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    return {name: (int(registers), int(stack)) for name, registers, stack in found}


@cache
def disassemble(arch, pattern, binary=LIBRARY):
    names = [name for name in resources(arch, binary) if re.search(pattern, name)]
    listing = dump("-sass", "-arch", arch, "-fun", ",".join(names), binary=binary)
    return {text.split()[0]: text for text in listing.split("Function : ")[1:]}


def target(instruction):
    jump = re.search(r"\bBRA\b.*0x(\w+)", instruction)
    return int(jump[1], 16) if jump else None


class Kernel:
    def __init__(self, sass):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", sass)
        self.code = {int(address, 16): text for address, text in lines}
        # Retried waits and divergent warps go out of line, and their jumps back are no loops.
        divergent = [target(text) for text in self.code.values() if "BRA.DIV" in text]
        jumps = [
            Loop(target(text) or at, at)
            for at, text in self.code.items()
            if "TRYWAIT" not in self.code.get(at - 2 * WIDTH, "")
            and at < min(divergent, default=inf)
        ]
        self.loops = [x for x in jumps if x.top < x.end and any(map(count_products, self.body(x)))]

    def body(self, loop):
        return [self.code[at] for at in range(loop.top, loop.end + 1, WIDTH)]

    def inner_loops(self):
        return [loop for loop in self.loops if not any(map(loop.holds, self.loops))]

    def static_count(self, loop):
        """Instructions per product, with both sides of any branch."""
        return len(self.body(loop)) / sum(map(count_products, self.body(loop)))

    def plain_step(self):
        return min(map(self.static_count, self.inner_loops()))

    def general_step(self, wanted, unwanted):
        """The shortest way round the outer loop with the most `wanted` instructions.

        It loads the next tile and makes every product, but takes no softcap and no inner loop.
        """
        loop = min(
            (loop for loop in self.loops if any(PHILOX in text for text in self.body(loop))),
            key=lambda loop: loop.end - loop.top,
        )
        plain = min(self.inner_loops(), key=self.static_count)
        # From each address to the loop's end: (-wanted instructions, instructions, products).
        best = {loop.end: (0, 1, 0)}
        for at in range(loop.end - WIDTH, loop.top - 1, -WIDTH):
            text, jump = self.code[at], target(self.code[at])
            falls = not text.startswith("BRA 0x")
            onward = [best[to] for to in (jump, at + WIDTH if falls else None) if to in best]
            barred = "MUFU.RCP" in text or re.search(unwanted, text)
            if not onward or barred or (plain.top <= at <= plain.end and count_products(text)):
                continue
            score, length, count = min(onward)
            gain = bool(re.search(rf"{wanted}|LDGSTS|H\w?MMA", text))
            best[at] = (score - gain, length + 1, count + count_products(text))
        return best[loop.top][1] / best[loop.top][2]


def our_kernel(arch, direction, size):
    ((name, sass),) = disassemble(arch, KERNELS[arch, direction].format(size)).items()
    return name, Kernel(sass)


def print_table():
    print("chip", "pass", "size", "whole tile", *OPTIONS, "registers", sep=" | ")
    for arch, direction in KERNELS:
        for size in (64, 128):
            name, kernel = our_kernel(arch, direction, size)
            counts = [kernel.plain_step(), *(kernel.general_step(*x) for x in OPTIONS.values())]
            cells = [f"{count:.1f}" for count in counts]
            print(arch, direction, size, *cells, resources(arch)[name][0], sep=" | ")


def print_inner_loops(binary, pattern):
    for name, sass in disassemble("sm_80", pattern, binary).items():
        kernel = Kernel(sass)
        counts = [f"{kernel.static_count(loop):.1f}" for loop in kernel.inner_loops()]
        registers, stack = resources("sm_80", binary)[name]
        print(name, *counts, f"{registers} registers, {stack} bytes of stack")


if __name__ == "__main__":
    print_inner_loops(*sys.argv[1:]) if sys.argv[1:] else print_table()
