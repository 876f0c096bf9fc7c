"""What the launches of a `counting()` block executed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    """One instruction of a kernel, summed over all warps."""

    opcode: str
    source_line: str  # known for Triton
    instructions: int  # one for each warp that came by, whatever its predicate
    global_bytes: int
    sectors: int  # of 32 bytes, for each warp-wide access
    shared_bytes: int
    bank_conflicts: int  # passes beyond the fewest that the access's width needs


@dataclass
class Launch:
    kernel: str
    blocks: int
    threads: int
    shared_memory: int
    rows: list[Row] = field(default_factory=list, repr=False)

    def total(self, what="instructions", opcode=""):
        """Sums a field of `Row` over the opcodes that start so."""
        return sum(getattr(row, what) for row in self.rows if row.opcode.startswith(opcode))

    def by(self, key="opcode", what="instructions"):
        totals = Counter()
        for row in self.rows:
            totals[getattr(row, key)] += getattr(row, what)
        return +totals

    def __str__(self):
        products = self.total(opcode=("mma", "wgmma.mma"))
        totals = ", ".join(f"{what} {self.total(what):,}" for what in Row._fields[2:])
        shape = f"{self.blocks} x {self.threads} threads"
        return f"{self.kernel}: {shape}, products {products:,}, {totals}"


def parse(text):
    launches = []
    for line in text.splitlines():
        kernel, *rest = line.split("\t")
        if kernel:
            launches.append(Launch(kernel, *map(int, rest)))
        else:
            launches[-1].rows.append(Row(*rest[:2], *map(int, rest[2:])))
    return launches
