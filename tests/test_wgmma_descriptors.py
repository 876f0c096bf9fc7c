"""The check of wgmma descriptors, on the shapes of code that ptxas emits."""

import pytest

from fusedformer.kernels.backends.triton.wgmma_descriptors import miscompiled

# The next descriptor is the last one plus 0x40, summed with a register that should hold zero.
SASS = """
/*0000*/ {first} ;
/*0010*/ USHF.R.U32.HI UR6, URZ, 0x4, UR44 ;
/*0020*/ UMOV UR7, 0x80000020 ;
/*0030*/ HGMMA.64x32x16.F32.BF16 R72, R24, gdesc[UR4].tnspB, R72 ;
/*0040*/ UIADD3 UR4, UP0, UR6, 0x40, URZ ;
/*0050*/ UIADD3.X UR5, UR45, -0x7fffffe0, URZ, UP0, !UPT ;
/*0060*/ UIADD3.64 UR10, UR4, 0x40, URZ ;
/*0070*/ HGMMA.64x32x16.F32.BF16 R72, R32, gdesc[UR8].tnspB, R72, gsb0 ;
"""


@pytest.mark.parametrize(
    ("first", "wrong"),
    [("UMOV UR45, URZ", []), ("NOP", ["0070"]), ("ULDC UR45, c[0x0][0x238]", ["0070"])],
    ids=["zero", "never set", "stale"],
)
def test_a_descriptor_must_come_from_registers_that_were_set_for_it(first, wrong):
    assert [line[:4] for line in miscompiled(SASS.format(first=first))] == wrong
