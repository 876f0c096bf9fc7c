"""Chooses tile sizes: from a table, cut down for short sequences and until they fit the chip."""

import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from triton.runtime.errors import OutOfResources

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton import launch, philox
from fusedformer.kernels.backends.triton.launch import power_of_two_above

SHIPPED_TABLE = Path(__file__).with_name("tilings.json")
TABLE_VARIABLE = "FUSEDFORMER_TILINGS"
# The smallest side of a tensor-core product.
_SMALLEST = 16


class Tiling(NamedTuple):
    rows: int
    keys: int
    columns: int  # of a head; a wider one is cut into chunks
    warps: int
    stages: int


@cache
def table() -> dict[str, dict[str, list[int]]]:
    """Tilings by chip and then by `table_key`. The chip "any" has every key."""
    merged = json.loads(SHIPPED_TABLE.read_bytes())
    if path := os.environ.get(TABLE_VARIABLE):
        for chip, tilings in json.loads(Path(path).read_bytes()).items():
            merged.setdefault(chip, {}).update(tilings)
    return merged


@cache
def format_key(kernel: str, bits: int, width: int, kind: str) -> str:
    return f"{kernel} {bits}-bit {width} {kind}"


def table_key(kernel: str, call: AttentionCall) -> str:
    """A mask, bias, softcap or dropout takes registers and shared memory, and so other tiles."""
    width = min(max(power_of_two_above(max(call.q.shape[-1], call.v.shape[-1])), 64), 256)
    plain = call.mask is None and call.bias is None and call.seed is None and not call.softcap
    return format_key(kernel, 8 * call.q.dtype.itemsize, width, "plain" if plain else "rich")


def tiling_for(kernel: str, call: AttentionCall, rows: int) -> Tiling:
    key, tilings = table_key(kernel, call), table()
    chip = tilings.get(launch.chip_of(call.q.device).name, {})
    full_rows, full_keys, columns, warps, stages = chip.get(key) or tilings["any"][key]
    # Lengths matter only through a power of two, so a few compilations serve them all.
    tile_rows = min(full_rows, max(power_of_two_above(rows), _SMALLEST))
    tile_keys = min(full_keys, max(power_of_two_above(call.max_keys), philox.GROUP))
    cut = (tile_rows, tile_keys) != (full_rows, full_keys) and call.q.dtype.itemsize == 2
    return Tiling(tile_rows, tile_keys, columns, 4 if cut else warps, stages)


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    while True:
        yield tiling
        if tiling.stages > 2:
            tiling = tiling._replace(stages=2)
        elif tiling.rows >= tiling.keys and tiling.rows > 32:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=min(tiling.warps, 4))
        elif tiling.keys > philox.GROUP:
            tiling = tiling._replace(keys=tiling.keys // 2, warps=min(tiling.warps, 4))
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        elif tiling.columns > _SMALLEST:
            tiling = tiling._replace(columns=tiling.columns // 2)
        else:
            return


_fitted: dict[tuple, Tiling] = {}


def run_fitting(
    run: Callable[[Tiling], None], tiling: Tiling, kernel: str, call: AttentionCall
) -> None:
    """Calls `run` with ever smaller tilings until one fits the GPU's shared memory.

    Only the compiler knows what a kernel needs. Triton refuses a kernel before it starts.
    """
    situation = (
        table_key(kernel, call), tiling, call.q.device, call.mask is None,
        None if call.bias is None else call.bias.dtype,
    )  # fmt: skip
    for candidate in _ever_smaller(_fitted.get(situation, tiling)):
        try:
            run(candidate)
        except OutOfResources as error:
            refusal = error
        else:
            _fitted[situation] = candidate
            return
    raise refusal


class RowTiling(NamedTuple):
    """For softmax and norms. A row that is not `resident` is read in several blocks, twice."""

    rows: int
    columns: int
    warps: int
    resident: bool


def row_tiling(width: int, widest: int) -> RowTiling:
    """`widest` is the most columns that the kernel can hold in registers."""
    columns = max(power_of_two_above(width), philox.GROUP)
    if columns > widest:
        return RowTiling(1, 4096, 8, False)
    # Narrow rows share a program, so that each thread has a few 16-byte loads in flight.
    rows = max(2048 // columns, 1)
    return RowTiling(rows, columns, min(rows * columns // 512, 16), True)
