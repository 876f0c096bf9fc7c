"""Reads counts from a cubin. They are static: both sides of a branch are in them."""

import re

from fusedformer.kernels.backends.triton.wgmma_descriptors import inspect_cubin, miscompiled

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([^;]*);")
NOTABLE = ("HGMMA", "HMMA", "UTCHMMA", "LDGSTS", "LDG.E.U16")


def resources(cubin):
    usage = dict(re.findall(r"(\w+):(\d+)", inspect_cubin("-res-usage", cubin)))
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"])}


def disassemble(cubin):
    return inspect_cubin("-sass", cubin)


def count_products(instruction):
    """In units of a warp's m16n8k16. Blackwell's shapes are not in its instructions."""
    if shape := re.match(r"HGMMA\.64x(\d+)x", instruction):
        return int(shape[1]) // 8
    return int(instruction.startswith(("HMMA", "UTCHMMA")))


def instruction_counts(sass):
    """Which notable instructions occur, and the size of each innermost loop that multiplies."""
    code = {int(address, 16): text for address, text in _INSTRUCTION.findall(sass)}
    jumps = {at: re.match(r"BRA.*0x(\w+)", text) for at, text in code.items()}
    bodies = [range(int(jump[1], 16), at + 16, 16) for at, jump in jumps.items() if jump]
    products = {body: sum(count_products(code[at]) for at in body) for body in bodies}
    bodies = [body for body in bodies if products[body]]
    loops = [
        {
            "instructions": len(body),
            "products": products[body],
            "spills": sum(code[at].startswith(("LDL", "STL")) for at in body),
        }
        for body in bodies
        if not any(other != body and other[0] in body and other[-1] in body for other in bodies)
    ]
    uses = [name for name in NOTABLE if any(text.startswith(name) for text in code.values())]
    return {"uses": uses, "loops": loops, "miscompiled": miscompiled(sass)}
