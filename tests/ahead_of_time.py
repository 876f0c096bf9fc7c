"""Compiles, without a GPU, exactly the Triton kernels that the launchers would launch on a chip.

Run as `python tests/ahead_of_time.py CHIP [CASE...]`, without TRITON_INTERPRET. It prints a JSON
line for each launch.
"""

import json
import sys
from functools import partial
from unittest import mock

import machine_code
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.triton import launch

# The target, and the most shared memory that one block may have.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def attention(
    dim=64, queries=1024, keys=None, batch=8, heads=16, kv_heads=16, dtype=torch.bfloat16, **options
):
    shapes = [(queries, heads), (keys or queries, kv_heads), (keys or queries, kv_heads)]
    q, k, v = (leaf(batch, *shape, dim, dtype=dtype).transpose(1, 2) for shape in shapes)
    return ff.attention(q, k, v, **options)


def packed(longest):
    offsets = torch.arange(0, 65 * longest, longest, dtype=torch.int32)
    q, k, v = leaf(64 * longest, 3, 8, 64).unbind(1)
    return ff.varlen_attention(
        q, k, v, offsets, offsets, longest, longest, causal=True, dropout_p=0.1
    )


def everything(length, **shape):
    return attention(
        queries=length, mask=torch.ones(length, length, dtype=torch.bool), causal=True,
        bias=leaf(16, length, length, dtype=torch.float32), dropout_p=0.1, softcap=30.0,
        sinks=leaf(16), alibi_slopes=torch.empty(16), return_lse=True, **shape,
    )  # fmt: skip


def norm(width):
    x, weight = leaf(512, width), leaf(width)
    return ff.add_layer_norm(x, x, weight, weight, dropout_p=0.1, return_sum=True)


def softmax(width):
    mask = torch.ones(width, dtype=torch.bool)
    return ff.masked_softmax(leaf(2, 4, 64, width), mask, causal=True, dropout_p=0.1)


def paged(page_size):
    table = torch.zeros(2, 4096 // page_size, dtype=torch.int32)
    k, v = (leaf(9, page_size, 8, 128).detach().transpose(1, 2) for _ in "kv")
    q, lengths = leaf(2, 32, 1, 128).detach(), torch.ones(2, dtype=torch.int32)
    return ff.attention(q, k, v, causal=True, key_lengths=lengths, block_table=table)


def rotary(interleaved):
    cos = torch.empty(512, 64)
    return ff.rotary(leaf(2, 512, 8, 128).transpose(1, 2), cos, cos, interleaved=interleaved)


def loss(classes):
    target = torch.zeros(2, dtype=torch.int64)
    return ff.linear_cross_entropy(leaf(2, 8), leaf(classes, 8), target, label_smoothing=0.1)


def changing_lengths(lengths):
    for length in lengths:
        mask = torch.ones(8, 1, 1, length, dtype=torch.bool)
        attention(queries=length, mask=mask, causal=True).sum().backward()


CASES = {
    "dense 64": lambda: attention(64),
    "causal 128": lambda: attention(128, causal=True),
    **{f"dense {size}": partial(attention, size) for size in (32, 40, 72, 80, 96)},
    "deterministic 64": lambda: attention(64),
    "deterministic 128": lambda: attention(128),
    "deterministic 256": lambda: attention(256),
    "causal 256": lambda: attention(256, causal=True),
    "mask 64": lambda: attention(64, mask=torch.ones(8, 1, 1, 1024, dtype=torch.bool)),
    "dropout 64": lambda: attention(64, dropout_p=0.1),
    "bias 128": lambda: attention(128, bias=leaf(16, 1024, 1024)),
    "everything": lambda: everything(1000, dim=80, kv_heads=4, dtype=torch.float16),
    "short, everything": lambda: everything(30),
    "short": lambda: attention(64, 32),
    "short 128": lambda: attention(128, 30, causal=True),
    "beam step": lambda: attention(128, 1, 60),
    "fp32": lambda: attention(64, dtype=torch.float32),
    "fp32 128": lambda: attention(128, dtype=torch.float32),
    "fp32 512": lambda: attention(512, 256, dtype=torch.float32, causal=True),
    "decoding": lambda: attention(128, 1, 4096, 1, 32, 8).detach(),
    "paged": lambda: paged(16),
    "size 1": lambda: attention(1, 1, 1, 1, 1, 1, bias=leaf(1)),
    "large batch": lambda: attention(16, 2, batch=70000, heads=1, kv_heads=1),
    "packed, short": lambda: packed(30),
    "packed, long": lambda: packed(300),
    "softmax": lambda: softmax(1024),
    "softmax 1": lambda: softmax(1),
    "softmax, wide": lambda: softmax(70000),
    "norm": lambda: norm(768),
    "norm 1": lambda: ff.layer_norm(leaf(1, 1), (1,)),
    "norm, wide": lambda: norm(70000),
    "rms norm": lambda: ff.rms_norm(leaf(512, 4096), (4096,), leaf(4096)),
    "rotary": lambda: rotary(False),
    "rotary, interleaved": lambda: rotary(True),
    "swiglu": lambda: ff.swiglu(*leaf(512, 2 * 1000).chunk(2, -1)),
    "loss": lambda: loss(50257),
    "first lengths": lambda: changing_lengths([256, 257]),
    "later lengths": lambda: changing_lengths([130, 301, 512, 777, 1024, 2047]),
}


_MULTIPLYING = ("forward_kernel", "keys_kernel", "queries_kernel")


def describe(compiled, grid):
    facts = compiled.metadata
    found = {"kernel": facts.name, "grid": grid, "shared": facts.shared, "hash": compiled.hash}
    found |= {"warps": facts.num_warps, "stages": facts.num_stages}
    if cubin := compiled.asm.get("cubin"):
        found |= machine_code.resources(cubin)
        if facts.name in _MULTIPLYING:
            found |= machine_code.instruction_counts(machine_code.disassemble(cubin))
    return found


def main(chip, names):
    target, shared_limit = CHIPS[chip]
    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)

    def load(compiled, grid):
        """Refuses what Triton would, and then prints instead of launching."""
        for needed, limit, what in (
            (compiled.metadata.shared, shared_limit, "shared memory"),
            (getattr(compiled.metadata, "tmem_size", None) or 0, 512, "tensor memory"),
        ):
            if needed > limit:
                raise OutOfResources(needed, limit, what)
        found = describe(compiled, grid)
        return lambda *_, stream: print(json.dumps({"case": name} | found), flush=True)

    with (
        mock.patch.object(CompiledKernel, "__getitem__", load),
        mock.patch.object(launch, "_INTERPRETED", launch.Chip(chip, 132)),
        mock.patch.object(BACKENDS["triton"], "declines", return_value=None),
        ff.use_backend("triton"),
    ):
        for name in names or CASES:
            torch.use_deterministic_algorithms(name.startswith("deterministic"))
            outputs = CASES[name]()
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            if outputs[0] is not None and outputs[0].requires_grad:
                torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
