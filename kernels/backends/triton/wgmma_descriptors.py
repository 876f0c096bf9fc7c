"""Finds wgmma descriptors that ptxas has miscompiled, in a kernel's machine code.

The ptxas of Triton 3.6 and 3.7.1 sometimes builds a descriptor from a register that it
takes for zero but never set (Triton's issues 10573 and 11366). The PTX is right, so executing that
cannot show it. A descriptor's upper word holds only its stride and swizzle, so in right code it
is a constant. This follows constants through the code, in the order in which it is written.
"""

import re
import subprocess
import tempfile
from functools import reduce
from operator import or_

import triton

Terms = frozenset[int | str]

WORD = 0xFFFFFFFF
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
REGISTER = re.compile(r"(U?R)(\d+)")
# A swizzle of 128, 64 or 32 bytes, with the stride of 8 such rows.
UPPER_WORDS = {0x40000040, 0x80000020, 0xC0000010}


def inspect_cubin(option: str, cubin: bytes) -> str:
    """What Triton's own `cuobjdump` prints."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True)


def _next(operand: str, step: int) -> str:
    """The operand that holds word `step` of a wide value."""
    if register := REGISTER.fullmatch(operand):
        return f"{register[1]}{int(register[2]) + step}"
    if "0x" in operand and "[" not in operand:
        return hex(int(operand, 16) >> 32 * step & WORD)
    return operand


def _words_written(opcode: str) -> int:
    if shape := re.match(r"HGMMA.*?64x(\d+)", opcode):
        return int(shape[1]) // 2
    if re.search(r"\.128|^HMMA|^LDSM.*\.4$", opcode):
        return 4
    return 2 if re.search(r"\.64|WIDE|^CS2R$|^LDSM.*\.2$", opcode) else 1


def _look_up(a: int, b: int, c: int, table: int) -> int:
    rows = [row for row in range(8) if table >> row & 1]
    terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
    return reduce(or_, terms, 0)


class Constants:
    """What each register and spill slot holds, as the set of terms whose exclusive or it is.

    A term is a number, or the name of an unknown. ptxas swaps registers by three exclusive ors.
    """

    def __init__(self) -> None:
        self.terms: dict[str, Terms] = {"RZ": frozenset(), "URZ": frozenset(), "SRZ": frozenset()}

    def of(self, operand: str) -> Terms:
        if re.fullmatch(r"-?0x\w+", operand):
            return frozenset({int(operand, 16) & WORD} - {0})
        return self.terms.get(operand, frozenset({operand}))

    def value(self, operand: str) -> int | None:
        """None unless it is a constant."""
        terms = self.of(operand)
        numbers = [term for term in terms if isinstance(term, int)]
        return reduce(int.__xor__, numbers, 0) if len(numbers) == len(terms) else None

    def _wide_value(self, operand: str) -> int | None:
        """An unknown lower word is taken for some address in shared memory."""
        name = operand.removeprefix("-")
        lower, upper = (self.value(_next(name, word)) for word in (0, 1))
        if upper is None:
            return None
        value = upper << 32 | (0x2000 if lower is None else lower)
        return value if name == operand else -value

    def _result(self, name: str, sources: list[str], word: int) -> Terms | None:
        """One word of the result, or None. Carries between instructions are left out."""
        kind = name.removeprefix("U").partition(".")[0]
        if kind in ("MOV", "R2UR", "CS2R", "SHFL") or name.startswith("IMAD.MOV"):
            return self.of(_next(sources[2 if kind == "IMAD" else 0], word))
        if kind == "LDL":
            return self.of(_slot(sources[0], word))
        if kind == "IMAD" and word:
            return self.of(_next(sources[2], word))
        if kind == "LOP3" and sources[2:4] in (["URZ", "0x3c"], ["RZ", "0x3c"]):
            return self.of(sources[0]) ^ self.of(sources[1])
        wide = kind == "IADD3" and word
        values = [
            x for x in map(self._wide_value if wide else self.value, sources) if x is not None
        ]
        if len(values) < len(sources):
            return None
        if wide:
            return self.of(hex(sum(values) >> 32 & WORD))
        if kind in ("IADD3", "VIADD"):
            return self.of(hex(sum(values) & WORD))
        if kind == "IMAD" and "HI" not in name:
            return self.of(hex(values[0] * values[1] + values[2] & WORD))
        return self.of(hex(_look_up(*values) & WORD)) if kind == "LOP3" else None

    def execute(self, address: str, opcode: str, operands: list[str]) -> None:
        words = range(_words_written(opcode))
        if opcode.startswith("STL"):
            self.terms |= {_slot(operands[0], i): self.of(_next(operands[1], i)) for i in words}
        elif operands and REGISTER.fullmatch(operands[0]) and not re.match("BAR|WARPSYNC", opcode):
            results = {_next(operands[0], i): self._result(opcode, operands[1:], i) for i in words}
            for register, terms in results.items():
                self.terms[register] = frozenset({register + address}) if terms is None else terms


def _slot(place: str, word: int) -> str:
    offset = re.search(r"\+(0x\w+)", place)
    return f"stack {(int(offset[1], 16) if offset else 0) + 4 * word}"


def miscompiled(sass: str) -> list[str]:
    """Returns the HGMMA instructions of one kernel whose descriptors cannot be right."""
    constants, found = Constants(), []
    for address, opcode, text in INSTRUCTION.findall(sass):
        operands = [x.strip().removesuffix(".reuse") for x in text.split(",")]
        operands = [x for x in operands if not re.fullmatch(r"!?U?P\w+|", x)]
        if opcode.startswith("HGMMA") and (first := re.search(r"gdesc\[(UR\d+)", text)):
            # Four registers hold A's descriptor and then B's, unless A is itself in registers.
            uppers = [3] if REGISTER.fullmatch(operands[1]) else [1, 3]
            # A matrix of only 8 rows has no stride.
            allowed = UPPER_WORDS | {x >> 30 << 30 for x in UPPER_WORDS if "64x8x" in opcode}
            if any(constants.value(_next(first[1], i)) not in allowed for i in uppers):
                found.append(f"{address}: {opcode} {text}")
        constants.execute(address, opcode, operands)
    return found
