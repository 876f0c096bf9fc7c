"""Compiles, without a GPU, exactly the Triton kernels that the launchers would launch on a chip.

Run as `python tests/ahead_of_time.py CHIP [CASE...]`, without TRITON_INTERPRET. It prints a JSON
line for each launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

import fusedformer as ff
from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.triton import launch

# The target, and the most shared memory that one block may have.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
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
        sinks=leaf(16), return_lse=True, **shape,
    )  # fmt: skip


def norm(width):
    x, weight = leaf(512, width), leaf(width)
    return ff.add_layer_norm(x, x, weight, weight, dropout_p=0.1, return_sum=True)


def softmax(width):
    mask = torch.ones(width, dtype=torch.bool)
    return ff.masked_softmax(leaf(2, 4, 64, width), mask, causal=True, dropout_p=0.1)


def changing_lengths(lengths):
    for length in lengths:
        mask = torch.ones(8, 1, 1, length, dtype=torch.bool)
        attention(queries=length, mask=mask, causal=True).sum().backward()


CASES = {
    "dense 64": lambda: attention(64),
    "causal 128": lambda: attention(128, causal=True),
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
    "fp32 512": lambda: attention(512, 256, dtype=torch.float32, causal=True),
    "decoding": lambda: attention(128, 1, 4096, 1, 32, 8).detach(),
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
    "first lengths": lambda: changing_lengths([256, 257]),
    "later lengths": lambda: changing_lengths([130, 301, 512, 777, 1024, 2047]),
}
MAIN_CASES = ["dense 64", "causal 128", "mask 64", "dropout 64", "bias 128"]


def inspect_cubin(cubin, disassemble):
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([tool, "-sass", file.name], text=True) if disassemble else ""
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": [name for name in ("HGMMA", "HMMA", "LDGSTS") if name in sass],
    }


def main(chip, names):
    target, shared_limit = CHIPS[chip]
    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    real_run = triton.JITFunction.run

    def compile_instead(kernel, *args, grid, warmup, **options):
        compiled = real_run(kernel, *args, grid=grid, warmup=True, **options)
        facts = compiled.metadata
        if facts.shared > shared_limit:
            raise OutOfResources(facts.shared, shared_limit, "shared memory")
        row = {"case": name, "kernel": facts.name, "grid": grid, "shared": facts.shared}
        row |= {"warps": facts.num_warps, "stages": facts.num_stages, "hash": compiled.hash}
        if target.backend == "cuda":
            row |= inspect_cubin(compiled.asm["cubin"], name in MAIN_CASES)
        print(json.dumps(row), flush=True)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_instead),
        mock.patch.object(launch, "_INTERPRETED", launch.Chip(chip, 132)),
        mock.patch.object(BACKENDS["triton"], "declines", return_value=None),
        ff.use_backend("triton"),
    ):
        for name in names or CASES:
            outputs = CASES[name]()
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            if outputs[0] is not None and outputs[0].requires_grad:
                torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
